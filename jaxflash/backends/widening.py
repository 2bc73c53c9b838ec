"""Serves a float8_e4m3fn query on a backend that has no fp8 products: as bfloat16, beside an 8-bit cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.protocol import Backend
from jaxflash.core.spec import Operands, Outputs, Spec, Wanted


def widen(operands: Operands) -> Operands:
    """Exact with a scale for each head. One for each row is multiplied in, and the product is rounded."""
    query, scale = operands.query.astype(jnp.float32), operands.scale
    if operands.query_row_scales is not None:
        query *= operands.query_row_scales
    if operands.query_head_scales is not None:
        scale = operands.query_head_scales * (1 if scale is None else scale)
    return operands._replace(
        query=query.astype(jnp.bfloat16), scale=scale, query_head_scales=None, query_row_scales=None
    )


def shapes(operands: Operands) -> Operands:
    return jax.eval_shape(widen, operands)


class Widening(NamedTuple):
    """A backend, behind `widen`."""

    backend: Backend

    def refusal(self, spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
        return self.backend.refusal(spec, shapes(operands), wanted)

    def kernel(self, spec: Spec, operands: Operands) -> str:
        return self.backend.kernel(spec, shapes(operands))

    def forward(self, spec: Spec, operands: Operands) -> Outputs:
        return self.backend.forward(spec, widen(operands))

    def backward(self, *arguments: Any) -> Any:
        raise TypeError("attention with an 8-bit query is forward only")
