"""Writes tokens into a pool in place, in the shape that users keep it in."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxflash.backends import cpu
from jaxflash.core import meshes
from jaxflash.core.pool import LAYOUTS, Pool
from jaxflash.transforms import lowering

# A scatter, given the pool, the indices `[tokens, axes]` and the tokens. It drops those whose indices are negative.
_write_p = Primitive("jaxflash_write")


class Places(NamedTuple):
    """Where each token goes. One whose layer or page is outside the pool is dropped."""

    layer: jax.Array | None
    pages: jax.Array
    slots: jax.Array


def write(pool: Pool, stored: jax.Array, sides: list[jax.Array], places: Places) -> jax.Array:
    """Takes the tokens `[tokens, K, ...]` of each side that the pool holds. `stored` may be a pool of scales too."""
    axes = ["layer"] * pool.is_layered + list(LAYOUTS[pool.layout])
    tokens = sides[0]
    if pool.layout == "interleaved":
        axes.remove("side")
        tokens = jax.lax.collapse(jnp.stack(sides, 2), 1, 3)
    elif pool.has_both_sides:
        tokens = jnp.stack(sides, 1)
    tokens = tokens.astype(stored.dtype)
    if 0 in (*tokens.shape, *stored.shape):
        return stored

    is_kept = (places.pages >= 0) & (places.pages < pool.pages)
    starts = {"page": places.pages, "slot": places.slots}
    if places.layer is not None:
        is_kept &= (places.layer >= 0) & (places.layer < stored.shape[0])
        starts["layer"] = jnp.broadcast_to(places.layer, is_kept.shape)
    indexed = tuple(axis for axis, name in enumerate(axes) if name in starts)
    indices = jnp.where(is_kept[:, None], jnp.stack([starts[axes[axis]] for axis in indexed], -1), -1)
    bind = functools.partial(_write_p.bind, axes=indexed)
    sharding = jax.typeof(stored).sharding
    if sharding.mesh.explicit_axes:  # leaves the steps to XLA
        bind = jax.sharding.auto_axes(bind, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return bind(*meshes.vary_alike((stored, indices, tokens)))


def _scatter(stored: jax.Array, indices: jax.Array, tokens: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(1, tokens.ndim)), axes, axes)
    return jax.lax.scatter(stored, indices, tokens, numbers, mode="drop")


def _copy_pieces(stored: jax.Array, indices: jax.Array, tokens: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """The same as pieces, each of which is all that lies beyond the last indexed axis."""
    leading = stored.shape[: axes[-1] + 1]
    steps = np.array([math.prod(leading[axis + 1 :]) for axis in range(len(leading))], np.int32)
    within = np.arange(1, dtype=np.int32)
    for axis in sorted({*range(len(leading))} - {*axes}):
        within = np.add.outer(within, np.arange(leading[axis], dtype=np.int32) * steps[axis]).ravel()
    first = (indices * steps[None, list(axes)]).sum(-1, keepdims=True, dtype=jnp.int32)
    return cpu.write_pieces(stored, jnp.where(indices[:, :1] < 0, -1, first + within[None]), tokens)


def _lower_for_cpu(context: mlir.LoweringRuleContext, *values: Any, axes: tuple[int, ...]) -> Any:
    """On the CPU, XLA converts a whole pool of bfloat16 or 8-bit floats to a wider dtype to scatter into it."""
    is_native = lowering.automatic_devices(context) == 1 and cpu.is_loaded()
    return mlir.lower_fun(_copy_pieces if is_native else _scatter, multiple_results=False)(context, *values, axes=axes)


def _vmap(arrays: Sequence[jax.Array], dims: Sequence[int | None], *, axes: tuple[int, ...]) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_scatter, axes=axes), tuple(dims))(*arrays), 0


_write_p.def_impl(_scatter)
_write_p.def_abstract_eval(lambda stored, indices, tokens, *, axes: stored)
batching.primitive_batchers[_write_p] = _vmap
mlir.register_lowering(_write_p, mlir.lower_fun(_scatter, multiple_results=False))
mlir.register_lowering(_write_p, _lower_for_cpu, platform="cpu")
