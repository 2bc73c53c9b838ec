"""Attention with L, and its gradients, on the FlashAttentionScore pair. Operands here have one batch axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import layout, operators, runtime, visibility
from jaxflash.backends.ascend.constraints import require
from jaxflash.backends.ascend.operators import LANES, Scalars, ScoreArrays
from jaxflash.backends.ascend.runtime import Product
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

_HEAD_SIZE_STEP = 16  # older releases take only multiples of it, and the same size for keys and values
_ALLOW_EMPTY_ROWS = 2  # `inner_precise`


class _Call(NamedTuple):
    scalars: Scalars
    arrays: ScoreArrays
    query_factor: jax.Array | float | None  # what the query was multiplied by


def check(chip: str, operands: Operands) -> None:
    """Raises `ConstraintError` unless the pair takes these sizes on this chip."""
    batch, queries, heads, _ = operands.query.shape
    tokens = max(queries, operands.key.shape[1])
    is_supported = runtime.product(chip) in (Product.A2_OR_A3, Product.ASCEND_950)
    require(is_supported, "it runs on Atlas A2, Atlas A3 and Ascend 950", chip)
    require(batch <= 2 * 2**20, "the batch size may be at most 2097152", batch)
    require(heads <= 256, "there may be at most 256 heads", heads)
    require(tokens <= 2**20, "a sequence may have at most 1048576 tokens", tokens)


def forward(spec: Spec, operands: Operands) -> Outputs:
    call = _prepare(spec, operands)
    out, *rows = operators.score(call.scalars, call.arrays)
    row_max, row_sum = (array[..., 0].mT for array in rows)

    # Rows without a key hold sentinels, which differ between releases.
    sees = visibility.rows_with_keys(spec, operands)
    out = jnp.where(sees[..., None], out[..., : operands.value.shape[-1]], 0)
    row_max, row_sum = jnp.where(sees, row_max, -jnp.inf), jnp.where(sees, row_sum, 0)

    if operands.sinks is not None:
        sinks = operands.sinks[:, None]
        merged_max = _finite(jnp.maximum(row_max, sinks))
        key_sum = row_sum * jnp.exp(row_max - merged_max)
        row_max, row_sum = merged_max, key_sum + jnp.exp(sinks - merged_max)
        out = out * jnp.where(sees, key_sum / row_sum, 0)[..., None]

    out = out.astype(operands.query.dtype)
    if not spec.residuals:
        return Outputs(out)
    if Outputs.shapes(spec, operands).row_max is None:
        return Outputs(out, row_max + jnp.log(row_sum))
    return Outputs(out, jnp.log(row_sum), _finite(row_max))


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    assert outputs.lse is not None
    is_empty = outputs.lse == -jnp.inf
    row_max, row_sum = _statistics(0 if outputs.row_max is None else outputs.row_max, _finite(outputs.lse))
    out, d_out = (visibility.without_padding(array, operands.query_lengths) for array in (outputs.out, cotangents.out))
    d_lse = None if cotangents.lse is None else jnp.where(is_empty, 0, cotangents.lse)

    gradients = Gradients()
    if any(wanted._replace(sinks=False)):
        gradients = _input_gradients(spec, operands, out, row_max, row_sum, d_out, d_lse)
    if wanted.sinks and operands.sinks is not None:
        delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - (0 if d_lse is None else d_lse)
        share = jnp.exp(operands.sinks[:, None] - row_max) / row_sum
        gradients = gradients._replace(sinks=-(share * delta).sum(1))
    return Gradients(*(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)))


def _input_gradients(
    spec: Spec,
    operands: Operands,
    out: jax.Array,
    row_max: jax.Array,
    row_sum: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None,
) -> Gradients:
    inputs = operands
    if d_lse is not None:
        # The operator takes no cotangent for L, whose effect is to add itself to each `dO . v`. So it rides in two
        # more channels, against ones in the values and zeros in the output; the second holds what the first rounds off.
        dtype = _operator_dtype(operands)
        high = jax.lax.reduce_precision(d_lse, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        d_out = jnp.concatenate([d_out.astype(dtype), jnp.stack([high, d_lse - high], -1).astype(dtype)], -1)
        inputs = operands._replace(value=layout.widen(operands.value, d_out.shape[-1], 1))

    call = _prepare(spec, inputs)
    like = call.arrays.query
    out, d_out = (layout.widen(array.astype(like.dtype), like.shape[-1]) for array in (out, d_out))
    row_max, row_sum = (jnp.repeat(array.mT[..., None], LANES, -1) for array in (row_max, row_sum))
    padded = operators.score_grad(call.scalars, call.arrays, out, row_max, row_sum, d_out)
    d_query, d_key, d_value = (d[..., : x.shape[-1]] for d, x in zip(padded, operands[:3], strict=True))

    d_scale = None
    if operands.scale is not None:
        d_scale = spec.scale * (d_query * visibility.without_padding(operands.query, operands.query_lengths)).sum(
            (1, 3)
        )
    if call.query_factor is not None:
        d_query = d_query * call.query_factor
    dtype = operands.query.dtype
    return Gradients(d_query.astype(dtype), d_key.astype(dtype), d_value.astype(dtype), scale=d_scale)


def _statistics(row_max: jax.Array | float, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A maximum and a sum for `P = exp(score - max) / sum`, from any two parts of L, which includes the sink.

    The maximum is L, and the sum holds what that rounds off. `exp(lse)` itself could overflow.
    """
    rounded = row_max + lse
    return rounded, jnp.exp(lse - (rounded - row_max))


def _finite(array: jax.Array) -> jax.Array:
    return jnp.where(array == -jnp.inf, 0, array)


def _scales_query(operands: Operands) -> bool:
    """The pair's scale is static, and multiplies the bias too. Where that will not do, the query is scaled instead."""
    return operands.bias is not None or operands.scale is not None


def _operator_dtype(operands: Operands) -> jnp.dtype:
    """A scaled query is kept in float32, so that the scaling rounds no more than the reference's does."""
    return jnp.dtype(jnp.float32 if _scales_query(operands) else operands.query.dtype)


def _prepare(spec: Spec, operands: Operands) -> _Call:
    (_, queries, heads, head_size), (_, keys, _, value_size) = operands.query.shape, operands.value.shape
    dtype = _operator_dtype(operands)
    query = visibility.without_padding(operands.query, operands.query_lengths).astype(dtype)
    key, value = (visibility.without_padding(array, operands.key_lengths).astype(dtype) for array in operands[1:3])
    factor: jax.Array | float | None = None
    if _scales_query(operands):
        factor = spec.scale if operands.scale is None else spec.scale * operands.scale[:, None, :, None]
        query = query * factor

    is_static = visibility.is_static(operands)
    sparsity = visibility.static_sparsity(spec, queries, keys) if is_static else None
    all_rows_see = is_static and visibility.rows_in_window(spec, queries, keys).all()
    scalars = Scalars(
        heads,
        float(spec.scale) if factor is None else 1.0,
        inner_precise=0 if all_rows_see else _ALLOW_EMPTY_ROWS,
        **(sparsity or {}),
    )
    size = -(-max(head_size, value_size) // _HEAD_SIZE_STEP) * _HEAD_SIZE_STEP
    query, key, value = (layout.widen(array, size) for array in (query, key, value))
    mask = ~visibility.dense(spec, operands) if sparsity is None else None
    return _Call(scalars, ScoreArrays(query, key, value, visibility.finite_bias(operands, dtype), mask), factor)
