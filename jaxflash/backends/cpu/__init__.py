"""The CPU backend: tiled, vectorised kernels on XLA's thread pool. Their source is in xla_ffi/cpu."""

import functools
import os
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxflash.backends import ffi
from jaxflash.backends.cpu import bytecode
from jaxflash.backends.protocol import BASICS, SERVING
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds", "page_table", "d_bias"}
SERVES |= {"score_mod", "mask_mod", "captured", "d_captured"}
SERVES |= SERVING | {"latent", "batch_invariant"}
SERVES |= {"left_sides", "right_sides", "wants_max_logit"}

_MAX_THREADS = 1024


@functools.cache
def _extension() -> ModuleType:
    return ffi.load("_cpu_ffi", "cpu")


def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""
    return _extension().instruction_sets()


def _instruction_set() -> str:
    supported = instruction_sets()
    name = os.environ.get("JAXFLASH_CPU_ISA") or supported[0]
    if name not in supported:
        raise ValueError(f"JAXFLASH_CPU_ISA is {name!r}; on this processor it must be one of {supported}")
    return name


def _threads() -> int:
    """How many threads to share the work among. Zero leaves it to the handler, which knows XLA's pool."""
    text = os.environ.get("JAXFLASH_CPU_THREADS")
    if not text:
        return 0
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
        raise ValueError(f"JAXFLASH_CPU_THREADS is {text!r}; it must be a whole number from 1 to {_MAX_THREADS}")
    return int(text)


def _attributes(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> dict[str, Any]:
    functions = bytecode.attributes(spec, operands, wanted, _extension().opcodes())
    return {"instruction_set": _instruction_set(), "threads": np.int64(_threads()), **functions}


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    """Why these kernels cannot serve a call, or None if they can."""
    try:
        _extension()
    except ImportError as error:
        return f"its compiled extension could not be loaded ({error})"
    return None


def is_loaded() -> bool:
    try:
        return bool(_extension())
    except ImportError:
        return False


def write_pieces(array: jax.Array, places: jax.Array, pieces: jax.Array) -> jax.Array:
    """Writes equal pieces into an array in place. `places` counts such pieces, and any outside the array is skipped."""
    result = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return jax.ffi.ffi_call("jaxflash_cpu_write", result, input_output_aliases={0: 0})(array, places, pieces)


def kernel(spec: Spec, operands: Operands) -> str:
    """The instruction set of the kernel that would serve a call."""
    return _instruction_set()


def forward(spec: Spec, operands: Operands) -> Outputs:
    """The forward pass, on arrays shaped as `Operands` says."""
    return ffi.forward("jaxflash_cpu_forward", spec, operands, **_attributes(spec, operands))


def serves_direction(spec: Spec, operands: Operands, direction: Gradients, wanted: Wanted | None) -> bool:
    """There is a kernel for every tangent, and none for second derivatives."""
    return wanted is None


def tangent(spec: Spec, operands: Operands, outputs: Outputs, direction: Gradients) -> Outputs:
    """The tangents of the output and of L. It takes the same slopes of `score_mod` as the moving arrays' gradients."""
    attributes = _attributes(spec, operands, Wanted.where(lambda array: array is not None, direction))
    return ffi.tangent("jaxflash_cpu_tangent", spec, operands, outputs, direction, **attributes)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    """The wanted gradients, each shaped like its operand. That of the bias is float32."""
    return ffi.backward(
        "jaxflash_cpu_backward", spec, operands, outputs, cotangents, wanted, **_attributes(spec, operands, wanted)
    )
