"""The backward pass: per-query terms in plain JAX, then only the kernels whose gradients are wanted."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.backends import blockwise
from jaxflash.backends.pallas import backward_kernels, layout
from jaxflash.backends.pallas.instance import Variant
from jaxflash.backends.pallas.scores import LOWEST, folded_shift
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted


def _row_dot(operands: Operands, out: jax.Array, d_out: jax.Array) -> jax.Array:
    """`rowsum(dO * O)` as `[B, T, N]`. The cotangent of a padded query may hold anything."""
    dot = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1)
    real = layout.real_tokens(out.shape[1], operands.query_lengths, operands.query_segments)
    return dot if real is None else jnp.where(real[..., None], dot, 0)


def _sink_probabilities(sinks: jax.Array, outputs: Outputs) -> jax.Array:
    assert outputs.lse is not None and outputs.row_max is not None
    sinks = sinks[:, None]
    return jnp.where(sinks == -jnp.inf, 0, jnp.exp((sinks - outputs.row_max) - outputs.lse))


def _rows(operands: Operands, outputs: Any, d_out: jax.Array, delta: jax.Array, folds: bool) -> backward_kernels.Rows:
    real = layout.real_tokens(d_out.shape[1], operands.query_lengths, operands.query_segments)
    if real is not None:
        delta = jnp.where(real[..., None], delta, 0)
    lse = jnp.maximum(outputs.lse, LOWEST)
    shift = folded_shift(operands.query.dtype, outputs.row_max, lse, outputs.lse == -jnp.inf) if folds else None
    statistics = jax.tree.map(lambda x: layout.pad_tokens(x.swapaxes(1, 2)), (delta, lse, outputs.row_max, shift))
    return backward_kernels.Rows(d_out, *statistics)


def _sum_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x.sum([axis for axis, size in enumerate(shape) if size != x.shape[axis]], keepdims=True)


def run(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    # Any pair may add to any element of a captured array. Kernels could sum that only with atomics, in no fixed order.
    # `score_mod` also takes away the closed form of a bias that is constant along the keys.
    is_row_bias = wanted.bias and spec.score_mod is not None and operands.bias.shape[-1] == 1  # type: ignore[union-attr]
    in_blocks = Wanted(False, False, False, bias=is_row_bias, captured=wanted.captured)
    gradients = _from_kernels(
        spec, operands, outputs, cotangents, wanted._replace(bias=wanted.bias and not is_row_bias)
    )
    if not any(in_blocks):
        return gradients
    more = blockwise.backward(spec, operands, outputs, cotangents, in_blocks)
    return gradients._replace(bias=more.bias if is_row_bias else gradients.bias, captured=more.captured)


def _from_kernels(
    spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted
) -> Gradients:
    batch_shape = operands.query.shape[:-3]
    flat = layout.prepare(spec, operands)
    outputs, (d_out, d_lse) = jax.tree.map(lambda x: layout.merge_batch(x, len(batch_shape)), (outputs, cotangents))
    variant = partial(Variant.of, spec=spec, operands=flat, batch_shape=batch_shape)

    row_dot = _row_dot(flat, outputs.out, d_out)
    # An L of -inf is a constant: it has neither a key nor a sink to pass its cotangent to.
    d_lse = jnp.zeros_like(row_dot) if d_lse is None else jnp.where(outputs.lse == -jnp.inf, 0, d_lse)
    delta = row_dot - d_lse
    rows = _rows(flat, outputs, d_out, delta, variant("dq").folds)
    d_sink_rows = 0 if flat.sinks is None else -_sink_probabilities(flat.sinks, outputs) * delta

    found: dict[str, Any] = {}
    if wanted.query or wanted.scale:
        found["query"], found["scale"] = backward_kernels.query_and_scale(
            variant("dq"), flat, rows, wanted.query, wanted.scale
        )
    if wanted.key or wanted.value:
        found["key"], found["value"] = backward_kernels.key_and_value(
            variant("dkv"), flat, rows, wanted.key, wanted.value
        )
    if wanted.sinks:
        found["sinks"] = jnp.sum(d_sink_rows, axis=1)
    if wanted.bias:
        assert operands.bias is not None
        if operands.bias.shape[-1] > 1:
            d_bias = backward_kernels.bias(variant("dbias"), flat, rows)
        else:
            # Adding one number to all of a row's logits, sink included, moves L by as much and changes nothing else.
            per_row = (d_lse - d_sink_rows).swapaxes(1, 2)
            d_bias = per_row.reshape(*batch_shape, *per_row.shape[1:], 1)
        found["bias"] = _sum_to(d_bias, operands.bias.shape)
    return Gradients(**{name: x.reshape(getattr(operands, name).shape) for name, x in found.items() if x is not None})
