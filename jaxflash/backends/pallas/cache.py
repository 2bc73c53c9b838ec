"""Reads keys and values where they lie: in pages, in 8 bits, or both."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash.backends.pallas.instance import Instance, Ref, Tokens, outer_mask
from jaxflash.backends.pallas.ranges import Integer
from jaxflash.backends.pallas.tiles import padded
from jaxflash.core import paging
from jaxflash.core.pool import Pool
from jaxflash.core.spec import Operands, value_size


def is_needed(operands: Operands) -> bool:
    return operands.page_table is not None or operands.key.dtype.itemsize == 1


def widen(stored: jax.Array) -> jax.Array:
    """Exactly, to float32. Triton converts 8-bit floats only on GPUs that have instructions for them."""
    if stored.dtype == jnp.int8:
        return stored.astype(jnp.float32)
    info, bits = jnp.finfo(stored.dtype), lax.bitcast_convert_type(stored, jnp.int8).astype(jnp.int32)
    magnitude, not_finite = bits & 0x7F, 0x7F if stored.dtype == jnp.float8_e4m3fn else 0x7C
    normal = (magnitude << (23 - info.nmant)) + ((126 + info.minexp) << 23)
    normal = lax.bitcast_convert_type(jnp.where(magnitude < not_finite, normal, normal | 0x7F800000), jnp.float32)
    subnormal = magnitude.astype(jnp.float32) * np.float32(info.smallest_subnormal)
    size = jnp.where(magnitude < 2**info.nmant, subnormal, normal)
    return jnp.where(bits < 0, -size, size)


class Rows:
    """One KV head's rows for a tile of keys. Those that are not real read as zero."""

    def __init__(self, instance: Instance, keys: Tokens, head: Integer) -> None:
        self._spec, self._refs, self._batch = instance.variant.spec, instance.refs, instance.batch
        self._head, self._is_real = head, keys.is_real
        capacity = paging.capacity(self._spec, self._refs)
        self._places = jnp.minimum(keys.indices, np.int32(capacity - 1))  # in a pool, as `Pool.place` counts
        self._pool = None if self._refs.page_table is None else paging.pool_of(self._spec, self._refs)
        if self._pool is not None:
            self._places = self._look_up(self._pool, instance.sequence * (capacity // self._pool.page_size))

    def _look_up(self, pool: Pool, first_entry: Integer) -> jax.Array:
        refs: Any = self._refs
        size, zero = np.int32(pool.page_size), np.int32(0)
        pages = refs.page_table[self._batch, first_entry + lax.div(self._places, size)]
        layer: Integer = zero
        if refs.layer is not None:
            layer = lax.clamp(zero, refs.layer[self._batch], np.int32(pool.layers(refs.key) - 1))
        return pool.place(layer, jnp.clip(pages, zero, np.int32(pool.pages - 1)), lax.rem(self._places, size), 0)

    def _starts(self, ref: Ref, side: int) -> tuple[Integer, jax.Array, jax.Array]:
        """Each row's index along the first two axes of an array, and its first column."""
        if self._pool is None:
            return self._batch, self._places, jnp.zeros_like(self._places)
        places, run = self._places + side * self._pool.step("side"), np.int32(self._pool.run)
        return np.int32(0), lax.div(places, run), lax.rem(places, run) * (ref.shape[-1] // self._pool.run)

    def _load(self, ref: Ref, side: int, size: int, first: Integer, width: int) -> jax.Array:
        entry, outer, start = self._starts(ref, side)
        columns = first + lax.iota(jnp.int32, width)
        safe = jnp.minimum(columns, np.int32(size - 1)) if size % width else columns
        rows = ref[entry, outer[:, None], self._head, start[:, None] + safe[None, :]]
        rows = widen(rows) if rows.dtype.itemsize == 1 else rows
        is_kept = outer_mask(self._is_real, columns < size if size % width else None)
        return rows if is_kept is None else jnp.where(is_kept, rows, jnp.zeros_like(rows))

    def _scales(self, by_head: Ref, by_row: Ref, side: int) -> jax.Array | None:
        if by_row is None:
            return None if by_head is None else jnp.broadcast_to(by_head[self._batch, self._head], self._places.shape)
        entry, outer, start = self._starts(by_row, side)
        scales = by_row[entry, outer, self._head, start]
        return scales if self._is_real is None else jnp.where(self._is_real, scales, np.float32(0))

    @property
    def whole(self) -> jax.Array:
        """The keys, as `Vectors` has them. They stay exact, so their scales go on the scores."""
        return self.slab(np.int32(0), padded(self._refs.query.shape[-1]))

    def slab(self, number: Integer, width: int) -> jax.Array:
        query = self._refs.query
        return self._load(self._refs.key, 0, query.shape[-1], number * width, width).astype(query.dtype)

    def key_scales(self) -> jax.Array | None:
        return self._scales(self._refs.key_head_scales, self._refs.key_row_scales, 0)

    def values(self) -> jax.Array:
        """With their scales, which could make float16 weights underflow."""
        refs, size = self._refs, value_size(self._spec, self._refs)
        rows = self._load(refs.value, 1, size, np.int32(0), padded(size))
        scales = self._scales(refs.value_head_scales, refs.value_row_scales, 1)
        return (rows if scales is None else rows * scales[:, None]).astype(refs.query.dtype)
