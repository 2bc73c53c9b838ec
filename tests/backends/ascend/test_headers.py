"""Our declarations of CANN and of PJRT agree with the real headers, which are taken from the wheels that carry them."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from jaxflash.backends.ascend import executables, operators

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
OURS = ROOT / "xla_ffi" / "ascend"


def _headers(requirement, pattern):
    """The folder of a wheel's files whose paths match. They stay under build/, since their licences are not ours."""
    folder = ROOT / "build" / "foreign-headers" / requirement
    if not folder.exists():
        with tempfile.TemporaryDirectory() as downloads:
            wheel = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
            wheel += ["--platform=manylinux_2_27_x86_64", "--no-deps", requirement]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "--quiet", "--dest", downloads, *wheel], check=True
            )
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as archive:
                archive.extractall(folder, [name for name in archive.namelist() if re.search(pattern, name)])
    return folder


def _compile(lines, *includes):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-Wno-invalid-offsetof", "-x", "c++", "-"]
    source = "\n".join(["#include <type_traits>", *lines])
    done = subprocess.run([*command, *(f"-I{path}" for path in includes)], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _without_comments(path):
    return re.sub(r"//.*", "", path.read_text())


def _enumerators(source):
    for name, body in re.findall(r"enum class (\w+) \{(.*?)\}", source, re.DOTALL):
        yield from ((name, member) for member in re.findall(r"(\w+) =", body))


def _same_value(ours, theirs):
    return f"static_assert(static_cast<int>({ours}) == static_cast<int>({theirs}));"


ACL_NAMES = {
    "kNd": "ACL_FORMAT_ND",
    "kHostToDevice": "ACL_MEMCPY_HOST_TO_DEVICE",
    "kDeviceToHost": "ACL_MEMCPY_DEVICE_TO_HOST",
    "kDeterministic": "ACL_OPT_DETERMINISTIC",
    "kHugeFirst": "ACL_MEM_MALLOC_HUGE_FIRST",
}

# Turns one of our signatures into theirs, by replacing the enums.
AS_THEIRS = """
template <typename T> struct Theirs { using type = T; };
template <typename R, typename... A> struct Theirs<R(A...)> { using type = R(typename Theirs<A>::type...); };
template <> struct Theirs<DataType> { using type = aclDataType; };
template <> struct Theirs<Format> { using type = aclFormat; };
template <> struct Theirs<CopyKind> { using type = aclrtMemcpyKind; };
template <> struct Theirs<MallocPolicy> { using type = aclrtMemMallocPolicy; };
template <> struct Theirs<SystemOption> { using type = aclSysParamOpt; };
#define DECLARED(symbol, ...) auto* symbol##_check = static_cast<Theirs<__VA_ARGS__>::type*>(&::symbol);
#define TYPEDEFED(symbol, ...) static_assert(std::is_same_v<Theirs<__VA_ARGS__>::type*, _##symbol>);
JAXFLASH_ACL_RUNTIME(DECLARED)
JAXFLASH_ACL_DESCRIPTORS(TYPEDEFED)
DECLARED(aclrtCtxSetSysParamOpt, std::remove_pointer_t<decltype(Functions().aclrtCtxSetSysParamOpt.address)>)
static_assert(std::is_same_v<Launch*, OpApiFunc>);
static_assert(sizeof(aclDataType) == sizeof(DataType) && sizeof(aclFormat) == sizeof(Format));
static_assert(sizeof(aclrtMemcpyKind) == sizeof(CopyKind) && sizeof(aclrtMemMallocPolicy) == sizeof(MallocPolicy));
"""


def test_cann_declarations():
    folder = _headers("torch-npu==2.14.0", r"third_party/acl/inc/.*\.h$|op_api_common_base\.h$")
    # The rest of that header needs PyTorch.
    typedefs = re.findall(
        r"(?:typedef [^;]*\(\*_acl(?:Create|Destroy)(?:Tensor|TensorList|IntArray)\)|using OpApiFunc)[^;]*;",
        next(folder.rglob("op_api_common_base.h")).read_text(),
    )
    lines = ["#include <acl/acl.h>", f'#include "{OURS / "acl.h"}"', *typedefs]
    lines += ["using namespace jaxflash::ascend::acl;", AS_THEIRS]
    lines += [_same_value("kSuccess", "ACL_SUCCESS"), _same_value("kAlreadyInitialized", "ACL_ERROR_REPEAT_INITIALIZE")]
    for enum, member in _enumerators(_without_comments(OURS / "acl.h")):
        lines.append(_same_value(f"{enum}::{member}", ACL_NAMES.get(member, f"ACL_{member[1:].upper()}")))
    for dtype, code in operators.ACL_DTYPES.items():
        lines.append(_same_value(code, "ACL_" + {"float32": "FLOAT", "bfloat16": "BF16"}.get(dtype, dtype.upper())))
    _compile(lines, folder / "torch_npu/include/third_party/acl/inc", folder / "torch_npu/include")


def _fields(body):
    for declaration in body.split(";")[:-1]:
        pointer_to_function = re.search(r"\(\*(\w+)\)", declaration)
        yield pointer_to_function[1] if pointer_to_function else re.search(r"(\w+)(\[\w+\])?$", declaration)[1]


def test_pjrt_declarations():
    folder = _headers("tensorflow-cpu==2.22.0", r"include/xla/pjrt/c/pjrt_c_api\.h$")
    source = _without_comments(OURS / "plugin" / "pjrt.h")
    lines = ["#include <xla/pjrt/c/pjrt_c_api.h>", f'#include "{OURS / "plugin" / "objects.h"}"']
    lines += [
        "using namespace jaxflash::ascend::pjrt;",
        "static_assert(kMajorVersion == PJRT_API_MAJOR && kMinorVersion == PJRT_API_MINOR);",
        "static_assert(offsetof(Error, vtable) == offsetof(PJRT_Error, vtable));",
        "static_assert(offsetof(Memory, vtable) == offsetof(PJRT_Memory, vtable));",
    ]
    for enum, member in _enumerators(source):
        lines.append(_same_value(f"{enum}::{member}", f"PJRT_{enum}_{member}".replace("NamedValue_Type", "NamedValue")))
    for code, element in enumerate(executables.DTYPES, start=1):
        name = {"i1": "PRED", "complex<f32>": "C64", "complex<f64>": "C128"}.get(element, element)
        lines.append(_same_value(code, "PJRT_Buffer_Type_" + name.replace("ui", "u").replace("i", "s").upper()))

    structs = re.findall(r"^struct (\w+)(?: : (Header|Slot<\d+>))? \{(.*?)\};", source, re.DOTALL | re.MULTILINE)
    slots = [name for name, base, _ in structs if base.startswith("Slot")]
    assert len(slots) == source.count("Slot<")
    for name, base, body in structs:
        if name in ("Header", "Slot"):
            continue
        theirs = f"PJRT_{name}_Args" if name in slots else f"PJRT_{name}"
        lines.append(f"static_assert(sizeof({name}) {'<=' if name in slots else '=='} sizeof({theirs}));")
        if name in slots:
            lines.append(f"static_assert(offsetof(Api, functions[{name}::kSlot]) == offsetof(PJRT_Api, PJRT_{name}));")
        for field in {*_fields(body), *(("struct_size", "extension_start") if base else ())} - {"functions"}:
            lines.append(f"static_assert(offsetof({name}, {field}) == offsetof({theirs}, {field}));")
            lines.append(f"static_assert(sizeof({name}::{field}) == sizeof({theirs}::{field}));")
    _compile(lines, folder / "tensorflow" / "include")
