"""What every kernel shares: its launch, and the view of the arrays from one instance, a point of its grid."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxflash.backends.pallas import mods, ranges
from jaxflash.backends.pallas.ranges import Carry, Integer, divide
from jaxflash.backends.pallas.target import Target, detect
from jaxflash.backends.pallas.tiles import Kernel, Tiles, choose, padded
from jaxflash.core import paging
from jaxflash.core.expressions import Expression
from jaxflash.core.spec import Operands, Spec

Ref = Any  # a Pallas ref of a whole array
Span = pl.Slice | slice


def all_of(*masks: jax.Array | None) -> jax.Array | None:
    """The conjunction of masks, where None stands for all true."""
    present = [mask for mask in masks if mask is not None]
    return reduce(jnp.logical_and, present) if present else None


def outer_mask(rows: jax.Array | None, columns: jax.Array | None) -> jax.Array | None:
    return all_of(None if rows is None else rows[:, None], None if columns is None else columns[None, :])


def _view(ref: Ref, index: tuple[Any, ...]) -> Ref:
    # Under a mask, the interpreter fails on an index that is a Python integer, and in 64-bit mode on such a start.
    def int32(at: Any) -> Any:
        if isinstance(at, pl.Slice):
            return pl.ds(int32(at.start), at.size)
        return np.int32(at) if isinstance(at, int) else at

    return ref.at[tuple(map(int32, index))]


def load(ref: Ref, index: tuple[Any, ...], mask: jax.Array | None) -> jax.Array:
    """Reads zeros, and no memory, where the mask is false."""
    return ref[index] if mask is None else triton.load(_view(ref, index), mask=mask, other=np.zeros((), ref.dtype))


def store(ref: Ref, index: tuple[Any, ...], value: jax.Array, mask: jax.Array | None) -> None:
    if mask is None:
        ref[index] = value.astype(ref.dtype)
    else:
        triton.store(_view(ref, index), value.astype(ref.dtype), mask=mask)


class Tokens(NamedTuple):
    """A tile of queries or of keys. Masks are None where all of it passes."""

    batch: Integer
    span: Span
    indices: jax.Array
    positions: jax.Array
    segments: jax.Array | None
    in_bounds: jax.Array | None
    is_real: jax.Array | None  # in bounds, and not padding

    def _rows(self, ref: Ref, head: Integer, rows: jax.Array | None) -> tuple[tuple[Any, ...], jax.Array | None]:
        size = ref.shape[-1]
        width = padded(size)
        if width == size:
            return (self.batch, self.span, head, pl.ds(0, width)), outer_mask(rows, None)
        # JAX 0.12 rejects a static slice that overruns its axis, even under a mask, so the start is a traced zero.
        index = (self.batch, self.span, head, pl.ds(self.batch * 0, width))
        return index, outer_mask(rows, lax.iota(jnp.int32, width) < size)

    def load(self, ref: Ref, head: Integer) -> jax.Array:
        """One head's rows of a `[B, tokens, heads, size]` array. Padding may hold NaN, so it reads as zero."""
        return load(ref, *self._rows(ref, head, self.is_real))

    def vectors(self, ref: Ref, head: Integer) -> "Vectors":
        return Vectors(self.load(ref, head), self, ref, head)

    def store(self, ref: Ref, head: Integer, value: jax.Array) -> None:
        index, mask = self._rows(ref, head, self.in_bounds)
        store(ref, index, value, mask)


class Vectors(NamedTuple):
    """One head's rows for a tile, and where they came from. The compiler drops the load of `whole` if it is unused."""

    whole: jax.Array
    tokens: Tokens
    ref: Ref
    head: Integer

    def slab(self, number: Integer, width: int) -> jax.Array:
        """Reads `width` of the columns again."""
        tokens, size, first = self.tokens, self.ref.shape[-1], number * width
        columns = first + lax.iota(jnp.int32, width) < size if size % width else None
        index = (tokens.batch, tokens.span, self.head, pl.ds(first, width))
        return load(self.ref, index, outer_mask(tokens.is_real, columns))


