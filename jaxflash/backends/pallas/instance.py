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

    @classmethod
    def of(cls, kernel: Kernel, spec: Spec, operands: Operands, batch_shape: tuple[int, ...]) -> "Variant":
        target = detect(spec.platform)
        return cls(spec, target, kernel, choose(target, kernel, operands), batch_shape)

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

    def __init__(
        self, variant: Variant, refs: Operands, range_table: Ref | None, batch: Integer, tile: Integer
    ) -> None:
        self.variant, self.refs, self.batch, self._tile = variant, refs, batch, tile
        self._query_length = self._length(refs.query, refs.query_lengths)
        self._key_length = self._length(refs.key, refs.key_lengths)
        self.sides = [
            static if traced is None else traced[batch]
            for static, traced in ((variant.spec.left, refs.left_sides), (variant.spec.right, refs.right_sides))
        ]
        self.held = self.queries(tile) if variant.holds_queries else self.keys(tile)
        if range_table is None:
            self.range = self._band_range(tile)
        else:
            self.range = ranges.Range(*(range_table[batch, tile, field] for field in range(4)))

    def _length(self, array: Ref, lengths: Ref | None) -> Integer:
        return np.int32(array.shape[1]) if lengths is None else lengths[self.batch]

    def _offset(self, span: Span | None = None) -> Integer:
        offsets = self.refs.offsets
        if offsets is None:
            return np.int32(self.variant.spec.offset)
        return offsets[self.batch, 0 if offsets.shape[1] == 1 else span]

    def _band_range(self, tile: Integer) -> ranges.Range:
        (left, right), sizes, offset = self.sides, self.variant.tiles, self._offset()
        queries, keys = (sizes.queries, self._query_length), (sizes.keys, self._key_length)
        if self.variant.holds_queries:
            held, other, before, after = queries, keys, left, right
        else:
            held, other, before, after, offset = keys, queries, right, left, -offset
        low = None if before is None else offset - before
        high = None if after is None else offset + after
        return ranges.band_range(tile * held[0], *held, *other, low, high)

    def _tokens(self, tile: Integer, size: int, array: Ref, lengths: Ref, segment_ids: Ref, is_edge: bool) -> Tokens:
        start, count = tile * size, array.shape[1]
        span, indices = pl.ds(start, size), start + lax.iota(jnp.int32, size)
        if not is_edge:
            return Tokens(self.batch, span, indices, indices, None, None, None)
        segments = None
        is_real = in_bounds = indices < count if count % size else None
        if segment_ids is not None:
            segments = segment_ids[self.batch, span]
            is_real = segments >= 0
        elif lengths is not None:
            is_real = indices < lengths[self.batch]
        return Tokens(self.batch, span, indices, indices, segments, in_bounds, is_real)

    def queries(self, tile: Integer, is_edge: bool = True) -> Tokens:
        refs = self.refs
        tokens = self._tokens(
            tile, self.variant.tiles.queries, refs.query, refs.query_lengths, refs.query_segments, is_edge
        )
        return tokens._replace(positions=tokens.indices + self._offset(tokens.span))

    def keys(self, tile: Integer, is_edge: bool = True) -> Tokens:
        refs = self.refs
        return self._tokens(tile, self.variant.tiles.keys, refs.key, refs.key_lengths, refs.key_segments, is_edge)

    def coordinates(self, head: Integer) -> list[Integer]:
        """Along each batch axis of the call, and along the heads."""
        return [*ranges.coordinates(self.batch, self.variant.batch_shape), head]

    def evaluate(self, expression: Expression, head: Integer, **inputs: Any) -> list[jax.Array]:
        return mods.evaluate(expression, self.refs.captured, self.coordinates(head), **inputs)

    def _may_see(self, bounds: Expression, tile: Integer, head: Integer) -> jax.Array:
        """Whether `mask_mod` may show any pair of the held tile and this one opposite."""
        query_tile, key_tile = (self._tile, tile) if self.variant.holds_queries else (tile, self._tile)
        inputs = {}
        for name, number, size, array in (
            ("row", query_tile, self.variant.tiles.queries, self.refs.query),
            ("column", key_tile, self.variant.tiles.keys, self.refs.key),
        ):
            inputs[name] = number * size
            inputs[f"last_{name}"] = lax.min(number * size + (size - 1), np.int32(array.shape[1] - 1))
        return self.evaluate(bounds.keeping(bounds.results[:1]), head, **inputs)[0]

    def walk(
        self, step: Callable[[Tokens, bool, Integer, Carry], Carry], carry: Carry, first_head: Integer, repeats: int = 1
    ) -> Carry:
        """Folds `step(tokens, is_edge, head, carry)` over the visible tiles opposite, each for `repeats` heads."""
        spec, refs, sizes = self.variant.spec, self.refs, self.variant.tiles
        opposite = self.keys if self.variant.holds_queries else self.queries

        def visit(is_edge: bool, tile: Integer, repeat: Integer, carry: Carry) -> Carry:
            head = first_head + repeat

            def take(carry: Carry) -> Carry:
                return step(opposite(tile, is_edge), is_edge, head, carry)

            if spec.mask_mod is None:
                return take(carry)
            return lax.cond(self._may_see(spec.mask_mod.bounds, tile, head), take, lambda carry: carry, carry)

        queries, keys = refs.query.shape[1], refs.key.shape[1]
        if queries >= sizes.queries and keys >= sizes.keys:
            carry = ranges.walk_full(self.range, partial(visit, False), carry, repeats)
        limits = (spec.left, spec.right, refs.query_lengths, refs.key_lengths, refs.query_segments)
        if queries % sizes.queries or keys % sizes.keys or any(limit is not None for limit in limits):
            carry = ranges.walk_edges(self.range, partial(visit, True), carry, repeats)
        return carry


def query_instance(variant: Variant, refs: Operands, range_table: Ref | None) -> tuple[Instance, Integer, Integer]:
    """This instance of a `query_grid`, with its KV head and its query head."""
    heads, tile_count, _ = query_grid(variant, refs)
    kv_heads = refs.key.shape[2]
    # Under a causal mask the last queries have the most work, so they start first.
    instance = Instance(variant, refs, range_table, pl.program_id(2), tile_count - 1 - pl.program_id(1))
    return instance, *spread_heads(pl.program_id(0), kv_heads, heads // kv_heads)
