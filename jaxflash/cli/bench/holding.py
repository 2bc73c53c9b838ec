"""Times a call beside a kernel that holds some of the card's multiprocessors, as a collective does."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxflash.backends.cuda import compiler, device
from jaxflash.cli.bench.runners import Timer

_MOST_SECONDS = 10  # so that anything which waits for the whole card cannot hang


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status!r}")
    return results[0] if results else None


def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _attribute(name: str) -> int:
    attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return _call("cuDeviceGetAttribute", attribute, jax.devices()[0].local_hardware_id)


def multiprocessors() -> int:
    return _attribute("MULTIPROCESSOR_COUNT")


@functools.cache
class _Holder:
    """The kernel, on a stream of its own in JAX's context."""

    def __init__(self) -> None:
        driver = _driver()
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", jax.devices()[0].local_hardware_id))
        cubin = compiler.cubin(compiler.Program("common/hold.cu", device.architecture()))
        self._function = _call("cuModuleGetFunction", _call("cuModuleLoadData", cubin), b"hold")
        self._shared_bytes = _attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", self._function, most_shared, self._shared_bytes)
        self._stream = _call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        address = _call("cuMemAllocHost", 4 * multiprocessors())
        self._flags = np.ctypeslib.as_array((ctypes.c_int * multiprocessors()).from_address(int(address)))
        self._flags[:] = 0

    @contextlib.contextmanager
    def hold(self, count: int) -> Iterator[None]:
        arguments = (self._flags.ctypes.data, _MOST_SECONDS * 10**9), (ctypes.c_void_p, ctypes.c_ulonglong)
        _call("cuLaunchKernel", self._function, count, 1, 1, 1, 1, 1, self._shared_bytes, self._stream, arguments, 0)
        try:
            while not self._flags[:count].all() and self._is_running():
                pass
            yield
            if not self._flags[:count].all():
                raise RuntimeError(f"the calls outlasted the {_MOST_SECONDS} s for which multiprocessors are held")
        finally:
            self._flags[:] = 0
            _call("cuStreamSynchronize", self._stream)

    def _is_running(self) -> bool:
        return _driver().cuStreamQuery(self._stream)[0] == _driver().CUresult.CUDA_ERROR_NOT_READY


def held(count: int) -> contextlib.AbstractContextManager[None]:
    return _Holder().hold(count)


def beside(timer: Timer, count: int) -> Timer:
    """Like `timer`, while `count` multiprocessors are held."""

    def timed(launches: int) -> float:
        with held(count):
            return timer(launches)

    return timed
