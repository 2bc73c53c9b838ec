"""A ragged batch: each instance holds a tile of one sequence's queries, which a table made on the device names."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.backends.pallas import ranges
from jaxflash.backends.pallas.instance import Instance, Ref, Tokens, Variant, grid_heads, load
from jaxflash.backends.pallas.ranges import Integer
from jaxflash.core import paging
from jaxflash.core.spec import Operands


def query_tiles(operands: Operands, size: int) -> jax.Array:
    """For each tile `[B, tiles, 4]`: its first query, the start and end of its sequence's queries, and that sequence.

    The tokens before the first sequence and after the last count as two more, which have no keys. Spare tiles start at
    or beyond their end.
    """
    tokens, sequences = operands.query.shape[1], paging.sequences(operands)
    tiles = jnp.arange(min(tokens, tokens // size + sequences + 2), dtype=jnp.int32)

    def of_entry(starts: jax.Array) -> jax.Array:
        bounds = jnp.pad(starts, 1, constant_values=(0, tokens))
        firsts = jnp.pad(jnp.cumsum(-(-jnp.diff(bounds) // size), dtype=jnp.int32), (1, 0))
        run = jnp.minimum(jnp.searchsorted(firsts, tiles, side="right", method="sort") - 1, sequences + 1)
        first = jnp.minimum(bounds[run] + (tiles - firsts[run]) * size, tokens)
        return jnp.stack([first, bounds[run], bounds[run + 1], jnp.clip(run - 1, 0, sequences - 1)], -1)

    assert operands.query_starts is not None
    return jax.vmap(of_entry)(operands.query_starts).astype(jnp.int32)


def query_instance(variant: Variant, refs: Operands, table: Ref) -> tuple[Instance, Integer, Integer]:
    """This instance, with its KV head and its query head."""
    return RaggedInstance(variant, refs, table, pl.program_id(2), pl.program_id(1)), *grid_heads(refs)


class RaggedInstance(Instance):
    refs: Any

    def __init__(self, variant: Variant, refs: Operands, table: Ref, batch: Integer, tile: Integer) -> None:
        self._first, self._start, self._end, self.sequence = (table[batch, tile, field] for field in range(4))
        self._token = lax.min(self._first, np.int32(refs.query.shape[1] - 1))
        self._is_draft = refs.draft_mask is not None or refs.query_positions is not None
        super().__init__(variant, refs, None, batch, tile)
        if self._is_draft:
            self.sides[1] = None  # now that the range is known, `conditions` stands in for causality

    def _lengths(self) -> tuple[Integer, Integer]:
        return self._end, self.refs.token_spans[self.batch, self._token, 1]

    def _offset(self, span: object = None) -> Integer:
        return self.refs.offsets[self.batch, self._token]

    def _first_held(self) -> Integer:
        return self._first

    def _columns(self, keys: jax.Array) -> jax.Array:
        """Each key's number among the new tokens, which is negative for older ones."""
        return keys - (self._key_length - (self._end - self._start))

    def _band_range(self) -> ranges.Range:
        band = super()._band_range()
        if not self._is_draft:
            return band
        size = np.int32(self.variant.tiles.keys)
        end = lax.select(self._first < self._end, lax.div(self._key_length + size - 1, size), np.int32(0))
        width = 0 if self.refs.draft_mask is None else self.refs.draft_mask.shape[-1]
        end = lax.select(self._end - self._start <= width, end, band.end)
        first: Integer = np.int32(0)
        if self.sides[0] is not None:
            first = lax.min(lax.div(lax.max(self._first_key(), np.int32(0)), size), end)
        return ranges.Range(first, end, end, end)

    def _first_key(self) -> Integer:
        if self.refs.query_positions is None or self.sides[0] is None:
            return super()._first_key()
        least = jnp.where(self.held.indices < self._end, self.held.positions, self._key_length).min()
        return lax.min(least - self.sides[0], self._key_length - (self._end - self._start))

    def queries(self, tile: Integer, is_edge: bool = True) -> Tokens:
        size = self.variant.tiles.queries
        span, indices = pl.ds(self._token, size), self._first + lax.iota(jnp.int32, size)
        is_real, positions = indices < self._end, indices + self._offset()
        if self.refs.query_positions is not None:
            positions = load(self.refs.query_positions, (self.batch, span), is_real)
        return Tokens(self.batch, span, indices, positions, None, is_real, is_real)

    def keys(self, tile: Integer, is_edge: bool = True) -> Tokens:
        keys = super().keys(tile, is_edge)
        if self.refs.query_positions is None:
            return keys
        columns = self._columns(keys.indices)
        tokens = jnp.clip(self._start + columns, np.int32(0), np.int32(self.refs.query.shape[1] - 1))
        return keys._replace(
            positions=jnp.where(columns < 0, keys.indices, self.refs.query_positions[self.batch, tokens])
        )

    def conditions(self, keys: Tokens) -> list[jax.Array]:
        if not self._is_draft:
            return []
        mask, queries = self.refs.draft_mask, self.held.indices
        follows = keys.indices[None, :] <= (queries + self._offset())[:, None]
        if mask is None:
            return [follows]
        rows = jnp.minimum(queries, np.int32(mask.shape[1] - 1))[:, None]
        columns = self._columns(keys.indices)[None, :]
        drafted = mask[self.batch, rows, jnp.clip(columns, np.int32(0), np.int32(mask.shape[2] - 1))].astype(bool)
        return [jnp.where(self._end - self._start <= mask.shape[2], drafted | (columns < 0), follows)]
