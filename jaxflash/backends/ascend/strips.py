"""The training pair on padded batches, in layout BSND. It serves every call, and in linear memory.

A call that needs arrays with an element for each query and key runs in strips of queries, so that those stay small.
Operands here are as `training` prepares them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import operators, pairs, runtime, visibility
from jaxflash.backends.ascend.operators import LANES, PseType, Scalars, ScoreArrays
from jaxflash.backends.ascend.rows import Rows
from jaxflash.backends.ascend.visibility import Sparsity
from jaxflash.core.spec import Operands, Spec

InputGradients = tuple[jax.Array, jax.Array, jax.Array]


class _Method(NamedTuple):
    """How a call is put to the operators."""

    queries: int  # in a strip
    sparsity: Sparsity | None  # None stands for a dense mask
    pse_type: PseType
    dtype: jnp.dtype
    query_factor: float | None  # the scale, where the query is multiplied by it beforehand


def takes_sinks(spec: Spec, operands: Operands) -> bool:
    """Whether the forward operator can add the sinks by itself."""
    is_plain = all(array is None for array in (operands.bias, operands.alibi_slopes, operands.dropout_seeds))
    is_plain &= not spec.wants_max_logit  # which the operator's maximum gives only without them
    return is_plain and visibility.all_rows_see(spec, operands) and runtime.has(operators.SCORE_V3)


def kernel(spec: Spec, operands: Operands) -> str:
    return operators.score_name(_method(spec, operands).pse_type, has_sinks=operands.sinks is not None)


def forward(spec: Spec, operands: Operands) -> Rows:
    method = _method(spec, operands)

    def attend(rows: jax.Array) -> Rows:
        out, row_max, row_sum = operators.score(*_arguments(spec, operands, method, rows))
        result = Rows(out, row_max[..., 0].mT, row_sum[..., 0].mT)
        if operands.bias is None and visibility.all_rows_see(spec, operands):
            return result
        return result.only_where(pairs.rows_with_keys(spec, operands, rows))

    queries = operands.query.shape[1]
    if method.queries == queries:
        return attend(jnp.arange(queries))
    strips = jax.lax.map(attend, jnp.minimum(_strips(queries, method.queries), queries - 1))
    return Rows(*(_joined(array, queries) for array in strips))


def backward(spec: Spec, operands: Operands, saved: Rows, d_out: jax.Array) -> InputGradients:
    method = _method(spec, operands, is_backward=True)

    def differentiate(rows: jax.Array, d_out: jax.Array) -> InputGradients:
        scalars, arrays = _arguments(spec, operands, method, rows)
        out, *statistics = (visibility.at_rows(array, rows, 1) for array in saved)
        row_max, row_sum = (jnp.repeat(array.mT[..., None], LANES, -1) for array in statistics)
        scalars = dataclasses.replace(scalars, reproducible=spec.reproducible)
        d_query, d_key, d_value = operators.score_grad(
            scalars, arrays, out.astype(method.dtype), row_max, row_sum, d_out.astype(method.dtype)
        )
        return d_query if method.query_factor is None else d_query * method.query_factor, d_key, d_value

    queries = operands.query.shape[1]
    if method.queries == queries:
        return differentiate(jnp.arange(queries), d_out)

    def add_strip(sums: list[jax.Array], rows: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        # The last strip is filled with copies of the last query, which get no cotangent.
        d_query, *parts = differentiate(jnp.minimum(rows, queries - 1), jnp.take(d_out, rows, 1, fill_value=0))
        return [total + part for total, part in zip(sums, parts, strict=True)], d_query

    zeros = [jnp.zeros_like(array, jnp.float32) for array in (operands.key, operands.value)]
    (d_key, d_value), d_query = jax.lax.scan(add_strip, zeros, _strips(queries, method.queries))
    return _joined(d_query, queries), d_key, d_value


def _strips(queries: int, size: int) -> jax.Array:
    return jnp.arange(-(-queries // size) * size).reshape(-1, size)


def _joined(strips: jax.Array, queries: int) -> jax.Array:
    return jax.lax.collapse(strips.swapaxes(0, 1), 1, 3)[:, :queries]


def _method(spec: Spec, operands: Operands, is_backward: bool = False) -> _Method:
    queries, keys = operands.query.shape[1], operands.key.shape[1]
    bias, slopes, dtype = operands.bias, operands.alibi_slopes, operands.query.dtype
    has_pse_types = runtime.has(operators.SCORE_V2, operators.SCORE_GRAD_V2)
    sparsity = visibility.static_sparsity(spec, queries, keys) if visibility.is_static(operands) else None
    if is_backward and not visibility.has_gradient(sparsity or {}):
        sparsity = None

    strip = pairs.strip_queries(operands._replace(alibi_slopes=None))
    if sparsity is not None and bias is None and operands.dropout_seeds is None:
        strip = queries
    if bias is None and slopes is None:
        return _Method(strip, sparsity if strip == queries else None, PseType.BEFORE_SCALE, dtype, None)
    if has_pse_types and bias is None and operands.offsets is None and strip == queries == keys:
        return _Method(strip, sparsity, PseType.ALIBI, dtype, None)

    # A pse has the query's dtype, and the first version of the pair applies its scale to that too.
    if not has_pse_types or bias is None or slopes is not None or bias.dtype != dtype:
        dtype = jnp.dtype(jnp.float32)
    strip = pairs.strip_queries(operands)
    sparsity = sparsity if strip == queries and dtype != jnp.float16 else None
    if has_pse_types:
        return _Method(strip, sparsity, PseType.AFTER_SCALE, dtype, None)
    return _Method(strip, sparsity, PseType.BEFORE_SCALE, dtype, spec.scale)


def _arguments(spec: Spec, operands: Operands, method: _Method, rows: jax.Array) -> tuple[Scalars, ScoreArrays]:
    batch, _, heads, _ = operands.query.shape
    query = visibility.at_rows(operands.query, rows, 1).astype(method.dtype)
    if method.query_factor is not None:
        query *= method.query_factor
    key, value = (array.astype(method.dtype) for array in (operands.key, operands.value))

    pse = mask = bits = None
    if method.dtype == jnp.float16 and operands.bias is not None:
        # A score can outweigh the lowest float16, so the mask hides what this bias does.
        mask = pairs.as_mask(pairs.unhidden(spec, operands, rows), operands)
    elif method.sparsity is None:
        mask = pairs.as_mask(pairs.visible(spec, operands, rows), operands)
    if method.pse_type is PseType.ALIBI:
        pse = operands.alibi_slopes
    elif operands.bias is not None or operands.alibi_slopes is not None:
        pse = pairs.pse(spec, operands, rows, method.dtype)
        if pse.shape[2] == 1:  # one row for all queries is taken only with the whole batch axis
            pse = jnp.broadcast_to(pse, (batch, *pse.shape[1:]))
    if operands.dropout_seeds is not None:
        bits = pairs.dropout_bits(spec, operands.dropout_seeds, rows, key.shape[1])

    scalars = Scalars(
        heads,
        float(spec.scale) if method.query_factor is None else 1.0,
        keep_probability=1.0 - spec.dropout_rate,
        inner_precise=0 if visibility.all_rows_see(spec, operands) else operators.ALLOW_EMPTY_ROWS,
        pse_type=method.pse_type,
        alibi_offset=spec.offset if method.pse_type is PseType.ALIBI else 0,
        **(method.sparsity or {}),
    )
    return scalars, ScoreArrays(query, key, value, pse, bits, mask, operands.sinks)
