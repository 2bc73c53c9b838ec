"""Checks of shapes and dtypes. Each error names the argument, what came and what was expected."""

import math

import jax.numpy as jnp

from jaxflash.core.spec import MAX_HEADS, MAX_ROWS, MAX_TOKENS, ArrayOrShape

Shape = tuple[int, ...]
_KINDS = {"a float": jnp.floating, "an integer": jnp.integer, "the bool": jnp.bool_}
_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
EIGHT_BITS = tuple(map(jnp.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8)))


def dtype(name: str, array: ArrayOrShape, *kinds: str) -> None:
    if not any(jnp.issubdtype(array.dtype, _KINDS[kind]) for kind in kinds):
        raise TypeError(f"{name} must have {' or '.join(kinds)} dtype, but got {array.dtype}")


def shape(name: str, array: ArrayOrShape, expected: Shape, meaning: str) -> None:
    if array.shape != expected:
        raise ValueError(f"{name} must have the shape {expected} ({meaning}), but got {array.shape}")


def rank(name: str, array: ArrayOrShape, expected: int, meaning: str) -> None:
    if array.ndim != expected:
        raise ValueError(f"{name} must have the shape {meaning}, but got {array.shape}")


def broadcasts(name: str, array: ArrayOrShape, full: Shape, meaning: str) -> None:
    sizes = zip(reversed(array.shape), reversed(full), strict=False)
    if array.ndim > len(full) or any(size not in (1, full_size) for size, full_size in sizes):
        raise ValueError(f"{name} must broadcast to {full} ({meaning}), but got the shape {array.shape}")


def main_arrays(query: ArrayOrShape, key: ArrayOrShape, value: ArrayOrShape, *, paged: bool = False) -> None:
    key_name, value_name = ("key_pages", "value_pages") if paged else ("key", "value")
    if query.dtype not in _DTYPES and not query.dtype == key.dtype == jnp.float8_e4m3fn:
        raise TypeError(
            "query must be bfloat16, float16, float32 or float64, or float8_e4m3fn beside keys of that dtype, "
            f"but got {query.dtype}"
        )
    if key.dtype != query.dtype and key.dtype not in EIGHT_BITS:
        raise TypeError(
            f"{key_name} must have the dtype of query, {query.dtype}, or be float8_e4m3fn, float8_e5m2 or int8, "
            f"but got {key.dtype}"
        )
    if value.dtype != key.dtype:
        raise TypeError(f"{value_name} must have the dtype of {key_name}, {key.dtype}, but got {value.dtype}")
    for name, array in (("query", query), (key_name, key), (value_name, value)):
        if array.ndim < 3:
            raise ValueError(f"{name} must have the shape [..., tokens, heads, head size], but got {array.shape}")
        if 0 in array.shape[-2:]:
            raise ValueError(f"{name} must have at least one head, of size 1 or more, but got the shape {array.shape}")
        limits(name, array.shape)
    if not paged:
        shape(key_name, key, (*query.shape[:-3], *key.shape[-3:]), "with the batch axes of query")
    shape(key_name, key, (*key.shape[:-1], query.shape[-1]), "with the head size of query")
    shape(value_name, value, (*key.shape[:-1], value.shape[-1]), f"that of {key_name}, but for the head size")
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"query must have a multiple of the {key.shape[-2]} heads of {key_name}, but got {query.shape[-2]} heads"
        )


def limits(name: str, sizes: Shape) -> None:
    """Refuses an array `[..., tokens, heads, head size]` that kernels could not index."""
    at_most(name, sizes[-3], MAX_TOKENS, "tokens")
    at_most(name, sizes[-2], MAX_HEADS, "heads")
    at_most(name, math.prod(sizes[:-1]), MAX_ROWS, "rows (batch entries x tokens x heads)")


def at_most(name: str, count: int, limit: int, unit: str) -> None:
    if not isinstance(count, int):
        raise TypeError(f"{name} must have a fixed number of {unit}, but got the symbolic size {count}")
    if count > limit:
        raise ValueError(f"{name} may have at most {limit} {unit}, but got {count}")
