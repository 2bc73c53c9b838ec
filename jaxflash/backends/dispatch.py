"""Which backend serves a call."""

import importlib
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from jaxflash.backends import blockwise, reference, widening
from jaxflash.backends.blockwise import after_kernel
from jaxflash.backends.protocol import Backend
from jaxflash.core.spec import Gradients, Operands, Spec, Wanted, features, value_size

ASCEND_PLATFORM = "jaxflash_ascend"
DEFAULTS = {"cuda": "cuda", "rocm": "pallas", "cpu": "cpu", "tpu": "tpu", ASCEND_PLATFORM: "ascend"}


class _Implementation(NamedTuple):
    module: str
    platforms: tuple[str, ...] | None  # None stands for all
    is_presentable: bool  # whether it calls through `backends.ffi`, which can present a call for XLA to split
    widest_head: int = 256  # of a kernel. A backend that serves `Spec.latent` states its own limit for that


IMPLEMENTATIONS = {
    "cuda": _Implementation("cuda", ("cuda",), True, widest_head=512),
    "cuda_sm80": _Implementation("cuda", ("cuda",), True, widest_head=512),
    "pallas": _Implementation("pallas", None, False),
    "cpu": _Implementation("cpu", ("cpu",), True, widest_head=512),
    "ascend": _Implementation("ascend", ("cpu", ASCEND_PLATFORM), False, widest_head=512),
    "tpu": _Implementation("tpu", None, False),
    "blockwise": _Implementation("blockwise", None, False),
    "reference": _Implementation("reference", None, False),
}
_SERVE_EVERYTHING: dict[str, Backend] = {"blockwise": blockwise, "reference": reference}
# An engine would rather stop than have its pool gathered, or lose the bits that it was promised.
_NEVER_FALL_BACK = {"pool", "query_starts", "batch_invariant"}


class FallbackWarning(UserWarning):
    """No kernel can serve a call, so plain jnp does, a block at a time: in linear memory, but slowly."""


class Choice(NamedTuple):
    implementation: str
    backend: Backend
    reason: str
    is_fallback: bool = False


def choose(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> Choice:
    """The backend for a call on `spec.platform`. Raises `ValueError` if the caller forced one that cannot serve it."""
    name = spec.implementation or DEFAULTS.get(spec.platform or "")
    if name is None:
        return _fall_back(spec, operands, f"there is no kernel for the platform {spec.platform}")

    platforms = IMPLEMENTATIONS[name].platforms
    if platforms is not None and spec.platform not in platforms:
        raise ValueError(
            f"implementation={name!r} cannot serve this call: it runs on the platform {' or '.join(platforms)}, "
            f"but the call is being compiled for {spec.platform}"
        )
    if is_empty(operands):
        return Choice("reference", reference, "an array is empty, so there is nothing for a kernel to do")

    served = _load(name, spec, operands, wanted)
    if not isinstance(served, str):
        reason = "it was asked for" if spec.implementation else f"it is the default on the platform {spec.platform}"
        return Choice(name, served, reason)
    if spec.implementation:
        raise ValueError(f"implementation={name!r} cannot serve this call: {served}")
    return _fall_back(spec, operands, f"the {name} backend cannot serve this call: {served}")


def _fall_back(spec: Spec, operands: Operands, reason: str) -> Choice:
    if needed := [public for feature, public in features(spec, operands).items() if feature in _NEVER_FALL_BACK]:
        raise ValueError(f"a call with {needed[-1]} needs a kernel, but {reason}")
    return Choice("blockwise", blockwise, reason, True)


def choose_derivative(spec: Spec, operands: Operands, directions: list[Gradients], wanted: Wanted | None) -> Choice:
    """The backend for a tangent, or for the `wanted` gradients or their derivative. Blockwise has what kernels lack."""
    of_forward = choose(spec, operands)
    serves = getattr(of_forward.backend, "serves_direction", None)
    if serves and len(directions) == 1 and serves(spec, operands, directions[0], wanted):
        return of_forward
    choice = Choice("blockwise", blockwise, "no kernel has it") if directions else choose(spec, operands, wanted)
    if choice.backend is blockwise and of_forward.backend is not blockwise and not spec.has_more_keys:
        return choice._replace(backend=cast(Backend, after_kernel))
    return choice


def is_empty(operands: Operands) -> bool:
    return any(0 in array.shape for array in jax.tree.leaves(operands))


def _load(name: str, spec: Spec, operands: Operands, wanted: Wanted | None) -> Backend | str:
    """The named backend, or why it cannot serve the call."""
    if name in _SERVE_EVERYTHING:
        return _SERVE_EVERYTHING[name].refusal(spec, operands, wanted) or _SERVE_EVERYTHING[name]
    if operands.query.dtype == jnp.float64:
        return "query is float64, and kernels take bfloat16, float16 or float32"
    for argument, size in (("query", operands.query.shape[-1]), ("value", value_size(spec, operands))):
        if size > (widest := IMPLEMENTATIONS[name].widest_head) and not spec.latent:
            return f"the head size of {argument} is {size}, and its kernels take at most {widest}"
    try:
        module = importlib.import_module(f"jaxflash.backends.{IMPLEMENTATIONS[name].module}")
        serves, backend = module.SERVES, cast(Backend, module)
    except Exception as error:  # A backend's libraries can fail to load in any way.
        return f"it failed to load ({type(error).__name__}: {error})"

    def refusal(operands: Operands) -> str | None:
        if lacking := [public for feature, public in features(spec, operands, wanted).items() if feature not in serves]:
            return f"it does not offer {', nor '.join(dict.fromkeys(lacking))}"
        return backend.refusal(spec, operands, wanted)

    reason = refusal(operands)
    if reason and operands.query.dtype == jnp.float8_e4m3fn:
        return refusal(widening.shapes(operands)) or widening.Widening(backend)
    return reason or backend
