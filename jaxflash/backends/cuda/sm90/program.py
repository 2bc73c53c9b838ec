"""The constants and instructions that every Hopper program is compiled with."""

from collections.abc import Iterable

from jaxflash.backends.cuda import common
from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.sm90 import wgmma
from jaxflash.core.spec import Operands, Spec

_DEFAULTS: dict[str, Constant] = {"kHelperRegisters": 0, "kFp8": False, "kBoxKeys": 1, "kAlongDiagonals": False}
_DEFAULTS |= {"kQueriesMove": False, "kKeysMove": False, "kValuesMove": False}


def of(
    source: str, architecture: int, spec: Spec, operands: Operands, widths: Iterable[int], **constants: Constant
) -> Program:
    """`widths` are those of the program's products, other than 64 and those of the heads' slices."""
    constants = _DEFAULTS | common.constants(spec, operands) | constants
    heads = common.slice_widths(operands)
    instructions = wgmma.instructions("e4m3" if constants["kFp8"] else str(constants["Element"]), (64, *heads, *widths))
    return Program.of(f"sm90/{source}.cu", architecture, constants, wgmma_instructions=instructions)
