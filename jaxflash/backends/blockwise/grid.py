"""Cuts a call into blocks of queries and keys, each of which is a small call for the reference's formula."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.reference.formula import Block
from jaxflash.core.paging import POOLED
from jaxflash.core.spec import OPERANDS, OUTPUTS, Operands, Spec, map_fields, total_offsets, wide_dtype, window_sides

Tree = TypeVar("Tree")

# The side of a block. A CPU wants its scores in cache, and an accelerator wants few, large steps.
CPU_BLOCK_TOKENS = 256
BLOCK_TOKENS = 512


def _axes_named(*letters: str) -> dict[str, int]:
    """For each array that has one of these axes, where it lies, counted from the end."""
    rows = ((name, row.axes.split()) for name, row in (OPERANDS | OUTPUTS).items())
    return {name: axes.index(letter) - len(axes) for name, axes in rows for letter in letters if letter in axes}


_QUERY_AXES, _KEY_AXES = _axes_named("T", "t"), _axes_named("S", "s", "M")


class Side(NamedTuple):
    """The queries or the keys, in blocks of one size. The last block moves back to fit, over the one before it."""

    tokens: int
    size: int

    @classmethod
    def of(cls, tokens: int, largest: int, multiple: int = 1) -> "Side":
        units = tokens // multiple
        blocks = -(-units // max(largest // multiple, 1))
        return cls(tokens, -(-units // blocks) * multiple)

    @property
    def blocks(self) -> int:
        return -(-self.tokens // self.size)

    def start(self, index: jax.Array) -> jax.Array:
        # In 64-bit mode, a loop with constant bounds counts in int64.
        return jnp.minimum(index * self.size, self.tokens - self.size).astype(jnp.int32)

    def is_new(self, index: jax.Array) -> jax.Array:
        """Which tokens of a block no earlier one has."""
        return self.start(index) + jnp.arange(self.size, dtype=jnp.int32) >= index * self.size


class Grid:
    """The blocks of one call."""

    def __init__(self, spec: Spec, operands: Operands) -> None:
        self.spec, self.operands = spec, operands
        largest = CPU_BLOCK_TOKENS if spec.platform == "cpu" else BLOCK_TOKENS
        self.queries = Side.of(operands.query.shape[-3], largest)
        if spec.page_size is None or operands.page_table is None:
            self.keys = Side.of(operands.key.shape[-3], largest)
        else:
            self.keys = Side.of(operands.page_table.shape[-1] * spec.page_size, largest, spec.page_size)
        # "high" keeps at least the bits of a 16-bit number, and lets tensor cores do the products.
        self.precision = "high" if operands.query.dtype.itemsize <= 2 else "highest"

    def over_queries(self, visit: Callable[[jax.Array, Tree], Tree], initial: Tree) -> Tree:
        """Folds `visit(row, state)` over the rows of blocks."""
        return jax.lax.fori_loop(np.int32(0), np.int32(self.queries.blocks), visit, initial)

    def over_keys(self, row: jax.Array, visit: Callable[[Operands, Block, Tree], Tree], initial: Tree) -> Tree:
        """Folds `visit(operands, block, state)` over the blocks of a row that can hold a visible pair.

        Between them, the blocks have each such key once, and the sinks once.
        """
        first, end = self._columns(row)

        def step(column: jax.Array, state: Tree) -> Tree:
            block = Block(self.queries.start(row), self.keys.start(column), self.precision)
            piece = self.cut(self.operands, block)
            if piece.sinks is not None:
                piece = piece._replace(sinks=jnp.where(column == first, piece.sinks, -jnp.inf))
            if self.keys.tokens % self.keys.size:
                is_new = jnp.expand_dims(self.keys.is_new(column), range(piece.query.ndim - 1))
                piece = piece._replace(mask=is_new if piece.mask is None else piece.mask & is_new)
            return visit(piece, block, state)

        return jax.lax.fori_loop(first, end, step, initial)

    def cut(self, tree: Tree, block: Block) -> Tree:
        """Each array's part in a block. Floats are widened, so that their derivatives are too."""

        def part(name: str, array: jax.Array) -> jax.Array:
            if self._is_pool(name):
                return array
            array = jax.lax.dynamic_slice(array, *self._window(name, array, block))
            return array.astype(wide_dtype(array.dtype)) if jnp.issubdtype(array.dtype, jnp.floating) else array

        return map_fields(part, tree)

    def paste(self, tree: Tree, parts: Tree, block: Block) -> Tree:
        """Writes parts back where `cut` takes them from."""

        def write(name: str, array: jax.Array, part: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice(array, part.astype(array.dtype), self._window(name, array, block)[0])

        return map_fields(write, tree, parts)

    def corner(self, row: jax.Array) -> Block:
        """The first block of a row, for arrays that have no axis of keys."""
        return Block(self.queries.start(row))

    def _is_pool(self, name: str) -> bool:
        """A pool of pages stays whole: the formula gathers those in the block's part of the table."""
        return self.spec.page_size is not None and name in POOLED

    def _window(self, name: str, array: jax.Array, block: Block) -> tuple[list[Any], list[int]]:
        starts: list[Any] = [np.int32(0)] * array.ndim
        sizes = list(array.shape)
        unit = self.spec.page_size if name == "page_table" and self.spec.page_size else 1
        for axes, side, first in (
            (_QUERY_AXES, self.queries, block.first_query),
            (_KEY_AXES, self.keys, block.first_key),
        ):
            if name in axes and sizes[axes[name]] > 1:
                starts[axes[name]], sizes[axes[name]] = first // unit, side.size // unit
        return starts, sizes

    def _columns(self, row: jax.Array) -> tuple[Any, Any]:
        """The first block of a row and the end of those that any batch entry can see. They are at least one."""
        if self.keys.blocks == 1:
            return np.int32(0), np.int32(1)
        spec, rows = self.spec, self.cut(self.operands, self.corner(row))
        query = self.queries.start(row) + jnp.arange(self.queries.size, dtype=jnp.int32)
        query = jnp.broadcast_to(query, rows.query.shape[:-2])
        position = query + (spec.offset if rows.offsets is None else total_offsets(spec, rows.offsets))
        left, right = window_sides(spec, rows, 1)
        first = jnp.zeros_like(query) if left is None else jnp.maximum(position - left, 0)
        end = jnp.full_like(query, self.keys.tokens)
        if right is not None:
            end = jnp.minimum(end, position + right + 1)
        if rows.key_lengths is not None:
            end = jnp.minimum(end, rows.key_lengths[..., None])
        if rows.query_lengths is not None:
            end = jnp.where(query < rows.query_lengths[..., None], end, 0)
        if rows.query_segments is not None:
            same_first, same_end = _span_of_segments(rows.query_segments, self.operands.key_segments)
            first, end = jnp.maximum(first, same_first), jnp.minimum(end, same_end)
        sees = first < end
        first = first.min(where=sees, initial=self.keys.tokens - 1) // self.keys.size
        return first, jnp.maximum(-(-end.max(where=sees, initial=0) // self.keys.size), first + 1)


def _span_of_segments(query_ids: jax.Array, key_ids: Any) -> tuple[jax.Array, jax.Array]:
    """For each batch entry, the span of the keys whose ids lie between the least and greatest of the queries."""
    least = query_ids.min(-1, where=query_ids >= 0, initial=np.iinfo(np.int32).max, keepdims=True)
    matches = (least <= key_ids) & (key_ids <= query_ids.max(-1, keepdims=True))
    key = jax.lax.broadcasted_iota(jnp.int32, key_ids.shape, key_ids.ndim - 1)
    first = key.min(-1, where=matches, initial=key_ids.shape[-1], keepdims=True)
    return first, key.max(-1, where=matches, initial=-1, keepdims=True) + 1
