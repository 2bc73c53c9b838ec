"""Writes out the wgmma instruction for each width. An asm statement takes no parameter pack, so C++ cannot."""

from collections.abc import Iterable

_TEMPLATE = """template <{flags}>
DEVICE void wgmma(float (&d)[{values}], {left} a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{element}.{element} {{{results}}}, {operands};"
               : {outputs} : {inputs});
}}"""


def instructions(element: str, widths: Iterable[int]) -> str:
    """The header that kernels/ptx/wgmma.cuh includes: d (+)= a x b, with `a` in shared memory or in registers."""
    functions = [_function(element, width, registers) for width in sorted(set(widths)) for registers in (False, True)]
    return "\n".join(["namespace jaxflash::cuda {", *functions, "}\n"])


def _function(element: str, width: int, in_registers: bool) -> str:
    values = width // 2
    if in_registers:
        flags, left = ["kAdd", "kTransposeB"], [f'"r"(a[{i}])' for i in range(4)]
        operands = "{{%{}, %{}, %{}, %{}}}, %{}, %{}, 1, 1, %{}"
    else:
        flags, left = ["kAdd", "kTransposeA", "kTransposeB"], ['"l"(a)']
        operands = "%{}, %{}, %{}, 1, 1, %{}, %{}"
    inputs = [*left, '"l"(b)', *(f'"n"({flag})' for flag in flags)]
    is_fp8 = element == "e4m3"
    if is_fp8:  # it cannot transpose
        inputs, operands = inputs[: len(left) + 2], operands[: operands.index("1, 1") + 4]
    return _TEMPLATE.format(
        flags=", ".join(f"int {flag}" for flag in flags),
        values=values,
        left="const u32*" if in_registers else "u64",
        width=width,
        depth=32 if is_fp8 else 16,
        element=element,
        results=", ".join(f"%{i}" for i in range(values)),
        operands=operands.format(*range(values, values + len(inputs))),
        outputs=", ".join(f'"+f"(d[{i}])' for i in range(values)),
        inputs=", ".join(inputs),
    )
