"""The NVIDIA backend: picks a kernel family, and compiles exactly the kernels that a call needs."""

import functools
import itertools
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxflash.backends import ffi
from jaxflash.backends.cuda import common, compiler, decode, device, short, sm80, sm80_tiles, sm90, tasks
from jaxflash.backends.cuda.sm90 import directions, fp8
from jaxflash.backends.cuda.sm90.traits import BIAS_ALIGNMENT
from jaxflash.backends.protocol import BASICS, SERVING
from jaxflash.core import paging
from jaxflash.core.spec import OPERANDS, ArrayOrShape, Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS | SERVING | fp8.SCALES | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds", "d_bias"}
SERVES |= {"left_sides", "right_sides", "wants_max_logit", "latent", "batch_invariant"}
SERVES |= {"score_mod", "mask_mod", "captured", "d_captured"}

# Kernels move rows in pieces of so many numbers. Other head sizes are padded with a copy.
_HEAD_ALIGNMENT = 8
_FP8_HEAD_ALIGNMENT = 16
_WIDEST_LATENT = 576, 512  # keys and values

Arrays = TypeVar("Arrays", Operands, Gradients)


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    try:
        architecture = device.architecture()
        _register()
    except LookupError as error:
        return str(error)
    except ImportError as error:
        return f"jaxflash was built without its CUDA handlers ({error})"
    if architecture < device.OLDEST_ARCHITECTURE:
        return f"the CUDA kernels need an Ampere (sm_80) or newer GPU, and this is sm_{architecture}"
    if operands.query.dtype.itemsize == 1 and not _has_fp8_products(spec, operands, architecture):
        return "it has no kernel with fp8 products for this call"
    sizes = operands.query.shape[-1], paging.as_tokens(spec, operands).value.shape[-1]
    if any(size > widest for size, widest in zip(sizes, _WIDEST_LATENT, strict=True)):
        return "latent keys and values have {} and {} columns, and may have {} and {}".format(*sizes, *_WIDEST_LATENT)
    if spec.pool is not None and any(size % _HEAD_ALIGNMENT for size in sizes):
        return f"the pool is read in place, which needs head sizes that are multiples of {_HEAD_ALIGNMENT}, not {sizes}"
    for name, row in OPERANDS.items():
        arrays = jax.tree.leaves(getattr(operands, name)) if row.broadcasts else []
        if any(_batch_runs(array, operands.query) > common.MAX_BATCH_AXES for array in arrays):
            return (
                f"{row.public} alternates between broadcast and full batch axes more than {common.MAX_BATCH_AXES} times"
            )
    shapes = paging.as_tokens(spec, operands)
    return sm80_tiles.refusal(spec, shapes, architecture, wanted is not None) or compiler.unavailable(architecture)


def kernel(spec: Spec, operands: Operands) -> str:
    operands = _map_heads(_aligned_shape, paging.as_tokens(spec, operands))
    chosen = family(spec, operands, device.architecture())
    return chosen.kernel(spec, _map_bias(_aligned_shape, spec, operands, chosen))


def forward(spec: Spec, operands: Operands) -> Outputs:
    _register()
    architecture, aligned = device.architecture(), _map_heads(_align, operands)
    chosen = family(spec, paging.as_tokens(spec, aligned), architecture)
    aligned = _map_bias(_align, spec, aligned, chosen)
    launch = chosen.forward(spec, paging.as_tokens(spec, aligned), architecture)
    outputs = ffi.forward(launch.target, spec, aligned, **launch.attributes())
    return outputs._replace(out=_trim(outputs.out, paging.as_tokens(spec, operands).value))


def serves_direction(spec: Spec, operands: Operands, direction: Gradients, wanted: Wanted | None) -> bool:
    operands = _map_heads(_aligned_shape, operands)
    is_hopper = family(spec, operands, device.architecture(), is_backward=True) is sm90
    return is_hopper and directions.serves(spec, operands, direction, wanted)


