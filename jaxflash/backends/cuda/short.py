"""The backward pass for sequences that fit in one tile, on every card. The other end is short.cc."""

from jaxflash.backends.cuda import common, sm80_tiles
from jaxflash.backends.cuda.compiler import Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core.spec import Operands, Spec, Wanted

MAX_TOKENS = 64

_MAX_ROW_BYTES = 512  # of a key and a value together in shared memory, which every card then has enough of
_MAX_WALK = 8  # heads that a block may take in turn, unless the other blocks fill the card
_ENOUGH_BLOCKS = 256


def serves(spec: Spec, operands: Operands, wanted: Wanted) -> bool:
    sizes = common.Sizes.of(spec, operands)
    if max(sizes.queries, sizes.keys) > MAX_TOKENS or spec.score_mod or spec.mask_mod:
        return False
    if wanted.bias and (sizes.group > 1 or spec.reproducible):
        return False
    fills_card = sizes.group <= _MAX_WALK or sizes.batch * sizes.kv_heads >= _ENOUGH_BLOCKS * spec.devices
    return fills_card and _row_bytes(spec, operands) <= _MAX_ROW_BYTES


def backward(spec: Spec, operands: Operands, architecture: int, wanted: Wanted) -> Launch:
    launch, sizes = (
        common.start("jaxflash_short_backward", architecture, spec, operands),
        common.Sizes.of(spec, operands),
    )
    warps = next(warps for warps in (1, 2, 4) if 16 * warps >= max(sizes.queries, sizes.keys))
    tokens, row_bytes = 16 * warps, _row_bytes(spec, operands)
    shared_bytes = 2 * tokens * (row_bytes + 2 * sm80_tiles.parts(spec, operands) * tokens) + 8 * warps + 4
    constants = common.constants(spec, operands) | sm80_tiles.number_constants(spec, operands)
    # Narrow heads need few registers, and many blocks at once to keep the memory busy.
    is_light = row_bytes <= 256 and common.per_score_options(constants) <= 2 and constants["kParts"] == 1
    resident = (12 if is_light else 8) // warps
    constants |= {
        "kWarps": warps,
        "kResident": resident,
        "kSharedBytes": shared_bytes,
        "kGrouped": sizes.group > 1,
        "kWantsBias": wanted.bias,
    }
    launch.programs["short"] = Program.of("sm80/short_backward.cu", architecture, constants)
    launch.settings |= {"shared": shared_bytes, "resident": resident}
    if wanted.bias:
        launch.scratch["counters"] = 4
    return launch


def _row_bytes(spec: Spec, operands: Operands) -> int:
    return 2 * sm80_tiles.parts(spec, operands) * sum(sm80_tiles.widths(operands))