@dataclass(frozen=True)
class Variant:
    """All that a kernel is specialised on, beyond its arrays' shapes."""

    spec: Spec
    target: Target
    kernel: Kernel
    tiles: Tiles
    batch_shape: tuple[int, ...]
    folds: bool  # whether full tiles may fold the scale and the row's maximum into one multiply-add

    @classmethod
    def of(cls, kernel: Kernel, spec: Spec, operands: Operands, batch_shape: tuple[int, ...]) -> "Variant":
        target = detect(spec.platform)
        options = (spec.softcap, spec.score_mod, operands.scale, operands.bias, operands.alibi_slopes)
        is_plain = all(one is None for one in options) and 2**-60 < spec.scale < 2**60
        # AMD's backward kernels have no registers to spare for the second way to a weight.
        has_room = kernel == "forward" or target.is_nvidia or target is Target.INTERPRETER
        folds = is_plain and has_room and operands.query.dtype.itemsize == 2
        return cls(spec, target, kernel, choose(target, kernel, paging.as_tokens(spec, operands)), batch_shape, folds)

    @property
    def holds_queries(self) -> bool:
        """Whether an instance holds queries and walks over keys. The side that it holds is the rows of its scores."""
        return self.kernel in ("forward", "dq")

    def launch(
        self, body: Callable[..., None], grid: tuple[int, ...], results: Any, operands: Operands, *more: Any
    ) -> Any:
        """Runs `body(variant, operands, range_table, *more, results)` on refs, once for each point of the grid."""
        if self.target is not Target.INTERPRETER:
            # Callers cannot act on this warning. JAX gives it once this function has returned, so no scope can hold it.
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)
        table = ranges.segment_ranges(self.spec, operands, self.tiles, self.holds_queries)
        (values,) = pl.pallas_call(
            partial(body, self),
            out_shape=(results,),
            grid=grid,
            interpret=self.target is Target.INTERPRETER,
            compiler_params=triton.CompilerParams(num_warps=self.tiles.warps, num_stages=self.tiles.stages),
            name=f"jaxflash_{self.kernel}",
        )(operands, table, *more)
        return values


def query_grid(variant: Variant, operands: Operands) -> tuple[int, int, int]:
    """An instance for each head, tile of queries and batch entry. `query_instance` finds its place there."""
    batch, queries, heads, _ = operands.query.shape
    return heads, pl.cdiv(queries, variant.tiles.queries), batch


def spread_heads(instance: Integer, kv_heads: int, per_kv_head: int) -> tuple[Integer, Integer]:
    """The KV head of an instance, and its number among `kv_heads * per_kv_head`.

    AMD deals consecutive instances to eight dies, each with its own cache: this order keeps a KV head on few of them.
    """
    member, kv_head = divide(instance, kv_heads)
    return kv_head, kv_head * per_kv_head + member


