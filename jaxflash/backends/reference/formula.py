"""The whole contract in plain jnp. It takes quadratic memory, and computes in float32, or in float64 if given that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.reference import stored
from jaxflash.core import dropout, expressions
from jaxflash.core.rounding import rounded
from jaxflash.core.spec import Operands, Outputs, Spec, result_dtype, total_offsets, wide_dtype, window_sides


class Block(NamedTuple):
    """Where operands that hold a part of a call's queries and keys lie in it. Lengths and offsets are the call's."""

    first_query: Any = 0
    first_key: Any = 0
    precision: str = "highest"  # of the products
    key_positions: Any = None  # `[*B, S]`, where those are not the keys' indices

    def indices(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Those in the whole call of its queries `[T, 1]` and its keys `[S]`."""
        i, j = jnp.arange(queries, dtype=jnp.int32), jnp.arange(keys, dtype=jnp.int32)
        return self.first_query + i[:, None], self.first_key + j


WHOLE = Block()


def forward(spec: Spec, operands: Operands, block: Block = WHOLE) -> Outputs:
    """Attention, differentiable any number of times in either mode."""
    scores, values, sinks = terms(spec, operands, block)
    largest = scores.max(-1, initial=-jnp.inf)
    row_max = jax.lax.stop_gradient(jnp.maximum(largest, sinks))
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    weights = jnp.exp(scores - row_max[..., None])
    total = weights.sum(-1) + jnp.exp(sinks - row_max)
    is_empty = total == 0
    total = jnp.where(is_empty, 1, total)
    lse = jnp.where(is_empty, -jnp.inf, jnp.log(total))

    out = weigh(spec, operands, weights / total[..., None], values, block)
    out = jnp.where(sees_a_key(scores), out, 0).astype(result_dtype(operands.query.dtype))
    outputs = Outputs(out, lse.mT, row_max.mT) if spec.residuals else Outputs(out)
    return outputs._replace(max_logit=largest.mT) if spec.wants_max_logit else outputs


def terms(spec: Spec, operands: Operands, block: Block = WHOLE) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The scores `[*B, N, T, S]` (-inf where hidden), the values `[*B, S, N, Dv]` and the sinks `[*B, N, 1]`."""
    dtype = wide_dtype(operands.query.dtype)
    query, key, value = stored.true_values(spec, operands)
    key, value = (jnp.repeat(array, query.shape[-2] // array.shape[-2], axis=-2) for array in (key, value))
    distance, visible = geometry(spec, operands, key.shape[-3], block)

    # Padding may hold NaN, which a zero weight would not cancel.
    query = jnp.where(visible.any(-1).mT[..., None], query, 0)
    key, value = (jnp.where(visible.any(-2).mT[..., None], array, 0) for array in (key, value))

    scores = spec.scale * jnp.einsum("...tnd,...snd->...nts", query, key, precision=block.precision)
    if operands.scale is not None:
        scores *= operands.scale[..., None, None]
    if spec.softcap is not None:
        scores = spec.softcap * jnp.tanh(scores / spec.softcap)
    scores = rounded(scores, keeps_zero=spec.score_mod is not None)
    if operands.bias is not None:
        scores += operands.bias.astype(dtype)
    if operands.alibi_slopes is not None:
        scores -= operands.alibi_slopes[..., None, None] * jnp.abs(distance).astype(dtype)
    if spec.score_mod is not None:
        pairs = block.indices(*scores.shape[-2:])
        in_order = spec.reproducible and spec.platform != "cpu"  # a CPU has that order anyway
        scores = expressions.scores_of_block(spec.score_mod, operands.captured, scores, visible, *pairs, in_order)
        scores = rounded(scores)
    sinks = jnp.full(scores.shape[:-2], -jnp.inf, dtype) if operands.sinks is None else operands.sinks
    return jnp.where(visible, scores, -jnp.inf), value, sinks[..., None]


def weigh(
    spec: Spec, operands: Operands, probabilities: jax.Array, values: jax.Array, block: Block = WHOLE
) -> jax.Array:
    """The sum of the values `[*B, T, N, Dv]`, weighted by the probabilities that dropout keeps."""
    if operands.dropout_seeds is not None:
        seeds = tuple(operands.dropout_seeds[..., word, None, None] for word in range(4))
        i, j = (index.astype(jnp.uint32) for index in block.indices(*probabilities.shape[-2:]))
        kept = dropout.keeps(seeds, i, j, spec.dropout_rate)
        probabilities = jnp.where(kept, probabilities / (1 - spec.dropout_rate), 0)
    return jnp.einsum("...nts,...snd->...tnd", probabilities, values, precision=block.precision)


def sees_a_key(scores: jax.Array) -> jax.Array:
    """Which queries `[*B, T, N, 1]` have any visible key."""
    return (scores != -jnp.inf).any(-1).mT[..., None]


def geometry(spec: Spec, operands: Operands, keys: int, block: Block = WHOLE) -> tuple[jax.Array, jax.Array]:
    """How far each query lies after each key, and whether it sees it `[*B, N, T, S]`."""
    *batch, queries, heads, _ = operands.query.shape
    i, j = block.indices(queries, keys)
    distance = i + spec.offset - j
    if operands.offsets is not None:
        distance = i + total_offsets(spec, operands.offsets)[..., None, :, None] - j
    if block.key_positions is not None:
        distance += j - block.key_positions[..., None, None, :]

    visible = jnp.ones((*batch, heads, queries, keys), bool)
    left, right = window_sides(spec, operands, 3)
    if left is not None:
        visible &= distance <= left
    if right is not None:
        visible &= -distance <= right
    if operands.query_lengths is not None:
        visible &= i < operands.query_lengths[..., None, None, None]
    if operands.key_lengths is not None:
        visible &= j < operands.key_lengths[..., None, None, None]
    if operands.query_segments is not None and operands.key_segments is not None:
        ids = operands.query_segments[..., None, :, None]
        visible &= (ids == operands.key_segments[..., None, None, :]) & (ids >= 0)
    if operands.mask is not None:
        visible &= operands.mask
    if spec.mask_mod is not None:
        visible &= expressions.mask_of_block(spec.mask_mod, operands.captured, i, j, wide_dtype(operands.query.dtype))
    return distance, visible
