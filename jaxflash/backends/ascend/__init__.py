"""The Ascend backend: Huawei's aclnn attention operators, behind the PJRT plugin or staged from the CPU platform."""

import functools

import jax

from jaxflash.backends.ascend import inference, layout, operators, packing, paged, pairs, ragged, runtime, training
from jaxflash.backends.ascend.constraints import ConstraintError
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS | {"alibi_slopes", "dropout_rate", "dropout_seeds", "page_table", "query_starts", "token_spans"}
SERVES |= {"left_sides", "right_sides", "wants_max_logit"}


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    """Why the operators cannot serve a call, or None if they can."""
    try:
        chip = runtime.chip()
    except RuntimeError as error:
        return str(error)
    shapes = _shapes(operands)
    if shapes.query_starts is not None:
        return _ragged_refusal(spec, shapes)
    if paged.is_read_in_place(spec, shapes):
        return None
    shapes = _dense_shapes(spec, shapes)
    for_training = _training_refusal(chip, spec, shapes, wanted)
    if wanted is not None or for_training is None:
        return for_training
    for_inference = _inference_refusal(chip, spec, shapes)
    return for_inference and f"{for_inference}; {for_training}"


def kernel(spec: Spec, operands: Operands) -> str:
    """The operator that would serve a call. Traced values can still send a packed call to the padded operator."""
    chip, shapes = runtime.chip(), _shapes(operands)
    if shapes.query_starts is not None or paged.is_read_in_place(spec, shapes):
        return operators.FUSED_INFER
    shapes = _dense_shapes(spec, shapes)
    takes_too_much = inference.builds_pairs(spec, shapes) and pairs.strip_queries(shapes) < shapes.query.shape[1]
    is_packed = shapes.query_segments is not None and packing.serves(spec, shapes)
    prefers_training = (takes_too_much or is_packed) and not _training_refusal(chip, spec, shapes)
    if prefers_training or _inference_refusal(chip, spec, shapes):
        return training.kernel(spec, shapes)
    return operators.PROMPT


def forward(spec: Spec, operands: Operands) -> Outputs:
    """The forward pass, on arrays shaped as `Operands` says."""
    batch, operator = operands.query.shape[:-3], kernel(spec, operands)
    operands = layout.one_batch_axis(operands, batch)
    if operands.query_starts is not None:
        outputs = ragged.forward(spec, operands)
    elif operator == operators.FUSED_INFER:
        outputs = paged.forward(spec, operands)
    elif operator == operators.PROMPT:
        outputs = Outputs(inference.forward(runtime.chip(), spec, paged.gathered(spec, operands)))
    else:
        outputs = training.forward(spec, paged.gathered(spec, operands))
    return layout.with_batch_axes(outputs, batch)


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


def _dense_shapes(spec: Spec, shapes: Operands) -> Operands:
    """Those of the call once any pages are gathered."""
    return jax.eval_shape(functools.partial(paged.gathered, spec), shapes)


def _ragged_refusal(spec: Spec, shapes: Operands) -> str | None:
    """No other operator stands in, since an engine's pool must not be gathered."""
    try:
        paged.check(spec, shapes, queries=1)
    except ConstraintError as error:
        return f"for {operators.FUSED_INFER}, {error}"
    return None


def _training_refusal(chip: str, spec: Spec, shapes: Operands, wanted: Wanted | None = None) -> str | None:
    try:
        training.check(chip, spec, shapes, wanted)
    except ConstraintError as error:
        return f"for {operators.SCORE}, {error}"
    return None


@functools.lru_cache(maxsize=256)
def _inference_refusal(chip: str, spec: Spec, shapes: Operands) -> str | None:
    """Tracing the call meets every constraint on the way, so that each is stated once."""
    try:
        jax.eval_shape(functools.partial(inference.forward, chip, spec), shapes)
    except ConstraintError as error:
        return f"for {operators.PROMPT}, {error}"
    return None
