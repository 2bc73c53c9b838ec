"""Joins attention over disjoint sets of keys."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash.arguments import parsing
from jaxflash.arguments.options import describe
from jaxflash.core import checks
from jaxflash.core.spec import wide_dtype


def merge(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """The `(out, L)` of attention over the union of disjoint sets of keys. Differentiable.

    A sink belongs in one part only. Rows whose L is hugely negative merge inexactly, since L has lost the sum.

    Args:
        *parts: one or more results of `return_residual=True`: `out` `[..., T, N, Dv]` and `L` `[..., T, N]`.

    Returns:
        `out` `[..., T, N, Dv]` in the parts' common dtype, and L float32 `[..., T, N]`.
    """
    if not parts:
        raise TypeError("merge takes at least one pair (out, L), but got none")
    pairs = []
    for index, part in enumerate(parts):
        if not isinstance(part, tuple | list) or len(part) != 2:
            raise TypeError(f"part {index} of merge must be a pair (out, L), but got {describe(part)}")
        pairs.append((parsing.array(f"out of part {index}", part[0]), parsing.array(f"L of part {index}", part[1])))
    return _merge(pairs)


@jax.jit
def _merge(parts: list[tuple[jax.Array, jax.Array]]) -> tuple[jax.Array, jax.Array]:
    shape = parts[0][0].shape
    for index, (out, lse) in enumerate(parts):
        checks.dtype(f"out of part {index}", out, "a float")
        checks.dtype(f"L of part {index}", lse, "a float")
        checks.shape(f"out of part {index}", out, shape, "that of part 0")
        checks.shape(f"L of part {index}", lse, shape[:-1], "that of out, without the head size")
    dtype = jnp.result_type(*(out for out, _ in parts))
    wide = wide_dtype(dtype)
    outs, lses = ([array.astype(wide) for array in arrays] for arrays in zip(*parts, strict=True))

    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    is_empty = largest == -jnp.inf
    largest = jnp.where(is_empty, 0, largest)
    weights = [jnp.exp(lse - largest) for lse in lses]
    total = jnp.where(is_empty, 1, sum(weights))
    merged = sum(out * (weight / total)[..., None] for out, weight in zip(outs, weights, strict=True))
    return jnp.asarray(merged, dtype), jnp.where(is_empty, -jnp.inf, largest + jnp.log(total))
