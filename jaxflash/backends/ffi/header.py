"""The table of `core.spec` as native code sees it: numbered slots, scalars, and the text of xla_ffi/table.h.

`python -m jaxflash.backends.ffi` rewrites that file in a checkout.
"""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxflash.core.spec import (
    MAX_OFFSET,
    MAX_TAIL,
    MAX_WINDOW,
    OPERANDS,
    OPTIONS,
    OUTPUTS,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    Spec,
)
from jaxflash.core.table import Row

PATH = Path(__file__).parents[3] / "xla_ffi" / "table.h"


class Tangents(NamedTuple):
    """A direction of the operands, which a call reads, or the tangents of the outputs, which it writes."""

    query: Any = None
    key: Any = None
    value: Any = None
    bias: Any = None
    sinks: Any = None
    scale: Any = None
    captured: Any = ()
    out: Any = None
    lse: Any = None


_CONSTANTS = {"kMaxOffset": MAX_OFFSET, "kMaxWindow": MAX_WINDOW, "kMaxTail": MAX_TAIL}
_TYPES = {"bool": "unsigned char", "float32": "float", "int32": "int", "uint32": "unsigned"}
_STRUCTS = {
    Operands: "OperandArrays",
    Outputs: "OutputArrays",
    Cotangents: "CotangentArrays",
    Gradients: "GradientArrays",
    Tangents: "TangentArrays",
}
_PREFIXES = {Cotangents: "d_", Gradients: "d_", Tangents: "t_"}
_SCALARS = {scalar.native_name or name: (name, scalar) for name, row in OPTIONS.items() for scalar in row.scalars}


class _Member(NamedTuple):
    """An array, or a tail of them, in one of the structs."""

    group: type
    name: str
    row: Row
    slot: int

    @property
    def pointer(self) -> str:
        is_summed = self.group is Gradients and self.row.broadcasts
        element = "float" if is_summed else _TYPES.get(self.row.dtype, "void")
        is_read = self.group in (Operands, Cotangents) or (self.group is Tangents and self.name[2:] not in OUTPUTS)
        return f"{'const ' * is_read}{element}*"

    def declaration(self, kind: str, suffix: str = "") -> str:
        return f"  {kind} {self.name}{suffix}{'[kMaxTail]' * self.row.is_tail};  // [{self.row.axes}]"

    def statement(self, call: str) -> str:
        """`call` for each of its arrays, with `{at}` for the index and `{slot}` for the slot."""
        if not self.row.is_tail:
            return "  " + call.format(name=self.name, at="", slot=f"slot::{self.name}")
        call = call.format(name=self.name, at="[i]", slot=f"slot::{self.name} + i")
        return f"  for (int i = 0; i < kMaxTail; ++i) {call}"


def _members() -> Iterator[_Member]:
    slot = 0
    for group in _STRUCTS:
        for field in group._fields:  # type: ignore[attr-defined]
            row = (OPERANDS | OUTPUTS)[field]
            yield _Member(group, _PREFIXES.get(group, "") + (row.native_name or field), row, slot)
            slot += MAX_TAIL if row.is_tail else 1


_MEMBERS = {group: [member for member in _members() if member.group is group] for group in _STRUCTS}
SCRATCH_SLOT = sum(MAX_TAIL if member.row.is_tail else 1 for member in _members())


def slots(arrays: Any) -> list[int]:
    """The slot of each array that is present in `Operands` or one of the other tuples."""
    found = []
    for member, value in zip(_MEMBERS[type(arrays)], arrays, strict=True):
        entries = value if member.row.is_tail else (value,)
        if len(entries) > MAX_TAIL:
            raise ValueError(f"{member.row.public} may read at most {MAX_TAIL} arrays, but got {len(entries)}")
        found += [member.slot + index for index, entry in enumerate(entries) if entry is not None]
    return found


def scalars(spec: Spec) -> dict[str, Any]:
    """The attributes that become `StaticOptions`."""
    return {
        name: (np.float32 if scalar.native_type == "float" else np.int64)(scalar.encode(getattr(spec, option)))
        for name, (option, scalar) in _SCALARS.items()
    }


def _block(opening: str, lines: Any, closing: str) -> str:
    return "\n".join([opening, *lines, closing])


def _declarations() -> Iterator[str]:
    yield "\n".join(f"inline constexpr int {name} = {value};" for name, value in _CONSTANTS.items())
    options = (f"  {scalar.native_type} {name};" for name, (_, scalar) in _SCALARS.items())
    yield _block("struct StaticOptions {", options, "};")
    for group, struct in _STRUCTS.items():
        yield _block(f"struct {struct} {{", (member.declaration(member.pointer) for member in _MEMBERS[group]), "};")
    for struct, suffix, reader in (("Layouts", "_layout", "the host"), ("KernelLayouts", "_strides", "CUDA kernels")):
        opening = f"// How the arrays that broadcast lie in memory, for {reader}.\ntemplate <typename T>\n"
        yield _block(f"{opening}struct {struct} {{", (one.declaration("T", suffix) for one in _broadcasting()), "};")


def _broadcasting() -> list[_Member]:
    return [member for member in _MEMBERS[Operands] if member.row.broadcasts]


def _visitors() -> Iterator[str]:
    numbers = [f"  {member.name} = {member.slot}," for member in _members()] + [f"  scratch = {SCRATCH_SLOT},"]
    yield _block("namespace slot {\nenum : int {", numbers, "};\n}")
    opening = "template <typename Visit>\nvoid ForEach({}& group, Visit visit) {{"
    yield _block(opening.format("StaticOptions"), (f'  visit(group.{name}, "{name}");' for name in _SCALARS), "}")
    for group, struct in _STRUCTS.items():
        visits = (member.statement("visit(group.{name}{at}, {slot});") for member in _MEMBERS[group])
        yield _block(opening.format(struct), visits, "}")
    yield _block(
        "// The last argument counts the axes after the heads.\n"
        "template <typename T, typename Visit>\nvoid ForEachLayout(Layouts<T>& group, Visit visit) {",
        (
            one.statement(f"visit(group.{{name}}_layout{{at}}, {{slot}}, {len(one.row.axes.split()) - 2});")
            for one in _broadcasting()
        ),
        "}",
    )
    yield _block(
        "template <typename From, typename To, typename Convert>\n"
        "void ConvertLayouts(const Layouts<From>& from, KernelLayouts<To>& to, Convert convert) {",
        (one.statement("to.{name}_strides{at} = convert(from.{name}_layout{at});") for one in _broadcasting()),
        "}",
    )


def _body() -> str:
    return "\n\n".join([*_declarations(), "#ifndef __CUDACC_RTC__", *_visitors(), "#endif"])


@functools.cache
def digest() -> int:
    """What an extension module reports if it was built from this table."""
    return int(hashlib.sha256(_body().encode()).hexdigest()[:15], 16)


def text() -> str:
    return (
        "// Generated from jaxflash/core/spec.py by `python -m jaxflash.backends.ffi`. Do not edit.\n"
        "// Arrays are dense and row-major, with the batch axes flattened into one. An absent array is null.\n"
        "// clang-format off\n#pragma once\n\nnamespace jaxflash {\n\n"
        f"inline constexpr long long kTableDigest = {digest():#x};\n{_body()}\n\n}}  // namespace jaxflash\n"
    )