def tangent(spec: Spec, operands: Operands, outputs: Outputs, direction: Gradients) -> Outputs:
    _register()
    aligned, direction = _map_heads(_align, operands), _map_heads(_align, direction)
    launch = directions.tangent(spec, aligned, device.architecture(), direction)
    outputs = outputs._replace(out=_align(outputs.out))
    tangents = ffi.tangent(launch.target, spec, aligned, outputs, direction, **launch.attributes())
    return tangents._replace(out=_trim(tangents.out, operands.value))


def backward(
    spec: Spec,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
    wanted: Wanted,
    direction: Gradients | None = None,
) -> Gradients:
    _register()
    architecture, aligned = device.architecture(), _map_heads(_align, operands)
    if direction is not None:
        direction = _map_heads(_align, direction)
        launch = directions.backward(spec, aligned, architecture, wanted, direction)
    elif short.serves_backward(spec, aligned, wanted):
        launch = short.backward(spec, aligned, architecture, wanted)
    else:
        chosen = family(spec, aligned, architecture, is_backward=True)
        aligned = _map_bias(_align, spec, aligned, chosen)
        launch = chosen.backward(spec, aligned, architecture, wanted)
    outputs, cotangents = outputs._replace(out=_align(outputs.out)), cotangents._replace(out=_align(cotangents.out))
    gradients = ffi.backward(
        launch.target, spec, aligned, outputs, cotangents, wanted, direction, **launch.attributes()
    )
    if direction is not None and gradients.sinks is not None:
        # The kernels give the plain gradient of a sink, which goes as its exponential and depends on no other operand.
        gradients = gradients._replace(sinks=gradients.sinks * (0 if direction.sinks is None else direction.sinks))
    names = [name for name in ("query", "key", "value", "bias") if getattr(wanted, name)]
    return gradients._replace(**{name: _trim(getattr(gradients, name), getattr(operands, name)) for name in names})


def family(spec: Spec, operands: Operands, architecture: int, is_backward: bool = False) -> ModuleType:
    """The module whose `kernel`, `forward` and `backward` describe the launches for this call."""
    if _has_fp8_products(spec, operands, architecture):
        return fp8
    if not is_backward and tasks.serves(spec, operands, architecture):
        return tasks
    if not is_backward and short.serves_forward(spec, operands):
        return short
    if decode.serves(spec, operands) and not is_backward:
        return decode
    return sm90 if sm90.serves(spec, operands, architecture) and spec.page_size is None else sm80


def _has_fp8_products(spec: Spec, operands: Operands, architecture: int) -> bool:
    """Decoding waits for memory alone, and so gains nothing from them."""
    is_hopper = sm90.is_allowed(spec, architecture)
    return is_hopper and fp8.serves(spec, operands) and operands.query.shape[-3] > decode.MAX_QUERIES


@functools.cache
def _register() -> None:
    ffi.load("_cuda_ffi", "CUDA")


def _batch_runs(array: ArrayOrShape, query: ArrayOrShape) -> int:
    broadcast = [size != full for size, full in zip(array.shape, query.shape[:-3], strict=False) if full > 1]
    return len(list(itertools.groupby(broadcast)))


def _map_heads(function: ArrayOrShape, arrays: Arrays) -> Arrays:
    is_fp8 = arrays.query is not None and arrays.query.dtype.itemsize == 1
    function = functools.partial(function, multiple=_FP8_HEAD_ALIGNMENT if is_fp8 else _HEAD_ALIGNMENT)
    heads = {name: getattr(arrays, name) for name in ("query", "key", "value")}
    return arrays._replace(**jax.tree.map(function, heads))


def _map_bias(function: ArrayOrShape, spec: Spec, operands: Operands, chosen: ModuleType) -> Operands:
    if chosen is not sm90 or not sm90.wants_padded_bias(spec, operands):
        return operands
    return operands._replace(bias=function(operands.bias, multiple=BIAS_ALIGNMENT))


def _aligned_shape(array: ArrayOrShape, multiple: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*array.shape[:-1], common.round_up(array.shape[-1], multiple)), array.dtype)


def _align(array: jax.Array, multiple: int = _HEAD_ALIGNMENT) -> jax.Array:
    padding = -array.shape[-1] % multiple
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)]) if padding else array


def _trim(array: jax.Array, like: jax.Array) -> jax.Array:
    return array if array.shape[-1] == like.shape[-1] else array[..., : like.shape[-1]]
