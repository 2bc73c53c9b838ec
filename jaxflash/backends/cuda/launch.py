"""What one custom call carries: programs, settings and named sections of scratch. The other end is launcher.h."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxflash.backends.cuda import compiler
from jaxflash.backends.cuda.compiler import Program

_SECTION_ALIGNMENT = 128


def kernel_names(cubin: bytes) -> list[str]:
    """Each kernel's parameters have a section that is named after it. Drivers before CUDA 12.4 cannot list kernels."""
    return sorted({name.decode() for name in re.findall(rb"\.nv\.constant0\.(\w+)\0", cubin)})


@dataclass
class Launch:
    target: str
    architecture: int
    programs: dict[str, Program] = field(default_factory=dict)  # by role
    settings: dict[str, int] = field(default_factory=dict)
    scratch: dict[str, int] = field(default_factory=dict)  # bytes for each batch entry and KV head
    ffi_options: dict[str, Any] = field(default_factory=dict)

    def attributes(self) -> dict[str, Any]:
        """Compiles the programs, and returns the keyword arguments for `backends.ffi`."""
        integers = {"architecture": self.architecture, **self.settings}
        end = 0
        for name, size in self.scratch.items():
            integers |= {f"{name}_at": end, f"{name}_until": end + size}
            end += -(-size // _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT

        attributes: dict[str, Any] = {**self.ffi_options, "scratch_bytes": end, "roles": " ".join(self.programs)}
        with ThreadPoolExecutor() as pool:
            for role, cubin in zip(self.programs, pool.map(compiler.cubin, self.programs.values()), strict=True):
                attributes[f"{role}_cubin"] = cubin
                attributes[f"{role}_kernels"] = " ".join(kernel_names(cubin))
                integers[f"{role}_digest"] = int.from_bytes(hashlib.sha256(cubin).digest()[:8], signed=True)
        return attributes | {name: np.int64(value) for name, value in integers.items()}
