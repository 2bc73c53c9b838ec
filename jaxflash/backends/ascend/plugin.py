"""Makes the NPUs a JAX platform. jax_plugins/jaxflash_ascend.py calls this where CANN is installed."""

import logging

from jax._src import xla_bridge
from jaxlib.mlir.dialects import stablehlo

from jaxflash.backends import dispatch
from jaxflash.backends.ascend import executables, runtime

# Below the CPU's, since only attention runs on an NPU: arrays go there when they are put there.
_PRIORITY = -100


def register() -> bool:
    """Registers the platform and returns True, unless CANN finds no NPU that it can use."""
    try:
        runtime.chip()
    except RuntimeError as error:
        # JAX would stop every program over a registered platform that fails to start.
        logging.getLogger(__name__).info("No %s platform: %s", dispatch.ASCEND_PLATFORM, error)
        return False
    version = [int(part) for part in stablehlo.get_current_version().split(".")]
    api = runtime.extension().plugin(executables.compile_program, version)
    xla_bridge.register_plugin(dispatch.ASCEND_PLATFORM, priority=_PRIORITY, c_api=api)
    return True
