"""Which GPU architecture to compile for. JAX does not say while it lowers a call."""

import os
import re

import jax

OLDEST_ARCHITECTURE = 80
HOPPER = 90


def architecture() -> int:
    """The compute capability times ten: from JAXFLASH_CUDA_ARCH, else from the local CUDA devices."""
    if chosen := os.environ.get("JAXFLASH_CUDA_ARCH"):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", chosen.strip())
        if not match:
            raise ValueError(f"JAXFLASH_CUDA_ARCH is {chosen!r}; expected an architecture such as sm_90")
        return int(match[1] + match[2])
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        devices = []
    found = {int(device.compute_capability.replace(".", "")) for device in devices}
    if len(found) != 1:
        cause = f"the CUDA devices differ in architecture ({sorted(found)})" if found else "there is no CUDA device"
        raise LookupError(f"{cause}; set JAXFLASH_CUDA_ARCH (for example to sm_90) to say which to compile for")
    return found.pop()
