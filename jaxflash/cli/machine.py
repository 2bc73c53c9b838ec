"""What this machine has: devices, libraries, and the backends that work on them."""

import contextlib
import functools
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxflash
from jaxflash.backends.dispatch import IMPLEMENTATIONS

_LIBRARIES = ("jaxflash", "jax", "jaxlib", "flax", "cuda-bindings", "flash-attn3-jax", "tokamax", "torch")
_LIBRARY_PREFIXES = ("nvidia-cuda-nvrtc", "nvidia-cudnn-cu", "jax-rocm")

BACKENDS = tuple(name for name in IMPLEMENTATIONS if name != "reference")


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def has_nvidia_gpu() -> bool:
    return has_gpu() and "cuda" in jax.devices()[0].client.platform_version.lower()


def is_interpreted(backend: str) -> bool:
    """Whether Pallas's interpreter would stand in for the backend's hardware."""
    return (backend == "pallas" and not has_gpu()) or (backend == "tpu" and jax.default_backend() != "tpu")


def device_name() -> str:
    """The model of JAX's default device."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model or platform.machine()}, {cores} cores"


@functools.cache
def versions() -> dict[str, str]:
    """Python's version, and those of the installed libraries that affect results or timings."""
    installed = {
        (distribution.name or "").lower().replace("_", "-"): distribution.version
        for distribution in importlib.metadata.distributions()
    }
    names = [*_LIBRARIES, *sorted(name for name in installed if name.startswith(_LIBRARY_PREFIXES))]
    return {"python": platform.python_version()} | {name: installed[name] for name in names if name in installed}


@contextlib.contextmanager
def compiling_threads() -> Iterator[ThreadPoolExecutor]:
    """A thread for each core. An interrupt does not wait for the jobs that have not started."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def device_for(backend: str) -> Any:
    """The device on which to try a backend."""
    return jax.devices("cpu" if backend == "cpu" else None)[0]


def probe(backend: str) -> jaxflash.Explanation | str:
    """What a backend would do with an ordinary call, or why it cannot run here."""
    if backend.startswith("cuda") and not has_nvidia_gpu():
        return "JAX sees no NVIDIA GPU; if there is one, install jaxflash with the extra cuda13 or cuda12"
    array = jax.ShapeDtypeStruct((1, 1024, 8, 64), jnp.bfloat16)
    try:
        with jax.default_device(device_for(backend)):
            return jaxflash.explain(array, array, array, is_causal=True, implementation=backend)
    except (ValueError, RuntimeError) as error:
        return refusal(error) or str(error)


def refusal(error: Exception) -> str | None:
    """The reason, if this error is a backend's refusal of a call."""
    return str(error).partition("cannot serve this call: ")[2].partition("\n")[0] or None
