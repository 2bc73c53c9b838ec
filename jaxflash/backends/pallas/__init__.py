"""Pallas-Triton kernels: compiled on AMD and NVIDIA GPUs, interpreted elsewhere.

JAX 0.12.2 removed Pallas-Triton, so nothing imports it until `refusal` has found it.
"""

import importlib

import jax

from jaxflash.backends.protocol import BASICS, SERVING
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = BASICS | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds", "page_table", "d_bias"}
SERVES |= {"left_sides", "right_sides", "wants_max_logit"}
SERVES |= {"score_mod", "mask_mod", "captured", "d_captured"}
SERVES |= SERVING

_TRITON = "jax.experimental.pallas.triton"
_TRITON_NAMES = ("CompilerParams", "elementwise_inline_asm", "load", "store")


def has_triton() -> bool:
    try:
        triton = importlib.import_module(_TRITON)
    except ImportError:
        return False
    return all(hasattr(triton, name) for name in _TRITON_NAMES)


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    if not has_triton():
        return (
            f"JAX {jax.__version__} lacks Pallas-Triton ({_TRITON}), which the kernels for AMD GPUs need; "
            "install a JAX that has it, from 0.10.2 to 0.12.1"
        )
    if operands.key.dtype.itemsize == 1 and any(2**31 < array.size <= 2**32 for array in operands[1:3]):
        return "Pallas cannot index an 8-bit cache of between 2 and 4 GiB on a device; make it larger or smaller"
    return None


def kernel(spec: Spec, operands: Operands) -> str:
    return "pallas_flash"


def forward(spec: Spec, operands: Operands) -> Outputs:
    from jaxflash.backends.pallas import forward_pass

    return forward_pass.run(spec, operands)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    from jaxflash.backends.pallas import backward_pass

    return backward_pass.run(spec, operands, outputs, cotangents, wanted)
