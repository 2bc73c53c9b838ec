"""Ready functions for `mask_mod`. Each is short, so that it can be copied and changed.

An array of tokens has the shape `[tokens]`, or `[batch, tokens]` if batch entries differ. Any array may be traced.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = [
    "all_of",
    "any_of",
    "bidirectional_spans",
    "block_diffusion",
    "blocks",
    "chunks",
    "dilated",
    "global_window",
    "neighbourhood",
    "prefix_lm",
]

Mask = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def all_of(*masks: Mask) -> Mask:
    """Shows what every mask shows."""
    return lambda *pair: functools.reduce(operator.and_, (mask(*pair) for mask in masks), jnp.bool_(True))


def any_of(*masks: Mask) -> Mask:
    """Shows what any mask shows."""
    return lambda *pair: functools.reduce(operator.or_, (mask(*pair) for mask in masks), jnp.bool_(False))


def prefix_lm(prefix_length: ArrayLike) -> Mask:
    """Causal, but every query sees the whole prefix. Its length is one int, or ints `[batch]`."""
    lengths = _array("prefix_length", prefix_length, "[] or [batch]", 0, 1)
    return lambda batch, head, query, key: (key <= query) | (key < (lengths[batch] if lengths.ndim else lengths))


def chunks(size: int) -> Mask:
    """A query sees the keys of its own chunk of `size` tokens."""
    _check_positive(size=size)
    return lambda batch, head, query, key: query // size == key // size


def global_window(is_global: ArrayLike, radius: int) -> Mask:
    """Tokens see those within `radius`. Tokens marked in the bools `is_global` see all, and are seen by all."""
    marked = _tokens("is_global", jnp.asarray(is_global, bool))
    return lambda batch, head, query, key: (abs(query - key) <= radius) | marked(batch, query) | marked(batch, key)


def dilated(radius: int, dilation: int) -> Mask:
    """A query sees itself and `radius` keys on each side, `dilation` apart."""
    _check_positive(dilation=dilation)
    return lambda batch, head, query, key: (abs(query - key) <= radius * dilation) & ((query - key) % dilation == 0)


def neighbourhood(shape: Sequence[int], window: Sequence[int]) -> Mask:
    """The tokens form an image or a video of this shape, in row-major order, and each sees a window around itself.

    As in neighbourhood attention, a window that would cross the border is moved inside.
    """
    if len(shape) != len(window) or not all(0 < extent <= size for size, extent in zip(shape, window, strict=True)):
        raise ValueError(f"window must have a size from 1 to that of shape on each axis of {shape}, but got {window}")

    def mask(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        visible = jnp.bool_(True)
        for size, extent in zip(reversed(shape), reversed(window), strict=True):
            first = jnp.clip(query % size - extent // 2, 0, size - extent)
            visible &= (first <= key % size) & (key % size < first + extent)
            query, key = query // size, key // size
        return visible

    return mask


def blocks(chosen: ArrayLike, size: int | tuple[int, int]) -> Mask:
    """Shows the blocks that are true in `chosen`, which broadcasts to `[batch, heads, query blocks, key blocks]`.

    A block has `size` queries and keys, or `size` is a pair of those.
    """
    table = _array("chosen", jnp.asarray(chosen, bool), "[..., query blocks, key blocks]", 2, 3, 4)
    table = jnp.expand_dims(table, range(4 - table.ndim))
    queries, keys = size if isinstance(size, Sequence) else (size, size)
    _check_positive(size=min(queries, keys))

    def mask(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        return table[
            batch if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0, query // queries, key // keys
        ]

    return mask


def bidirectional_spans(span_ids: ArrayLike) -> Mask:
    """Causal, but tokens with one id, such as those of an image, all see each other. Text has a negative id."""
    span = _tokens("span_ids", span_ids)

    def mask(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        return (key <= query) | ((span(batch, query) == span(batch, key)) & (span(batch, query) >= 0))

    return mask


def block_diffusion(length: int, size: int) -> Mask:
    """For `length` noised tokens followed by their `length` clean copies, in blocks of `size`.

    A noised token sees its own noised block and the earlier clean ones. A clean one sees clean blocks up to its own.
    """
    _check_positive(length=length, size=size)

    def mask(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        own, other = query % length // size, key % length // size
        from_noised = jnp.where(key < length, other == own, other < own)
        return jnp.where(query < length, from_noised, (key >= length) & (other <= own))

    return mask


def _tokens(name: str, values: ArrayLike) -> Callable[[jax.Array, jax.Array], jax.Array]:
    array = _array(name, values, "[tokens] or [batch, tokens]", 1, 2)
    return lambda batch, token: array[token] if array.ndim == 1 else array[batch, token]


def _array(name: str, values: ArrayLike, meaning: str, *ranks: int) -> jax.Array:
    array = jnp.asarray(values)
    if array.ndim not in ranks:
        raise ValueError(f"{name} must have the shape {meaning}, but got {array.shape}")
    return array


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size <= 0:
            raise ValueError(f"{name} must be positive, but got {size}")
