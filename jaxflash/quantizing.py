"""Makes the 8-bit keys and values that the attention functions take."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash.arguments import parsing
from jaxflash.core import checks


def quantize(
    array: ArrayLike, dtype: DTypeLike, per: Literal["head", "token", "tensor"] = "head"
) -> tuple[jax.Array, jax.Array]:
    """Stores keys or values in 8 bits, with scales that make their largest magnitude the largest number of `dtype`.

    Args:
        array: floats `[..., tokens, heads, size]`. With "token" or "tensor", it may be a pool in any layout.
        dtype: `jnp.float8_e4m3fn`, `jnp.float8_e5m2` or `jnp.int8`.
        per: what shares a scale. "head" gives `[heads]`, "tensor" one number, and "token" one for each token and head,
            in the shape of `array` without its last axis.

    Returns:
        `(stored, scale)`, where the true value is the stored one times its float32 scale.
    """
    wide = jnp.asarray(parsing.array("array", array))
    checks.dtype("array", wide, "a float")
    if wide.ndim < 3:
        raise ValueError(f"array must have the shape [..., tokens, heads, head size], but got {wide.shape}")
    if jnp.dtype(dtype) not in checks.EIGHT_BITS:
        raise TypeError(f"dtype must be float8_e4m3fn, float8_e5m2 or int8, but got {jnp.dtype(dtype)}")
    shared: dict[str, Any] = {"head": (*range(wide.ndim - 2), -1), "token": -1, "tensor": None}
    if not isinstance(per, str) or per not in shared:
        raise ValueError(f"per must be 'head', 'token' or 'tensor', but got {per!r}")
    wide = wide.astype(jnp.float32)
    scale = jnp.abs(wide).max(shared[per], initial=0) / _largest(dtype)
    scale = jnp.where(scale < jnp.finfo(jnp.float32).tiny, 1, scale)
    return store(wide, dtype, scale), scale


def store(array: jax.Array, dtype: DTypeLike, scale: jax.Array) -> jax.Array:
    """Rounds to `dtype` under given scales. What lies beyond its range becomes its largest number."""
    divisor = scale.reshape(*(1,) * (array.ndim - scale.ndim - 1), *scale.shape, 1)
    scaled = jnp.clip(array.astype(jnp.float32) / divisor, -_largest(dtype), _largest(dtype))
    return (jnp.round(scaled) if jnp.dtype(dtype) == jnp.int8 else scaled).astype(dtype)


def _largest(dtype: DTypeLike) -> float:
    return 127.0 if jnp.dtype(dtype) == jnp.int8 else float(jnp.finfo(dtype).max)
