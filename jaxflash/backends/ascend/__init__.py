"""The Ascend backend: Huawei's aclnn attention operators, behind the PJRT plugin or staged from the CPU platform."""

import functools

import jax

from jaxflash.backends.ascend import inference, layout, operators, runtime, training
from jaxflash.backends.ascend.constraints import ConstraintError
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    """Why the operators cannot serve a call, or None if they can."""
    if wanted is not None and spec.reproducible:
        return "the Ascend operators do not offer reproducible gradients"
    try:
        chip = runtime.chip()
    except RuntimeError as error:
        return str(error)

    shapes = _shapes(operands)
    try:
        training.check(chip, shapes)
    except ConstraintError as error:
        for_training = f"for {operators.SCORE}, {error}"
        if wanted is not None:
            return for_training
        for_inference = _inference_refusal(chip, spec, shapes)
        return for_inference and f"for {operators.PROMPT}, {for_inference}; {for_training}"
    return None


def kernel(spec: Spec, operands: Operands) -> str:
    """The operator that would serve a call."""
    return operators.SCORE if _inference_refusal(runtime.chip(), spec, _shapes(operands)) else operators.PROMPT


def forward(spec: Spec, operands: Operands) -> Outputs:
    """The forward pass, on arrays shaped as `Operands` says."""
    batch = operands.query.shape[:-3]
    merged = layout.one_batch_axis(operands, batch)
    if kernel(spec, operands) == operators.PROMPT:
        return layout.with_batch_axes(Outputs(inference.forward(runtime.chip(), spec, merged)), batch)
    return layout.with_batch_axes(training.forward(spec, merged), batch)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    """The wanted gradients, each shaped like its operand."""
    batch = operands.query.shape[:-3]
    operands, outputs, cotangents = layout.one_batch_axis((operands, outputs, cotangents), batch)
    return layout.with_batch_axes(training.backward(spec, operands, outputs, cotangents, wanted), batch)


def _shapes(operands: Operands) -> Operands:
    """The shapes and dtypes of the operands once they have one batch axis."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), operands)
    merge = functools.partial(layout.one_batch_axis, batch=operands.query.shape[:-3])
    return jax.eval_shape(merge, shapes)


@functools.lru_cache(maxsize=256)
def _inference_refusal(chip: str, spec: Spec, shapes: Operands) -> str | None:
    """Tracing the call meets every constraint on the way, so that each is stated once."""
    try:
        jax.eval_shape(functools.partial(inference.forward, chip, spec), shapes)
    except ConstraintError as error:
        return str(error)
    return None
