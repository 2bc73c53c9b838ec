"""The forward kernel: an online softmax that starts from the sink."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.pallas import cache, layout, ragged, tiles
from jaxflash.backends.pallas.instance import Ref, Tokens, Variant, query_grid, query_instance, store
from jaxflash.backends.pallas.ranges import Integer
from jaxflash.backends.pallas.scores import LOWEST, Block, drop, exp, folded_shift, keep_scale, matmul
from jaxflash.core.spec import Operands, Outputs, Spec, value_size


class _Softmax(NamedTuple):
    """Each query's running state. Weights are relative to its maximum so far."""

    weight_sum: jax.Array
    row_max: jax.Array
    weighted_values: jax.Array
    max_logit: jax.Array | None  # unlike `row_max`, without the sink


def _kernel(variant: Variant, refs: Operands, range_table: Ref, query_tiles: Ref, results: Outputs) -> None:
    if query_tiles is None:
        instance, kv_head, head = query_instance(variant, refs, range_table)
    else:
        instance, kv_head, head = ragged.query_instance(variant, refs, query_tiles)
    queries = instance.held
    query = queries.vectors(refs.query, head)

    def step(keys: Tokens, is_edge: bool, _: Integer, state: _Softmax) -> _Softmax:
        block = Block(instance, queries, keys, head, is_edge)
        if cache.is_needed(refs):
            rows = cache.Rows(instance, keys, kv_head)
            scores, load_values = block.scores(query, rows, rows.key_scales()), rows.values
        else:
            scores = block.scores(query, keys.vectors(refs.key, kv_head))
            load_values = partial(keys.load, refs.value, kv_head)
        largest = block.largest(scores)
        row_max = jnp.maximum(state.row_max, largest)
        if block.folds:
            shift = folded_shift(refs.query.dtype, row_max, 0, is_empty=largest == -np.inf)
            weights = scores.folded_weights(variant, shift[:, None])
        else:
            weights = exp(variant, scores.values - row_max[:, None])
        decay = exp(variant, state.row_max - row_max)
        decayed_values = state.weighted_values * decay[:, None]
        new_values = matmul(variant, drop(weights, block.keeps()), load_values())
        max_logit = None if state.max_logit is None else jnp.maximum(state.max_logit, largest)
        return _Softmax(state.weight_sum * decay + weights.sum(axis=1), row_max, decayed_values + new_values, max_logit)

    rows = variant.tiles.queries
    sink = np.float32(-np.inf) if refs.sinks is None else refs.sinks[instance.batch, head]
    initial = _Softmax(
        row_max=jnp.full(rows, jnp.maximum(sink, LOWEST), jnp.float32),
        weight_sum=jnp.full(rows, sink != -np.inf, jnp.float32),
        weighted_values=jnp.zeros((rows, tiles.padded(value_size(variant.spec, refs))), jnp.float32),
        max_logit=None if results.max_logit is None else jnp.full(rows, -np.inf, jnp.float32),
    )
    state = instance.walk(step, initial, head)

    normaliser = keep_scale(variant.spec) / jnp.where(state.weight_sum == 0, np.float32(1), state.weight_sum)
    queries.store(results.out, head, state.weighted_values * normaliser[:, None])
    index = (instance.batch, queries.span, head)
    if state.max_logit is not None:
        # Triton's maximum may drop a NaN, which the sum keeps.
        store(results.max_logit, index, state.max_logit + 0 * state.weight_sum, queries.in_bounds)
    if results.lse is not None:
        store(results.lse, index, jnp.log(state.weight_sum), queries.in_bounds)
        store(results.row_max, index, state.row_max, queries.in_bounds)


def run(spec: Spec, operands: Operands) -> Outputs:
    batch_shape = operands.query.shape[:-3]
    flat = layout.prepare(spec, operands)
    variant = Variant.of("forward", spec, flat, batch_shape)
    (heads, count, batch), query_tiles = query_grid(variant, flat), None
    if flat.query_starts is not None:
        query_tiles = ragged.query_tiles(flat, variant.tiles.queries)
        count = query_tiles.shape[1]
    outputs = variant.launch(_kernel, (heads, count, batch), Outputs.shapes(spec, flat), flat, query_tiles)
    return jax.tree.map(lambda x: x.reshape(*batch_shape, *x.shape[1:]), outputs)
