"""Lengths and segments on the VarLen pair, in layout TND, which needs no mask for them.

The queries that see a key, and the keys that are seen, are gathered into sequences that lie end to end. Whether the
sparse modes then say what is visible may depend on traced values. Where they do not, the call runs in `strips`.
Operands here are as `training` prepares them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import operators, runtime, strips, visibility
from jaxflash.backends.ascend.operators import LANES, TOP_LEFT_CAUSAL, PseType, Scalars, ScoreArrays
from jaxflash.backends.ascend.rows import Rows
from jaxflash.backends.ascend.strips import InputGradients
from jaxflash.backends.ascend.visibility import Sparsity
from jaxflash.core.spec import Operands, Spec

MAX_SEQUENCES = 2048
MAX_PACKED_TOKENS = 2**20


class _Side:
    """The sequences' queries, or their keys, among the `B x tokens` of the batch. Unused sequences come last, empty."""

    def __init__(self, first: jax.Array, count: jax.Array, batch: int, tokens: int) -> None:
        self.shape, self.entries, self.ends = (batch, tokens), first // tokens, jnp.cumsum(count, dtype=jnp.int32)
        # For each packed token: its sequence's start and length, and where it comes from. Spare ones are out of bounds.
        self._slots = jnp.arange(batch * tokens)
        sequence = jnp.searchsorted(self.ends, self._slots, side="right")
        first, self._start, self._count = jnp.stack([first, self.ends - count, count]).take(sequence, 1, mode="clip")
        self._is_used = self._slots < self.ends[-1]
        self._sources = jnp.where(self._is_used, first + self._slots - self._start, batch * tokens)

    def pack(self, array: jax.Array) -> jax.Array:
        """`[B, tokens, ...]` as `[B x tokens, ...]`, with the sequences end to end."""
        return jax.lax.collapse(array, 0, 2).take(self._sources, 0, mode="clip")

    def unpack(self, packed: jax.Array, fill: float = 0) -> jax.Array:
        """The reverse. Tokens outside every sequence get `fill`."""
        flat = jnp.full_like(packed, fill).at[self._sources].set(packed, mode="drop")
        return flat.reshape(*self.shape, *packed.shape[1:])

    def places_by_head(self, heads: int) -> jax.Array:
        """Where each of `[B x tokens, heads]` lies if each sequence in turn is stored as `[heads, its tokens]`."""
        places = (self._start * (heads - 1) + self._slots)[:, None] + self._count[:, None] * jnp.arange(heads)
        return jnp.where(self._is_used[:, None], places, places.size)


class _Sequences(NamedTuple):
    queries: _Side
    keys: _Side
    # The sparse modes that might serve, each with whether it does. None says that it always does.
    modes: list[tuple[Sparsity, jax.Array | None]]


def serves(spec: Spec, operands: Operands, is_backward: bool = False) -> bool:
    """Whether the call is one to pack."""
    (batch, queries, _, _), keys = operands.query.shape, operands.key.shape[1]
    needed = operators.VARLEN_V2 if operands.alibi_slopes is not None else operators.VARLEN
    return (
        not visibility.is_static(operands)
        and not visibility.has_traced_window(operands)
        and all(array is None for array in (operands.bias, operands.mask, operands.dropout_seeds))
        and batch <= MAX_SEQUENCES
        and batch * max(queries, keys) <= MAX_PACKED_TOKENS
        and runtime.has(needed, operators.GRADIENT_OF[needed])
        and (not is_backward or visibility.has_gradient(visibility.band(spec, queries, keys)))
    )


def kernel(spec: Spec, operands: Operands) -> str:
    return operators.varlen_name(_pse_type(operands))


def forward(spec: Spec, operands: Operands) -> Rows:
    sequences = _sequences(spec, operands)
    queries, heads = sequences.queries, operands.query.shape[2]

    def attend(sparsity: Sparsity) -> Rows:
        out, *statistics = operators.score(*_arguments(spec, operands, sequences, sparsity))
        row_max, row_sum = (array[..., 0] for array in statistics)
        if kernel(spec, operands) != operators.VARLEN_V4:
            places = queries.places_by_head(heads)
            row_max, row_sum = (jnp.take(array.ravel(), places, mode="clip") for array in (row_max, row_sum))
        return Rows(queries.unpack(out), queries.unpack(row_max, -jnp.inf), queries.unpack(row_sum))

    return _first_that_serves(sequences, attend, functools.partial(strips.forward, spec, operands))


def backward(spec: Spec, operands: Operands, saved: Rows, d_out: jax.Array) -> InputGradients:
    sequences = _sequences(spec, operands)
    queries, keys, heads = sequences.queries, sequences.keys, operands.query.shape[2]

    def stored(statistic: jax.Array) -> jax.Array:
        packed = queries.pack(statistic)
        if kernel(spec, operands) != operators.VARLEN_V4:
            flat = jnp.ones_like(packed).ravel().at[queries.places_by_head(heads)].set(packed, mode="drop")
            packed = flat.reshape(packed.shape)
        return jnp.repeat(packed[..., None], LANES, -1)

    def differentiate(sparsity: Sparsity) -> InputGradients:
        scalars, arrays = _arguments(spec, operands, sequences, sparsity)
        scalars = dataclasses.replace(scalars, reproducible=spec.reproducible)
        d_query, d_key, d_value = operators.score_grad(
            scalars, arrays, queries.pack(saved.out), stored(saved.row_max), stored(saved.row_sum), queries.pack(d_out)
        )
        return queries.unpack(d_query), keys.unpack(d_key), keys.unpack(d_value)

    otherwise = functools.partial(strips.backward, spec, operands, saved, d_out)
    return _first_that_serves(sequences, differentiate, otherwise)


