"""Lets JAX find Ascend NPUs. JAX imports this in every program, so it imports jaxflash only where CANN loads."""

import ctypes
import os


def initialize() -> None:
    try:
        ctypes.CDLL(os.path.join(os.environ.get("JAXFLASH_CANN_PATH", ""), "libascendcl.so"))
    except OSError:
        return

    from jaxflash.backends import dispatch
    from jaxflash.backends.ascend import plugin
    from jaxflash.transforms import primitives

    if plugin.register():
        primitives.register_platform(dispatch.ASCEND_PLATFORM)
