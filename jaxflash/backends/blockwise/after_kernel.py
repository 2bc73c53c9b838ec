"""The blockwise derivatives of a call whose forward pass ran in a kernel.

A kernel rounds the scores in its own way, and a huge one would not cancel against its L. So L is found again first.
"""

from typing import Any

from jaxflash.backends.blockwise import derivatives, forward_pass
from jaxflash.core.spec import Gradients, Operands, Outputs, Spec


def tangent(spec: Spec, operands: Operands, outputs: Outputs, *rest: Any) -> Outputs:
    return derivatives.tangent(spec, operands, _with_own_l(spec, operands, outputs), *rest)


def backward(spec: Spec, operands: Operands, outputs: Outputs, *rest: Any) -> Gradients:
    return derivatives.backward(spec, operands, _with_own_l(spec, operands, outputs), *rest)


def _with_own_l(spec: Spec, operands: Operands, outputs: Outputs) -> Outputs:
    own = forward_pass.forward(spec, operands)
    return outputs._replace(lse=own.lse, row_max=own.row_max)
