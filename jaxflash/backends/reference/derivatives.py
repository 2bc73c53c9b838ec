"""The formula's derivatives of any order, given the forward pass's results.

With L held fixed, attention is two sums over the keys, `A = sum of dropout(P) * v` and `Z = sum of P`, where
`P = exp(score - L)` and the sink is one more term of Z. The output is `A / Z`, at a point where Z is 1. Every
derivative here is one of A and Z, so the results for disjoint blocks of keys add up. Like a kernel, they trust
`outputs`, which may cover more keys than `operands` holds.

A direction is a tangent of the operands, as `Gradients`, with None for zero.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxflash.backends.reference.formula import WHOLE, Block, terms, weigh
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

Sums = tuple[jax.Array, jax.Array]  # A [*B, T, N, Dv] and Z [*B, T, N]


def tangent(spec: Spec, operands: Operands, outputs: Outputs, *directions: Gradients, block: Block = WHOLE) -> Outputs:
    """The derivative of `(A - Z * out, Z)` along each direction in turn. Along one: the tangents of out and L."""
    weighted, total = _sums_along(spec, outputs, directions, block)(operands)
    return Outputs(weighted - total[..., None] * outputs.out.astype(total.dtype), total)


def backward(
    spec: Spec,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
    wanted: Wanted,
    *directions: Gradients,
    block: Block = WHOLE,
) -> Gradients:
    """The gradients, and with directions their derivative along each in turn, for fixed outputs and cotangents."""
    assert outputs.lse is not None
    d_out, d_lse = live_cotangents(operands, outputs, cotangents, block)
    d_out = d_out.astype(outputs.lse.dtype)
    delta = (d_out * outputs.out.astype(d_out.dtype)).sum(-1)
    if d_lse is not None:
        delta -= d_lse
    sums = _sums_along(spec, outputs, directions, block)
    _, pullback = jax.vjp(lambda inputs: sums(operands.replacing(inputs)), wanted.select(operands))
    return pullback((d_out, -delta))[0]


def moved_by(direction: Gradients | Operands, operands: Gradients | Operands) -> Gradients:
    """The operands for which a direction has a tangent."""
    return Wanted.where(lambda step: step is not None, direction).select(operands)


def live_cotangents(operands: Operands, outputs: Outputs, cotangents: Cotangents, block: Block = WHOLE) -> Cotangents:
    """Zeroes the cotangents of what is constant, which may hold anything: empty rows, and the output of padded ones."""
    assert outputs.lse is not None
    is_empty = outputs.lse == -jnp.inf
    has_no_output = is_empty
    if operands.query_lengths is not None:
        query = jnp.expand_dims(block.indices(is_empty.shape[-2], 0)[0], range(is_empty.ndim - 2))
        has_no_output |= query >= operands.query_lengths[..., None, None]
    d_lse = None if cotangents.lse is None else jnp.where(is_empty, 0, cotangents.lse)
    return Cotangents(jnp.where(has_no_output[..., None], 0, cotangents.out), d_lse)


def _sums_along(
    spec: Spec, outputs: Outputs, directions: Sequence[Gradients], block: Block
) -> Callable[[Operands], Sums]:
    assert outputs.lse is not None and outputs.row_max is not None
    lse = jnp.where(outputs.lse == -jnp.inf, 0, outputs.lse).mT
    row_max = outputs.row_max.mT

    def sums(operands: Operands) -> Sums:
        scores, values, sinks = terms(spec, operands, block)
        probabilities = jnp.exp(scores - row_max[..., None] - lse[..., None])
        total = probabilities.sum(-1) + jnp.exp(sinks - row_max - lse)
        return weigh(spec, operands, probabilities, values, block), total.mT

    derivative: Callable[[Operands], Sums] = sums
    for direction in directions:
        derivative = _along(derivative, direction)
    return derivative


def _along(function: Callable[[Operands], Sums], direction: Gradients) -> Callable[[Operands], Sums]:
    def derivative(operands: Operands) -> Sums:
        moved = moved_by(direction, operands)
        steps = jax.tree.map(lambda step, array: step.astype(array.dtype), direction, moved)
        return jax.jvp(lambda inputs: function(operands.replacing(inputs)), (moved,), (steps,))[1]

    return derivative
