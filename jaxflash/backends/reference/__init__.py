"""The reference as a backend: it serves what no kernel can, and defines the derivatives of both primitives."""

import jax
import jax.numpy as jnp

from jaxflash.backends.reference import formula
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

forward = formula.forward


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    return None


def kernel(spec: Spec, operands: Operands) -> str:
    return "jnp"


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    """Like a kernel, it trusts `outputs`, which in ring attention cover more keys than `operands` holds."""
    assert outputs.lse is not None and outputs.row_max is not None
    is_empty = outputs.lse == -jnp.inf
    lse = jnp.where(is_empty, 0, outputs.lse).mT
    row_max = outputs.row_max.mT
    # Padded rows have no output, so their cotangents may hold anything.
    d_out = jnp.where(is_empty[..., None], 0, cotangents.out).astype(lse.dtype)
    if operands.query_lengths is not None:
        rows = jnp.arange(d_out.shape[-3])[:, None, None]
        d_out = jnp.where(rows < operands.query_lengths[..., None, None, None], d_out, 0)
    delta = (d_out * outputs.out.astype(lse.dtype)).sum(-1)
    if cotangents.lse is not None:
        delta -= jnp.where(is_empty, 0, cotangents.lse)

    def potential(inputs: Gradients) -> jax.Array:
        """Its derivative by a score is `P * (dP - delta)`, and by a sink `-exp(sink - L) * delta`."""
        scores, values, sinks = formula.terms(spec, operands.replacing(inputs))
        probabilities = jnp.exp(scores - row_max[..., None] - lse[..., None])
        total = probabilities.sum(-1) + jnp.exp(sinks - row_max - lse)
        return (formula.weigh(spec, operands, probabilities, values) * d_out).sum() - (total * delta.mT).sum()

    return jax.grad(potential)(wanted.select(operands))
