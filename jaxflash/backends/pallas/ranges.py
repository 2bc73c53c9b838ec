"""Which tiles an instance visits, and which of those need masks. Every kernel of both passes walks by these rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash.backends.pallas.tiles import Tiles
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Spec, window_sides

Carry = TypeVar("Carry")
Integer = Any  # an int32 scalar, traced or not


class Range(NamedTuple):
    """Tiles `[first, end)` hold every visible pair. Within them, `[first_full, end_full)` hold no other pair."""

    first: Integer
    first_full: Integer
    end_full: Integer
    end: Integer


def divide(x: Integer, divisor: int) -> tuple[Integer, Integer]:
    """Quotient and remainder of a non-negative scalar, without the sign corrections of `//` and `%`."""
    if divisor == 1:
        return x, np.int32(0)
    return lax.div(x, np.int32(divisor)), lax.rem(x, np.int32(divisor))


def coordinates(number: Integer, shape: tuple[int, ...]) -> list[Integer]:
    """Those of an element that has this number in row-major order."""
    found = []
    for size in reversed(shape[1:]):
        number, coordinate = divide(number, size)
        found.append(coordinate)
    return [number, *reversed(found)]


def band_range(
    start: Integer, size: int, length: Integer, other_size: int, other_length: Integer, low: Integer, high: Integer
) -> Range:
    """The range of the tile `[start, start + size)`, whose token x meets tokens `x + low` to `x + high` opposite.

    `low` and `high` are None where unbounded. Tokens from `length` on, and from `other_length` on, are padding.
    """

    def tile(token: Integer, round_up: bool) -> Integer:
        token = lax.clamp(np.int32(0), token, other_length)
        return lax.div(token + (other_size - 1) if round_up else token, np.int32(other_size))

    stop = lax.min(start + size, length)
    first = np.int32(0) if low is None else tile(start + low, round_up=False)
    end = tile(other_length if high is None else stop + high, round_up=True)
    end = lax.select(start < length, lax.max(first, end), first)

    first_full = first if low is None else lax.min(tile(start + (size - 1) + low, round_up=True), end)
    end_full = tile(other_length if high is None else start + 1 + high, round_up=False)
    end_full = lax.select(start + size <= length, lax.max(first_full, end_full), first_full)
    return Range(first, first_full, end_full, end)


class _Summary(NamedTuple):
    """The extremes over each tile's real tokens."""

    least_id: jax.Array
    greatest_id: jax.Array
    least_position: jax.Array
    greatest_position: jax.Array
    is_uniform: jax.Array  # one segment and no padding


def _summarise(segments: jax.Array, offsets: Integer, tokens: int, size: int) -> _Summary:
    positions = jnp.broadcast_to(jnp.arange(segments.shape[1], dtype=jnp.int32) + offsets, segments.shape)
    count = -(-tokens // size)
    ids, positions = (x[:, : count * size].reshape(-1, count, size) for x in (segments, positions))
    real, limits = ids >= 0, jnp.iinfo(jnp.int32)
    return _Summary(
        least_id=ids.min(-1, where=real, initial=limits.max),
        greatest_id=ids.max(-1),
        least_position=positions.min(-1, where=real, initial=limits.max),
        greatest_position=positions.max(-1, where=real, initial=limits.min),
        is_uniform=(real & (ids == ids[..., :1])).all(-1),
    )


def segment_ranges(spec: Spec, operands: Operands, tiles: Tiles, holds_queries: bool) -> jax.Array | None:
    """With segments, the `Range` of every tile of queries or of keys, as int32 `[B, tiles, 4]`."""
    if operands.query_segments is None or operands.key_segments is None:
        return None
    offsets = spec.offset if operands.offsets is None else operands.offsets
    queries = _summarise(operands.query_segments, offsets, operands.query.shape[1], tiles.queries)
    keys = _summarise(operands.key_segments, 0, paging.capacity(spec, operands), tiles.keys)
    query_axis, key_axis = (2, 1) if holds_queries else (1, 2)
    queries = _Summary(*(jnp.expand_dims(x, query_axis) for x in queries))
    keys = _Summary(*(jnp.expand_dims(x, key_axis) for x in keys))

    meets = (queries.least_id <= keys.greatest_id) & (keys.least_id <= queries.greatest_id)
    is_full = meets & queries.is_uniform & keys.is_uniform
    left, right = window_sides(spec, operands, 2)
    if left is not None:
        meets &= keys.greatest_position >= queries.least_position - left
        is_full &= keys.least_position >= queries.greatest_position - left
    if right is not None:
        meets &= keys.least_position <= queries.greatest_position + right
        is_full &= keys.greatest_position <= queries.least_position + right

    index = jnp.arange(meets.shape[-1], dtype=jnp.int32)

    def span(chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        end = jnp.where(chosen, index + 1, 0).max(-1)
        return jnp.minimum(jnp.where(chosen, index, len(index)).min(-1), end), end

    first, end = span(meets)
    first_full, end_full = span(is_full)
    # Unsorted ids can scatter the full tiles. Masking those too is merely slower.
    is_one_run = (end_full > first_full) & (is_full.sum(-1, dtype=jnp.int32) == end_full - first_full)
    return jnp.stack([first, jnp.where(is_one_run, first_full, end), jnp.where(is_one_run, end_full, end), end], -1)


def walk_full(tiles: Range, step: Callable[[Integer, Integer, Carry], Carry], carry: Carry, repeats: int) -> Carry:
    """Folds `step(tile, repeat, carry)` over the full tiles, each `repeats` times in a row."""
    return lax.fori_loop(
        tiles.first_full * repeats, tiles.end_full * repeats, lambda n, carry: step(*divide(n, repeats), carry), carry
    )


def walk_edges(tiles: Range, step: Callable[[Integer, Integer, Carry], Carry], carry: Carry, repeats: int) -> Carry:
    """Like `walk_full`, over the tiles on both sides of the full ones. One loop for both keeps the kernel small."""
    full_count = tiles.end_full - tiles.first_full

    def skip_full(n: Integer, carry: Carry) -> Carry:
        tile, repeat = divide(n, repeats)
        return step(lax.select(tile < tiles.first_full, tile, tile + full_count), repeat, carry)

    return lax.fori_loop(tiles.first * repeats, (tiles.end - full_count) * repeats, skip_full, carry)
