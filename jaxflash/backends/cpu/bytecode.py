"""Encodes `score_mod` and `mask_mod` for the kernels' interpreter. xla_ffi/cpu/bytecode.h is the other end."""

from collections.abc import Sequence

import numpy as np

from jaxflash.core.expressions import Expression, Operation
from jaxflash.core.spec import Operands, Spec, Wanted


def attributes(spec: Spec, operands: Operands, wanted: Wanted | None, opcodes: Sequence[str]) -> dict[str, np.ndarray]:
    """The attributes of a forward call, or with `wanted` of a backward one."""
    expressions: dict[str, Expression] = {}
    found = {}
    if spec.mask_mod is not None:
        expressions |= {"mask_mod": spec.mask_mod.value, "mask_bounds": spec.mask_mod.bounds}
    if spec.score_mod is not None and wanted is None:
        expressions["score_mod"] = spec.score_mod.value
    elif spec.score_mod is not None and wanted is not None:
        derivatives, arrays = spec.score_mod.derivatives, spec.score_mod.arrays
        reads = [read for read, array in enumerate(arrays) if wanted.captured and wanted.captured[array]]
        places = [0, 1, *(2 + 2 * read + part for read in reads for part in (0, 1))]
        expressions["score_mod"] = derivatives.keeping([derivatives.results[place] for place in places])
        if reads:
            found["differentiated_arrays"] = np.array([arrays[read] for read in reads], np.int32)
    # The kernels' rows take the heads of a group in turn.
    is_grouped = operands.query.shape[-2] > operands.key.shape[-2]
    by_head = [is_grouped and array.shape[-2] > 1 for array in operands.captured]
    return found | {name: _encode(expression, by_head, opcodes) for name, expression in expressions.items()}


def _encode(expression: Expression, by_head: Sequence[bool], opcodes: Sequence[str]) -> np.ndarray:
    """The number of results, their places, and then each `Instruction`."""
    operations, results = expression
    words = [len(results), *results]
    varies: list[tuple[bool, bool]] = []
    for operation, register in zip(operations, _registers(expression), strict=True):
        name, places = operation.name, operation.operands
        by_row = name in ("score", "row", "last_row") or (name == "lookup" and by_head[int(operation.value or 0)])
        by_column = name in ("score", "column", "last_column")
        varies.append((by_row or any(varies[at][0] for at in places), by_column or any(varies[at][1] for at in places)))
        if places and operations[places[0]].type != "float" and f"int_{name}" in opcodes:
            name = f"int_{name}"
        words += [opcodes.index(name), *varies[-1], register, *places, *[0] * (3 - len(places)), _bits(operation)]
    return np.array(words, np.int32)


def _registers(expression: Expression) -> list[int]:
    """Where each operation puts its result. Reusing registers keeps a long expression in the first-level cache."""
    operations, results = expression
    last_uses = {operand: place for place, operation in enumerate(operations) for operand in operation.operands}
    registers: list[int] = []
    free: list[int] = []
    for place, operation in enumerate(operations):
        registers.append(free.pop() if free else max(registers, default=-1) + 1)
        free += [
            registers[at] for at in sorted(set(operation.operands)) if last_uses[at] == place and at not in results
        ]
    return registers


def _bits(operation: Operation) -> int:
    """A constant as the interpreter holds it, where true is all ones; or the number of a lookup's array."""
    value = operation.value or 0
    if operation.name != "constant" or operation.type == "int":
        return int(value)
    return -int(value) if operation.type == "bool" else int(np.float32(operation.value).view(np.int32))