def _first_that_serves(sequences: _Sequences, run: Callable[[Sparsity], Any], otherwise: Callable[[], Any]) -> Any:
    if sequences.modes[0][1] is None:
        return run(sequences.modes[0][0])

    def in_float32(branch: Callable[[], Any]) -> Any:
        return jax.tree.map(lambda array: array.astype(jnp.float32), branch())

    branches: list[Callable[[], Any]] = [
        *(functools.partial(run, sparsity) for sparsity, _ in sequences.modes),
        otherwise,
    ]
    chosen = jnp.argmax(jnp.array([*(does_serve for _, does_serve in sequences.modes), True]))
    return jax.lax.switch(chosen, [functools.partial(in_float32, branch) for branch in branches])


def _pse_type(operands: Operands) -> PseType:
    return PseType.BEFORE_SCALE if operands.alibi_slopes is None else PseType.ALIBI


def _arguments(
    spec: Spec, operands: Operands, sequences: _Sequences, sparsity: Sparsity
) -> tuple[Scalars, ScoreArrays]:
    queries, keys = sequences.queries, sequences.keys
    slopes = operands.alibi_slopes
    if slopes is not None:
        slopes = jnp.take(slopes, queries.entries, 0, mode="clip")
    scalars = Scalars(
        operands.query.shape[2], float(spec.scale), layout="TND", pse_type=_pse_type(operands), **sparsity
    )
    packed = queries.pack(operands.query), keys.pack(operands.key), keys.pack(operands.value)
    return scalars, ScoreArrays(*packed, pse=slopes, query_ends=queries.ends, key_ends=keys.ends)


def _sequences(spec: Spec, operands: Operands) -> _Sequences:
    """A sequence is a run of queries that see a key and share their segment and offset, with the keys that they see."""
    (batch, queries, _, _), keys = operands.query.shape, operands.key.shape[1]
    rows = jnp.arange(queries)
    position = jnp.broadcast_to(visibility.positions(spec, operands, rows), (batch, queries))
    first, end = (jnp.broadcast_to(array, position.shape) for array in visibility.key_ranges(spec, operands, rows))
    follows = position[:, 1:] == position[:, :-1] + 1
    capacity, is_regular = batch, jnp.array(True)
    if (ids := operands.query_segments) is not None:
        lowest, highest, has_no_gaps = jax.vmap(_segment_bounds)(ids, _key_ids(operands))
        is_regular = (has_no_gaps | (first >= end)).all()
        first, end = jnp.maximum(first, lowest), jnp.minimum(end, highest)
        follows &= ids[:, 1:] == ids[:, :-1]
        capacity = min(batch * queries, MAX_SEQUENCES)

    sees = first < end
    follows &= sees[:, 1:] & sees[:, :-1]
    starts, stops = (sees & ~jnp.pad(follows, [(0, 0), ends]) for ends in ((1, 0), (0, 1)))
    top, bottom = (jnp.flatnonzero(edges, size=capacity, fill_value=sees.size) for edges in (starts, stops))
    is_used = top < sees.size

    def at(array: jax.Array, edge: jax.Array) -> jax.Array:
        """Each sequence's value at one of its edges, as a number among all the batch's keys."""
        return jnp.take((array + keys * jnp.arange(batch)[:, None]).ravel(), edge, fill_value=batch * keys)

    key_first, key_end = at(first, top), at(end, bottom)
    sides = (
        _Side(top, jnp.where(is_used, bottom + 1 - top, 0), batch, queries),
        _Side(key_first, key_end - key_first, batch, keys),
    )
    has_window = visibility.has_window(spec)
    if ids is None and operands.alibi_slopes is None:
        if not has_window:
            return _Sequences(*sides, [({}, None)])
        if operands.offsets is None and visibility.is_top_left_causal(spec, queries - 1):
            return _Sequences(*sides, [({"sparse_mode": TOP_LEFT_CAUSAL}, None)])

    def serves_if(condition: jax.Array) -> jax.Array:
        return is_regular & (condition | ~is_used).all()

    is_regular &= (starts.sum() <= capacity) & (key_first[1:] >= key_end[:-1]).all()
    top_position, ends_together = at(position, top), at(position, bottom) + 1 == key_end
    band = visibility.band(spec, queries, keys) if has_window else {}
    if operands.alibi_slopes is not None:
        return _Sequences(*sides, [(band, serves_if(ends_together & (top_position == key_first)))])
    modes: list[tuple[Sparsity, jax.Array | None]] = [(band, serves_if(ends_together) if has_window else is_regular)]
    if spec.left is None and spec.right is not None:
        modes.append(({"sparse_mode": TOP_LEFT_CAUSAL}, serves_if(top_position + spec.right == key_first)))
    return _Sequences(*sides, modes)


def _key_ids(operands: Operands) -> jax.Array:
    """The keys' segments, with none for padding."""
    assert operands.key_segments is not None
    return jnp.where(visibility.within(operands.key_lengths, operands.key.shape[1]), operands.key_segments, -1)


def _segment_bounds(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each query, its segment's first key, the one after its last, and whether all between them belong to it."""
    order = jnp.argsort(key_ids, stable=True)
    left, right = (jnp.searchsorted(key_ids[order], query_ids, side=side) for side in ("left", "right"))
    count = jnp.where(query_ids >= 0, right - left, 0)
    first = jnp.take(order, left, mode="clip")
    end = jnp.where(count > 0, jnp.take(order, right - 1, mode="clip") + 1, first)
    return first, end, end - first == count
