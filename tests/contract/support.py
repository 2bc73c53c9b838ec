"""Where each implementation runs in the tests, and what it refuses by design."""

import functools

import jax
import jax.extend
import numpy as np
import pytest

from jaxflash.backends import pallas

IMPLEMENTATIONS = ("cpu", "cuda", "cuda_sm80", "pallas", "ascend", "tpu", "blockwise", "reference")
# Interpreted splash attention is the slowest, so backends/test_tpu.py takes a sample of the suite for it.
BY_DEFAULT = tuple(name for name in IMPLEMENTATIONS if name != "tpu")

# A call with one of these features must raise. Every other call must be served.
REFUSED = {
    "tpu": {"bias", "mask", "alibi_slopes", "dropout_rate", "paged_attention", "traced_window", "return_max_logit"},
    "ascend": {"softcap", "d_bias"},
}

needs_pallas_triton = pytest.mark.skipif(not pallas.has_triton(), reason="this JAX lacks Pallas-Triton")


def features(call):
    """The names by which `REFUSED` knows a call: its function, arguments and gradients."""
    found = {call.function, *call.arguments, *(f"d_{name}" for name in call.wanted)}
    sides = jax.tree.leaves(call.arguments.get("local_window_size"))
    return found | {"traced_window"} if any(isinstance(side, np.ndarray) for side in sides) else found


def refused(implementation, call):
    return REFUSED.get(implementation, set()) & features(call)


@functools.cache
def _gpu():
    return jax.devices()[0] if jax.default_backend() == "gpu" else None


def has_nvidia_gpu():
    return _gpu() is not None and "cuda" in _gpu().client.platform_version.lower()


def runs_on_gpu(implementation):
    return implementation in ("cuda", "cuda_sm80", "pallas") and _gpu() is not None


def is_emulated(implementation):
    """Whether it is interpreted, or a stand-in, or plain jnp on the CPU: each takes seconds for a call."""
    return implementation in ("pallas", "tpu", "blockwise", "reference", "ascend") and not runs_on_gpu(implementation)


def device(implementation):
    if implementation == "ascend" and "jaxflash_ascend" in jax.extend.backend.backends():
        return jax.devices("jaxflash_ascend")[-1]
    return _gpu() if runs_on_gpu(implementation) else jax.devices("cpu")[0]
