"""What `jax.export` needs."""

import contextlib

import jax
import jax.numpy as jnp

from jaxflash.backends import dispatch, ffi
from jaxflash.core.spec import Operands, Spec

# The custom calls that do not go through `backends.ffi`.
_OTHER_TARGETS = ("__gpu$xla.gpu.triton", "triton_kernel_call_ffi", "jaxflash_ascend_operator")


def load_kernels() -> None:
    """Makes the native kernels known to XLA. Only a process that runs a deserialised export has to call this."""
    array = jax.ShapeDtypeStruct((1, 1, 1, 64), jnp.float16)
    for name, implementation in dispatch.IMPLEMENTATIONS.items():
        if implementation.platforms is not None:
            # A backend registers its handlers when it is first asked about a call.
            with contextlib.suppress(ValueError):
                dispatch.choose(Spec(implementation=name, platform=implementation.platforms[0]), Operands(*[array] * 3))


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` for `jax.export.export`. The export then runs only with this release of jaxflash."""
    load_kernels()
    targets = [*sorted(ffi.registered_targets), *_OTHER_TARGETS]
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
