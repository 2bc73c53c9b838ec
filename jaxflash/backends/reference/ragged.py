"""Reduces a ragged batch to one call of the formula for each sequence."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxflash.backends.reference import formula
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Outputs, Spec


def forward(spec: Spec, operands: Operands) -> Outputs:
    """Any call's forward pass. All queries attend to each sequence in turn, and keep the result of their own."""
    if operands.query_starts is None:
        return formula.forward(spec, operands)
    assert operands.page_table is not None
    starts, token = operands.query_starts, jnp.arange(operands.query.shape[-3], dtype=jnp.int32)
    sequences, pages = paging.sequences(operands), paging.capacity(spec, operands) // (spec.page_size or 1)
    tables = operands.page_table.reshape(*starts.shape[:-1], sequences, pages)

    def take_in(sequence: jax.Array, outputs: Outputs) -> Outputs:
        start, end = starts[..., sequence, None], starts[..., sequence + 1, None]
        is_owned = (start <= token) & (token < end)

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(is_owned, range(is_owned.ndim, new.ndim)), new, old)

        return jax.tree.map(choose, _sequence(spec, operands, tables[..., sequence, :], start, end), outputs)

    nothing = jnp.zeros_like(starts[..., :1])
    unowned = _sequence(spec, operands, nothing[..., :0], nothing, nothing)
    return jax.lax.fori_loop(0, sequences, take_in, unowned) if sequences and token.size else unowned


def _sequence(spec: Spec, operands: Operands, table: jax.Array, start: jax.Array, end: jax.Array) -> Outputs:
    """The results of one sequence, whose queries run from `start` to `end` `[*B, 1]`. Other rows see no key."""
    assert operands.token_spans is not None and operands.offsets is not None
    one = operands._replace(page_table=table, query_starts=None)
    token = jnp.arange(operands.query.shape[-3], dtype=jnp.int32)
    key = jnp.arange(paging.capacity(spec, one), dtype=jnp.int32)
    lengths = jnp.where((start <= token) & (token < end), operands.token_spans[..., 1], 0)
    visible = key < lengths[..., None]
    column = key - (lengths.max(-1, keepdims=True, initial=0) - (end - start))  # among the new tokens

    if operands.draft_mask is not None or operands.query_positions is not None:
        follows = key <= (token + operands.offsets)[..., None]
        if operands.draft_mask is not None:
            width = operands.draft_mask.shape[-1]
            drafted = jnp.take_along_axis(operands.draft_mask, jnp.clip(column, 0, width - 1)[..., None, :], -1)
            follows = jnp.where((end - start <= width)[..., None], drafted | (column < 0)[..., None, :], follows)
        visible, spec = visible & follows, dataclasses.replace(spec, right=None)

    block = formula.WHOLE
    if operands.query_positions is not None and token.size:
        moved = jnp.take_along_axis(operands.query_positions, jnp.clip(start + column, 0, token.size - 1), -1)
        block = formula.Block(key_positions=jnp.where(column < 0, key, moved))
        one = one._replace(offsets=operands.query_positions - token)
    return formula.forward(spec, one._replace(mask=visible[..., None, :, :]), block)
