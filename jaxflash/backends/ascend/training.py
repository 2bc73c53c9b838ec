"""Attention with L, and its gradients, on the training pair: what `strips` and `packing` share.

Operands here have one batch axis.
"""

import dataclasses
from types import ModuleType

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import layout, operators, packing, rows, runtime, strips, visibility
from jaxflash.backends.ascend.constraints import require, require_function
from jaxflash.backends.ascend.rows import Rows
from jaxflash.backends.ascend.runtime import Product
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

_HEAD_SIZE_STEP = 16  # older releases take only multiples of it, and the same size for keys and values


def check(chip: str, spec: Spec, operands: Operands, wanted: Wanted | None = None) -> None:
    """Raises `ConstraintError` unless the pair takes this call on this chip."""
    batch, queries, heads, _ = operands.query.shape
    tokens, product = max(queries, operands.key.shape[1]), runtime.product(chip)
    require(product in (Product.A2_OR_A3, Product.ASCEND_950), "it runs on Atlas A2, Atlas A3 and Ascend 950", chip)
    require(batch <= 2 * 2**20, "the batch size may be at most 2097152", batch)
    require(heads <= 256, "there may be at most 256 heads", heads)
    require(tokens <= 2**20, "a sequence may have at most 1048576 tokens", tokens)
    if operands.dropout_seeds is not None:
        constraint = "dropout_rate needs it to follow the caller's bits, which is known only of Atlas A2 and A3"
        require(product is Product.A2_OR_A3, constraint, chip)
    require_function(operators.SCORE)
    if wanted is not None:
        require_function(operators.SCORE_GRAD)
        if spec.reproducible:
            require_function("aclrtCtxSetSysParamOpt", " for reproducible gradients")


def kernel(spec: Spec, operands: Operands) -> str:
    return _route(spec, operands).kernel(spec, _with_operators_sinks(spec, operands))


def forward(spec: Spec, operands: Operands) -> Outputs:
    inner_spec, inner = _prepare(spec, _with_operators_sinks(spec, operands))
    result: Rows = _route(spec, operands).forward(inner_spec, inner)
    max_logit = result.row_max + 0 * result.row_sum if spec.wants_max_logit else None  # the sum keeps any NaN
    if operands.sinks is not None and inner.sinks is None:
        result = result.with_sinks(operands.sinks)
    return result.outputs(spec, operands)._replace(max_logit=max_logit)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    # The maximum and the sum include the sink, which is all that the operator needs to know of it.
    saved = rows.from_outputs(outputs)
    out, d_out = (visibility.without_padding(array, operands.query_lengths) for array in (outputs.out, cotangents.out))
    d_lse = None if cotangents.lse is None else jnp.where(outputs.lse == -jnp.inf, 0, cotangents.lse)

    gradients = Gradients()
    if any(wanted._replace(sinks=False)):
        gradients = _input_gradients(spec, operands._replace(sinks=None), saved._replace(out=out), d_out, d_lse)
    if wanted.sinks and operands.sinks is not None:
        delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1) - (0 if d_lse is None else d_lse)
        share = jnp.exp(operands.sinks[:, None] - saved.row_max) / saved.row_sum
        gradients = gradients._replace(sinks=-(share * delta).sum(1))
    return Gradients(*(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)))


def _input_gradients(
    spec: Spec, operands: Operands, saved: Rows, d_out: jax.Array, d_lse: jax.Array | None
) -> Gradients:
    inner_spec, inner = _prepare(spec, operands, spare_channels=0 if d_lse is None else 2)
    size, dtype = inner.value.shape[-1], inner.value.dtype
    out, d_out = saved.out.astype(dtype), d_out.astype(dtype)
    if d_lse is not None:
        # The operator takes no cotangent for L, whose effect is to come off each row's `dO . O`. So it rides in two
        # more channels, against -1 in the output and 0 in the values; the second holds what the first rounds off.
        high = jax.lax.reduce_precision(d_lse, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        d_out = jnp.concatenate([d_out, jnp.stack([high, d_lse - high], -1).astype(dtype)], -1)
        out = layout.widen(out, d_out.shape[-1], -1)

    route = _route(spec, operands, is_backward=True)
    padded = route.backward(inner_spec, inner, saved._replace(out=layout.widen(out, size)), layout.widen(d_out, size))
    d_query, d_key, d_value = (d[..., : x.shape[-1]] for d, x in zip(padded, operands[:3], strict=True))

    d_scale = None
    if operands.scale is not None:
        query = visibility.without_padding(operands.query, operands.query_lengths)
        d_scale = spec.scale * (d_query * query).sum((1, 3))
        d_query *= _traced_scale(spec, operands.scale)
    dtype = operands.query.dtype
    return Gradients(d_query.astype(dtype), d_key.astype(dtype), d_value.astype(dtype), scale=d_scale)


def _route(spec: Spec, operands: Operands, is_backward: bool = False) -> ModuleType:
    return packing if packing.serves(spec, operands, is_backward) else strips


def _with_operators_sinks(spec: Spec, operands: Operands) -> Operands:
    """The operands, without the sinks unless the operator takes them."""
    return operands if strips.takes_sinks(spec, operands) else operands._replace(sinks=None)


def _traced_scale(spec: Spec, scale: jax.Array) -> jax.Array:
    return spec.scale * scale[:, None, :, None]


def _prepare(spec: Spec, operands: Operands, spare_channels: int = 0) -> tuple[Spec, Operands]:
    """The same call with a static scale, zeros for padding, and one aligned head size."""
    owners = (operands.query_lengths, operands.key_lengths, operands.key_lengths)
    arrays = [visibility.without_padding(array, owner) for array, owner in zip(operands[:3], owners, strict=True)]
    if operands.scale is not None:
        # In float32, so that scaling the query rounds no more than the reference's scaling does.
        arrays = [array.astype(jnp.float32) for array in arrays]
        arrays[0] *= _traced_scale(spec, operands.scale)
        spec = dataclasses.replace(spec, scale=1.0)
    size = max(operands.query.shape[-1], operands.value.shape[-1] + spare_channels)
    query, key, value = (layout.widen(array, size + -size % _HEAD_SIZE_STEP) for array in arrays)
    return spec, operands._replace(query=query, key=key, value=value, scale=None)