class Instance:
    """One instance's batch entry, the tile that it holds, and its walk over the tiles opposite."""

    sequence: Integer = 0  # among the entry's rows of a page table

    def __init__(
        self, variant: Variant, refs: Operands, range_table: Ref | None, batch: Integer, tile: Integer
    ) -> None:
        self.variant, self.refs, self.batch, self._tile = variant, refs, batch, tile
        self._query_count, self._key_count = refs.query.shape[1], paging.capacity(variant.spec, refs)
        self._query_length, self._key_length = self._lengths()
        self.sides = [
            static if traced is None else traced[batch]
            for static, traced in ((variant.spec.left, refs.left_sides), (variant.spec.right, refs.right_sides))
        ]
        self.held = self.queries(tile) if variant.holds_queries else self.keys(tile)
        if range_table is None:
            self.range = self._band_range()
        else:
            self.range = ranges.Range(*(range_table[batch, tile, field] for field in range(4)))

    def _lengths(self) -> tuple[Integer, Integer]:
        """Where the real queries and the real keys end."""
        queries, keys = self.refs.query_lengths, self.refs.key_lengths
        return (
            np.int32(self._query_count) if queries is None else queries[self.batch],
            np.int32(self._key_count) if keys is None else keys[self.batch],
        )

    def _first_held(self) -> Integer:
        return self._tile * (self.variant.tiles.queries if self.variant.holds_queries else self.variant.tiles.keys)

    def _first_key(self) -> Integer:
        """The first that the window shows to any held query. It may be negative."""
        return self._first_held() + self._offset() - self.sides[0]

    def _offset(self, span: Span | None = None) -> Integer:
        offsets = self.refs.offsets
        if offsets is None:
            return np.int32(self.variant.spec.offset)
        return offsets[self.batch, 0 if offsets.shape[1] == 1 else span]

    def _band_range(self) -> ranges.Range:
        (left, right), sizes, offset = self.sides, self.variant.tiles, self._offset()
        queries, keys = (sizes.queries, self._query_length), (sizes.keys, self._key_length)
        if self.variant.holds_queries:
            held, other, before, after = queries, keys, left, right
        else:
            held, other, before, after, offset = keys, queries, right, left, -offset
        low = None if before is None else offset - before
        high = None if after is None else offset + after
        return ranges.band_range(self._first_held(), *held, *other, low, high)

    def _tokens(self, tile: Integer, size: int, count: int, length: Integer, segment_ids: Ref, is_edge: bool) -> Tokens:
        """`length` is None where all `count` tokens are real."""
        start = tile * size
        span, indices = pl.ds(start, size), start + lax.iota(jnp.int32, size)
        if not is_edge:
            return Tokens(self.batch, span, indices, indices, None, None, None)
        segments = None
        is_real = in_bounds = indices < count if count % size else None
        if segment_ids is not None:
            segments = segment_ids[self.batch, span]
            is_real = segments >= 0
        elif length is not None:
            is_real = indices < length
        return Tokens(self.batch, span, indices, indices, segments, in_bounds, is_real)

    def queries(self, tile: Integer, is_edge: bool = True) -> Tokens:
        refs, size = self.refs, self.variant.tiles.queries
        length = None if refs.query_lengths is None else self._query_length
        tokens = self._tokens(tile, size, self._query_count, length, refs.query_segments, is_edge)
        return tokens._replace(positions=tokens.indices + self._offset(tokens.span))

    def keys(self, tile: Integer, is_edge: bool = True) -> Tokens:
        refs, size = self.refs, self.variant.tiles.keys
        length = None if refs.key_lengths is None and refs.token_spans is None else self._key_length
        tokens = self._tokens(tile, size, self._key_count, length, refs.key_segments, is_edge)
        if not is_edge or refs.page_table is None or self.sides[0] is None:
            return tokens
        # Pages behind the window may have been reused, yet share a tile with keys that are seen.
        return tokens._replace(is_real=all_of(tokens.is_real, tokens.indices >= self._first_key()))

    def conditions(self, keys: Tokens) -> list[jax.Array]:
        """More that a pair of the held tile and these keys must meet, at an edge."""
        return []

    def coordinates(self, head: Integer) -> list[Integer]:
        """Along each batch axis of the call, and along the heads."""
        return [*ranges.coordinates(self.batch, self.variant.batch_shape), head]

    def evaluate(self, expression: Expression, head: Integer, **inputs: Any) -> list[jax.Array]:
        return mods.evaluate(expression, self.refs.captured, self.coordinates(head), **inputs)

    def _may_see(self, bounds: Expression, tile: Integer, head: Integer) -> jax.Array:
        """Whether `mask_mod` may show any pair of the held tile and this one opposite."""
        sizes, held = self.variant.tiles, self._first_held()
        row, column = (held, tile * sizes.keys) if self.variant.holds_queries else (tile * sizes.queries, held)
        inputs = {}
        for name, first, size, end in (
            ("row", row, sizes.queries, self._query_length),
            ("column", column, sizes.keys, self._key_length),
        ):
            inputs[name] = first
            inputs[f"last_{name}"] = lax.max(first, lax.min(first + size, end) - 1)
        return self.evaluate(bounds.keeping(bounds.results[:1]), head, **inputs)[0]

    def walk(
        self, step: Callable[[Tokens, bool, Integer, Carry], Carry], carry: Carry, first_head: Integer, repeats: int = 1
    ) -> Carry:
        """Folds `step(tokens, is_edge, head, carry)` over the visible tiles opposite, each for `repeats` heads.

        Full tiles that fold leave a NaN in the carry's first array if they meet a huge score. All tiles are then taken
        again as edges, which do not fold.
        """
        spec, refs, sizes = self.variant.spec, self.refs, self.variant.tiles
        opposite = self.keys if self.variant.holds_queries else self.queries

        def visit(is_edge: bool, tile: Integer, repeat: Integer, carry: Carry) -> Carry:
            head = first_head + repeat

            def take(carry: Carry) -> Carry:
                return step(opposite(tile, is_edge), is_edge, head, carry)

            if spec.mask_mod is None:
                return take(carry)
            return lax.cond(self._may_see(spec.mask_mod.bounds, tile, head), take, lambda carry: carry, carry)

        queries, keys, tiles, initial = self._query_count, self._key_count, self.range, carry
        if queries >= sizes.queries and keys >= sizes.keys:
            carry = ranges.walk_full(tiles, partial(visit, False), carry, repeats)
        if self.variant.folds:
            has_failed = jnp.isnan(jax.tree.leaves(carry)[0]).astype(jnp.int32).max() > 0
            carry = jax.tree.map(partial(jnp.where, has_failed), initial, carry)
            tiles = tiles._replace(end_full=lax.select(has_failed, tiles.first_full, tiles.end_full))
        limits = (spec.left, spec.right, refs.query_lengths, refs.key_lengths, refs.query_segments, refs.token_spans)
        has_edges = queries % sizes.queries or keys % sizes.keys or any(limit is not None for limit in limits)
        if has_edges or self.variant.folds:
            carry = ranges.walk_edges(tiles, partial(visit, True), carry, repeats)
        return carry


def query_instance(variant: Variant, refs: Operands, range_table: Ref | None) -> tuple[Instance, Integer, Integer]:
    """This instance of a `query_grid`, with its KV head and its query head."""
    # Under a causal mask the last queries have the most work, so they start first.
    tile = query_grid(variant, refs)[1] - 1 - pl.program_id(1)
    return Instance(variant, refs, range_table, pl.program_id(2), tile), *grid_heads(refs)


def grid_heads(refs: Operands) -> tuple[Integer, Integer]:
    """The KV head and the query head that the grid's first axis stands for."""
    heads, kv_heads = refs.query.shape[2], refs.key.shape[2]
    return spread_heads(pl.program_id(0), kv_heads, heads // kv_heads)
