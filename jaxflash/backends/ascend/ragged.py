"""A ragged batch, cut into pieces that the paged operator takes as batch entries. It reads the pool in place.

The operator has one kernel for single queries and another for runs of them. So decodes go to the first, and longer
sequences to the second, in pieces that are padded to one width. Operands here have one batch axis.
"""

import functools

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import paged, visibility
from jaxflash.backends.ascend.rows import Rows
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Outputs, Spec

PIECE_TOKENS = 128
# Room in a launch beyond what a step of long sequences needs. More pieces than that take further launches.
SPARE_PIECES = 16


def forward(spec: Spec, operands: Operands) -> Outputs:
    def one_step(entry: Operands) -> Rows:
        return _step(spec, entry._replace(key=operands.key, value=operands.value))

    rows = jax.lax.map(one_step, operands._replace(key=None, value=None))
    return (rows if operands.sinks is None else rows.with_sinks(operands.sinks)).outputs(spec, operands)


def _step(spec: Spec, step: Operands) -> Rows:
    """For one batch entry. Only the pools have a batch axis here."""
    assert step.query_starts is not None and step.token_spans is not None
    assert step.offsets is not None and step.page_table is not None
    tokens, sequences, starts = len(step.query), paging.sequences(step), step.query_starts
    token, tables = jnp.arange(tokens, dtype=jnp.int32), step.page_table.reshape(sequences, -1)
    sequence = jnp.clip(jnp.searchsorted(starts, token, side="right") - 1, 0, sequences - 1)
    before, remaining = token - starts[sequence], starts[sequence + 1] - token
    lengths, position = step.token_spans[:, 1], token + step.offsets + spec.offset
    end = lengths if spec.right is None else jnp.clip(position + spec.right + 1, 0, lengths)
    first = jnp.zeros_like(end) if spec.left is None else jnp.clip(position - spec.left, 0, end)

    def launch(width: int, tops: jax.Array, results: Rows) -> Rows:
        """Adds the results of the pieces that start at `tops`. A spare one starts beyond the tokens."""
        at = functools.partial(jnp.take, fill_value=0)
        counts = jnp.minimum(at(remaining, tops), width)
        places = jnp.where(visibility.within(counts, width), tops[:, None] + jnp.arange(width), tokens)
        pieces = Operands(
            at(step.query, places, 0),
            step.key,
            step.value,
            query_lengths=counts,
            key_lengths=at(end, places[jnp.arange(len(tops)), counts - 1]),
            page_table=tables[at(sequence, tops)],
        )
        found = paged.read(spec, pieces, at(first, tops))
        return jax.tree.map(lambda whole, part: whole.at[places].set(part, mode="drop"), results, found)

    def attend(is_top: jax.Array, width: int, room: int, results: Rows) -> Rows:
        room = min(room, tokens, paged.MAX_BATCH)
        # With a single row of tops, XLA would move the launch out of the loop, and run it even when no piece needs it.
        tops = jnp.flatnonzero(is_top, size=(tokens // room + 1) * room, fill_value=tokens)
        tops = tops.astype(jnp.int32).reshape(-1, room)
        return jax.lax.fori_loop(0, -(-is_top.sum() // room), lambda n, done: launch(width, tops[n], done), results)

    statistics = jnp.zeros_like(step.query[..., 0], jnp.float32)
    results, sees = Rows(jnp.zeros_like(step.query), statistics, statistics), first < end
    if not _takes_runs(spec) or tokens == 1:
        return attend(sees, 1, max(sequences, PIECE_TOKENS * SPARE_PIECES), results).only_where(sees[:, None])
    width, is_decode = min(PIECE_TOKENS, tokens), before + remaining == 1
    results = attend(sees & is_decode, 1, sequences, results)
    results = attend((lengths > 0) & ~is_decode & (before % width == 0), width, tokens // width + SPARE_PIECES, results)
    return results.only_where(sees[:, None])


def _takes_runs(spec: Spec) -> bool:
    """A piece's window hangs from its last key, so that key must be its last query's own."""
    assert spec.page_size is not None
    return spec.page_size % paged.PREFILL_PAGE_STEP == 0 and (spec.right == 0 or not visibility.has_window(spec))
