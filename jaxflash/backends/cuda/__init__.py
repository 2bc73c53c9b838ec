"""The NVIDIA backend: picks a kernel family, and compiles exactly the kernels that a call needs."""

import functools
import itertools
from types import ModuleType

import jax
import jax.numpy as jnp

from jaxflash.backends import ffi
from jaxflash.backends.cuda import common, compiler, decode, device, short, sm80, sm90
from jaxflash.backends.cuda.sm90 import fp8
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import OPERANDS, ArrayOrShape, Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS | fp8.SCALES | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds", "page_table", "d_bias"}
SERVES |= {"left_sides", "right_sides", "wants_max_logit"}

# Kernels move rows in 16-byte pieces. Other head sizes are padded with a copy.
_PIECE_BYTES = 16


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
    if operands.key.dtype.itemsize == 1 and not _has_fp8_products(spec, operands, architecture):
        return "it has no kernel for these 8-bit arrays"
    for name, row in OPERANDS.items():
        arrays = jax.tree.leaves(getattr(operands, name)) if row.broadcasts else []
        if any(_batch_runs(array, operands.query) > common.MAX_BATCH_AXES for array in arrays):
            return (
                f"{row.public} alternates between broadcast and full batch axes more than {common.MAX_BATCH_AXES} times"
            )
    return compiler.unavailable(architecture)


def kernel(spec: Spec, operands: Operands) -> str:
    operands = _map_heads(_aligned_shape, operands)
    return family(spec, operands, device.architecture()).kernel(spec, operands)


def forward(spec: Spec, operands: Operands) -> Outputs:
    _register()
    architecture, aligned = device.architecture(), _map_heads(_align, operands)
    launch = family(spec, aligned, architecture).forward(spec, aligned, architecture)
    outputs = ffi.forward(launch.target, spec, aligned, **launch.attributes())
    return outputs._replace(out=_trim(outputs.out, operands.value))


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    _register()
    architecture, aligned = device.architecture(), _map_heads(_align, operands)
    kernels = short if short.serves(spec, aligned, wanted) else family(spec, aligned, architecture, is_backward=True)
    launch = kernels.backward(spec, aligned, architecture, wanted)
    outputs, cotangents = outputs._replace(out=_align(outputs.out)), cotangents._replace(out=_align(cotangents.out))
    gradients = ffi.backward(launch.target, spec, aligned, outputs, cotangents, wanted, **launch.attributes())
    names = [name for name in ("query", "key", "value") if getattr(wanted, name)]
    return gradients._replace(**{name: _trim(getattr(gradients, name), getattr(operands, name)) for name in names})


def family(spec: Spec, operands: Operands, architecture: int, is_backward: bool = False) -> ModuleType:
    """The module whose `kernel`, `forward` and `backward` describe the launches for this call."""
    if _has_fp8_products(spec, operands, architecture):
        return fp8
    if decode.serves(spec, operands) and not is_backward:
        return decode
    is_portable = (
        spec.implementation == "cuda_sm80" or spec.page_size is not None or operands.query.dtype == jnp.float32
    )
    return sm90 if architecture == device.HOPPER and not is_portable else sm80


def _has_fp8_products(spec: Spec, operands: Operands, architecture: int) -> bool:
    """Decoding waits for memory alone, and so gains nothing from them."""
    is_hopper = architecture == device.HOPPER and spec.implementation != "cuda_sm80"
    return is_hopper and fp8.serves(spec, operands) and operands.query.shape[-3] > decode.MAX_QUERIES


@functools.cache
def _register() -> None:
    ffi.load("_cuda_ffi", "CUDA")


def _batch_runs(array: ArrayOrShape, query: ArrayOrShape) -> int:
    broadcast = [size != full for size, full in zip(array.shape, query.shape[:-3], strict=False) if full > 1]
    return len(list(itertools.groupby(broadcast)))


def _map_heads(function: ArrayOrShape, operands: Operands) -> Operands:
    return operands._replace(query=function(operands.query), key=function(operands.key), value=function(operands.value))


def _aligned_shape(array: ArrayOrShape) -> jax.ShapeDtypeStruct:
    size = common.round_up(array.shape[-1], _PIECE_BYTES // min(array.dtype.itemsize, 2))
    return jax.ShapeDtypeStruct((*array.shape[:-1], size), array.dtype)


def _align(array: jax.Array) -> jax.Array:
    padding = _aligned_shape(array).shape[-1] - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)]) if padding else array


def _trim(array: jax.Array, like: jax.Array) -> jax.Array:
    return array if array.shape[-1] == like.shape[-1] else array[..., : like.shape[-1]]
