"""Compiles kernels with NVRTC when they are first needed, and keeps the cubins on disk."""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxflash.backends.ffi import header

_PACKAGE = Path(__file__).parent
# An editable install reads the checkout's kernels, so that an edit needs no rebuild.
_CHECKOUT_KERNELS = _PACKAGE.parents[2] / "xla_ffi" / "cuda" / "kernels"
KERNELS = _CHECKOUT_KERNELS if _CHECKOUT_KERNELS.is_dir() else _PACKAGE / "kernels"

# A bool or an int becomes a constexpr, and a str a type alias. But one whose name ends in .h replaces that header.
Constant = bool | int | str

# The first release of NVRTC for each architecture since Hopper.
_FIRST_RELEASES = {100: "12.8", 101: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9"}
_locks: dict["Program", threading.Lock] = {}


@dataclass(frozen=True)
class Program:
    """One source file with the constants that its "config.h" defines."""

    source: str
    architecture: int
    constants: tuple[tuple[str, Constant], ...] = ()
    generated_headers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, source: str, architecture: int, constants: Mapping[str, Constant], **generated: str) -> "Program":
        headers = {f"{name}.h": text for name, text in generated.items()}
        headers |= {name: str(text) for name, text in constants.items() if name.endswith(".h")}
        defined = sorted(item for item in constants.items() if item[0] not in headers)
        return cls(source, architecture, tuple(defined), tuple(headers.items()))


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # with what ptxas says of registers and spills


def unavailable(architecture: int | None = None) -> str | None:
    """Why nothing can be compiled here, or nothing for this architecture, or None."""
    try:
        version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC is not available ({error}); install jaxflash's cuda12 or cuda13 extra"
    if architecture is None or architecture in _architectures():
        return None
    needed = f"NVRTC {_FIRST_RELEASES[architecture]} or later" if architecture in _FIRST_RELEASES else "a later NVRTC"
    return (
        f"sm_{architecture} needs {needed}, and this is {'.'.join(map(str, version()))}; get it with "
        "`pip install --upgrade nvidia-cuda-nvrtc-cu12`, or with jaxflash's cuda13 extra"
    )


@functools.cache
def _architectures() -> list[int]:
    return list(*_checked(_nvrtc().nvrtcGetSupportedArchs()))


@functools.cache
def version() -> tuple[int, int]:
    major, minor = _checked(_nvrtc().nvrtcVersion())
    return major, minor


def cache_directory() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxflash")
    return Path(os.path.expanduser(os.environ.get("JAXFLASH_CACHE_DIR") or default))


def cubin(program: Program) -> bytes:
    """The program's machine code. Threads that ask for it at once share one compilation."""
    with _locks.setdefault(program, threading.Lock()):
        return _cached_cubin(program)


@functools.cache
def _cached_cubin(program: Program) -> bytes:
    key = hashlib.sha256(repr((program, _options(program), version(), _sources_digest())).encode()).hexdigest()
    path = cache_directory() / f"{key}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:32], stored[32:]
        if _checksum(key, code) == checksum:
            return code
    code = compile_program(program).cubin
    _store(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    """It covers the key, so that a whole entry under another's name is not taken for that one."""
    return hashlib.sha256(key.encode() + code).digest()


def compile_program(program: Program) -> Compiled:
    nvrtc = _nvrtc()
    headers = {**_sources(), **dict(program.generated_headers), "config.h": _config_header(program)}
    names, texts = [name.encode() for name in headers], [text.encode() for text in headers.values()]
    main = f'#include "{program.source}"\n'.encode()
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(main, b"jaxflash.cu", len(names), texts, names))
    try:
        options = [option.encode() for option in _options(program)]
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
        log = _read(handle, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            compiler = "NVRTC {}.{}".format(*version())
            raise RuntimeError(f"{compiler} could not compile {program.source} for sm_{program.architecture}:\n{log}")
        return Compiled(_read(handle, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _nvrtc() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1:]


def _read(handle: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(handle)))
    _checked(get_bytes(handle, buffer))
    return bytes(buffer)


def _options(program: Program) -> tuple[str, ...]:
    # Hopper's wgmma exists only in the architecture-specific target.
    suffix = "a" if program.architecture == 90 else ""
    target = f"--gpu-architecture=sm_{program.architecture}{suffix}"
    # NVRTC 12.9 calls a variable unused (177) if only a discarded `if constexpr` in a template reads it.
    return target, "--std=c++20", "--ptxas-options=-v", "--diag-suppress=177"


def _config_header(program: Program) -> str:
    lines = [
        f"using {name} = {value};" if isinstance(value, str) else f"constexpr auto {name} = {str(value).lower()};"
        for name, value in program.constants
    ]
    return "\n".join(["#pragma once", '#include "ptx/numbers.cuh"', "namespace jaxflash::cuda {", *lines, "}\n"])


@functools.cache
def _sources() -> dict[str, str]:
    files = sorted(path for path in KERNELS.rglob("*") if path.suffix in (".h", ".cuh", ".cu"))
    return {"table.h": header.text()} | {path.relative_to(KERNELS).as_posix(): path.read_text() for path in files}


@functools.cache
def _sources_digest() -> str:
    return hashlib.sha256(repr(_sources()).encode()).hexdigest()


def _store(path: Path, content: bytes) -> None:
    """Writes atomically. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder) / path.name
            partial.write_bytes(content)
            partial.replace(path)
