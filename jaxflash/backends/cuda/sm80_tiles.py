"""The tile sizes of the portable kernels, and the programs that they make."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxflash.backends.cuda import common
from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core.spec import MAX_ROWS, Operands, Spec

# Shared memory of one multiprocessor. Consumer cards and unknown ones get the least that any card has.
_SHARED_KB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_LEAST_SHARED_KB = 100
_MAX_RESIDENT = 4  # more decode splits only lengthen their merge, unless they have to widen what they read
_MAX_WARPS = 8  # that one multiprocessor has the registers for
_RESERVED_BYTES = 1024  # by the driver, for each block

# What a call may assume before it knows its device. It only bounds the scratch.
MAX_MULTIPROCESSORS = 192


class Tiles(NamedTuple):
    """A way to tile a kernel, and the calls that it suits."""

    width: int  # the largest head size
    parts: int  # the most 16-bit parts in a number
    plain: bool  # whether it rules out the options that act on single scores
    resident: int  # blocks that must fit one multiprocessor's shared memory together
    warps: int
    queries: int
    keys: int
    stages: int


# A call gets the first row that suits it.
# fmt: off
TILES = {
    "forward": [
        #     width parts plain resident warps queries keys stages
        Tiles(64,   1,    True,  2,      4,    128,    64,  2),
        Tiles(128,  1,    True,  2,      4,    128,    64,  1),
        Tiles(128,  1,    True,  2,      4,    128,    32,  1),
        Tiles(64,   2,    True,  2,      4,    128,    32,  1),
        Tiles(128,  1,    False, 2,      4,    64,     64,  1),
        Tiles(256,  1,    True,  2,      4,    64,     64,  1),
        Tiles(128,  3,    True,  1,      4,    64,     32,  1),
        Tiles(128,  2,    False, 1,      4,    64,     32,  1),
        Tiles(256,  1,    False, 1,      4,    64,     32,  1),
        Tiles(256,  3,    False, 1,      4,    64,     16,  1),
        Tiles(256,  3,    False, 1,      2,    32,     16,  1),
        Tiles(512,  1,    False, 1,      8,    64,     32,  1),
        Tiles(512,  3,    False, 1,      4,    32,     16,  1),
        Tiles(512,  3,    False, 1,      2,    16,     16,  1),
    ],
    "decode": [
        Tiles(128,  1,    True,  2,      4,    128,    32,  2),
        Tiles(128,  1,    True,  2,      4,    64,     64,  2),
        Tiles(256,  1,    False, 1,      4,    64,     32,  2),
        Tiles(128,  2,    False, 1,      4,    64,     32,  2),
        Tiles(256,  1,    False, 1,      2,    32,     32,  2),
        Tiles(128,  2,    False, 1,      2,    32,     32,  2),
        Tiles(64,   1,    True,  3,      1,    16,     64,  2),
        Tiles(128,  1,    False, 2,      1,    16,     32,  2),
        Tiles(64,   2,    False, 2,      1,    16,     32,  2),
        Tiles(256,  3,    False, 2,      1,    16,     16,  2),
        Tiles(256,  3,    False, 1,      1,    16,     16,  1),
        Tiles(512,  1,    False, 1,      8,    64,     16,  2),
        Tiles(512,  1,    False, 1,      4,    32,     16,  2),
        Tiles(512,  1,    False, 1,      2,    16,     16,  2),
        Tiles(512,  3,    False, 1,      2,    16,     16,  1),
    ],
    "key_gradient": [
        Tiles(64,   1,    True,  2,      4,    64,     128, 2),
        Tiles(128,  1,    True,  1,      8,    64,     128, 2),
        Tiles(64,   2,    True,  1,      8,    64,     128, 2),
        Tiles(256,  1,    True,  1,      8,    64,     64,  2),
        Tiles(128,  2,    False, 1,      8,    64,     64,  2),
        Tiles(128,  3,    False, 1,      8,    32,     64,  2),
        Tiles(256,  1,    True,  1,      8,    32,     64,  2),
        Tiles(256,  3,    False, 1,      8,    32,     32,  2),
        Tiles(256,  3,    False, 1,      8,    32,     32,  1),
        Tiles(256,  3,    False, 1,      8,    16,     16,  1),
        Tiles(512,  1,    False, 1,      8,    32,     32,  1),
        Tiles(512,  3,    False, 1,      8,    16,     16,  1),
    ],
    "query_gradient": [
        Tiles(64,   1,    True,  2,      4,    128,    32,  2),
        Tiles(128,  1,    True,  2,      4,    64,     64,  1),
        Tiles(128,  2,    False, 1,      4,    64,     32,  1),
        Tiles(256,  3,    False, 1,      4,    64,     16,  1),
        Tiles(256,  3,    False, 1,      2,    32,     16,  1),
        Tiles(256,  3,    False, 1,      1,    16,     16,  1),
        Tiles(512,  1,    False, 1,      8,    64,     16,  1),
        Tiles(512,  3,    False, 1,      4,    32,     16,  1),
        Tiles(512,  3,    False, 1,      2,    16,     16,  1),
    ],
    "bias_gradient": [
        Tiles(128,  1,    False, 2,      4,    64,     64,  1),
        Tiles(128,  2,    False, 1,      4,    64,     32,  1),
        Tiles(256,  3,    False, 1,      4,    64,     16,  1),
        Tiles(256,  3,    False, 1,      2,    32,     16,  1),
        Tiles(256,  3,    False, 1,      1,    16,     16,  1),
        Tiles(512,  3,    False, 1,      2,    32,     16,  1),
        Tiles(512,  3,    False, 1,      1,    16,     16,  1),
    ],
}
# fmt: on


def width(size: int) -> int:
    """The columns that a head takes in shared memory, which the warps can share evenly."""
    return common.round_up(size, 32 if size <= 128 else 64)


def widths(operands: Operands) -> tuple[int, int]:
    return width(operands.query.shape[-1]), width(operands.value.shape[-1])


def parts(spec: Spec, operands: Operands) -> int:
    """How many 16-bit parts make one of the call's numbers."""
    return 1 if operands.query.dtype.itemsize == 2 else 3 if spec.highest_precision else 2


def number_constants(spec: Spec, operands: Operands) -> dict[str, Constant]:
    """How the portable kernels hold heads in shared memory."""
    return {
        "Part": "f16" if operands.query.dtype.name == "float16" else "bf16",
        "kParts": parts(spec, operands),
        **dict(zip(("kHeadWidth", "kValueWidth"), widths(operands), strict=True)),
    }


def refusal(spec: Spec, operands: Operands, architecture: int, is_backward: bool) -> str | None:
    """Why not even the least tiles fit, which happens only with float32 heads above 256."""
    kernel = "key_gradient" if is_backward else "forward"  # the pass's largest
    head, value = widths(operands)
    if spec.latent:  # whose second buffer holds keys too
        value = head
    needed = _shared_bytes(kernel, TILES[kernel][-1], parts(spec, operands), (head, value), True) + _RESERVED_BYTES
    available = _SHARED_KB.get(architecture, _LEAST_SHARED_KB)
    if needed <= 1024 * available:
        return None
    return (
        f"the {'backward' if is_backward else 'forward'} pass of {operands.query.dtype} heads of "
        f"{operands.query.shape[-1]} and {operands.value.shape[-1]} needs {common.ceil_div(needed, 1024)} KB of shared "
        f"memory at this precision, and sm_{architecture} has {available}"
    )


def add_kernel(
    launch: Launch,
    kernel: str,
    spec: Spec,
    operands: Operands,
    extra: Mapping[str, Constant] | None = None,
    max_queries: int = MAX_ROWS,
    role: str | None = None,
    source: str | None = None,
    preferred: Sequence[Tiles] = (),
) -> Tiles:
    """Adds a kernel's program, and the settings that sm80.h reads. Returns its tiles, with how many blocks do fit.

    `kernel` names the table of tiles, and also the role and the source unless those are given.
    """
    constants = common.constants(spec, operands) | number_constants(spec, operands)
    own_parts, own_widths = parts(spec, operands), widths(operands)
    has_row_scales = constants["kKeyRowScales"] or constants["kValueRowScales"]
    is_plain = not common.per_score_options(constants) and not (has_row_scales and max_queries > 64)
    available = 1024 * _SHARED_KB.get(launch.architecture, _LEAST_SHARED_KB)

    if constants["kValuesInKeys"]:
        own_widths = own_widths[0], 0

    def shared_bytes(tiles: Tiles) -> int:
        if operands.key.dtype.itemsize == 1:  # which stay so in shared memory
            return 2 * own_parts * own_widths[0] * tiles.queries + tiles.stages * tiles.keys * sum(own_widths)
        return _shared_bytes(kernel, tiles, own_parts, own_widths, not constants["kFactoredScores"])

    def resident(tiles: Tiles) -> int:
        fitting = min(available // (shared_bytes(tiles) + _RESERVED_BYTES), _MAX_WARPS // tiles.warps)
        return fitting if operands.key.dtype.itemsize == 1 else min(fitting, _MAX_RESIDENT)

    table = [*preferred, *TILES[kernel]]
    if spec.batch_invariant and kernel in ("forward", "decode"):  # the bits follow the tiles of keys
        table = [tiles._replace(keys=32 if own_parts * max(own_widths) <= 256 else 16) for tiles in table]
    if operands.key.dtype.itemsize == 1 and kernel == "decode":  # widening takes as many warps as the card can hold
        table = [tiles._replace(keys=min(tiles.keys, 32)) if tiles.warps == 1 else tiles for tiles in table]
    if constants["kValuesInKeys"]:  # a tile is needed until its step ends, so the next one takes another stage
        wide = [tiles for tiles in table if tiles.width > common.MAX_SUM_COLUMNS]
        table = [tiles._replace(width=own_widths[0], stages=2) for tiles in wide]
    suitable = [
        tiles
        for tiles in table
        if max(own_widths) <= tiles.width and own_parts <= tiles.parts and (is_plain or not tiles.plain)
        if tiles.queries <= max_queries and resident(tiles) >= tiles.resident
    ]
    if not suitable:
        raise ValueError(
            f"the portable {kernel} kernel has no tiles for {operands.query.dtype} heads of {operands.query.shape[-1]} "
            f"and {operands.value.shape[-1]} within the {available} bytes of shared memory of sm_{launch.architecture}"
        )
    tiles = suitable[0]
    constants |= {
        "kWarps": tiles.warps,
        "kQueries": tiles.queries,
        "kKeys": tiles.keys,
        "kStages": tiles.stages,
        "kSharedBytes": shared_bytes(tiles),
        "kHoldQueries": is_plain
        and own_parts * max(own_widths) * tiles.queries // tiles.warps <= 2048
        and own_parts == 1,
        "kQueriesAtOnce": 32 if is_plain and own_parts == 1 else 16,
        **(extra or {}),
    }
    launch.programs[role or kernel] = Program.of(f"sm80/{source or kernel}.cu", launch.architecture, constants)
    tiles = tiles._replace(resident=resident(tiles))
    settings = {"queries": tiles.queries, "keys": tiles.keys, "resident": tiles.resident, "shared": shared_bytes(tiles)}
    launch.settings |= {f"{role or kernel}_{name}": value for name, value in settings.items()}
    return tiles


def _shared_bytes(kernel: str, tiles: Tiles, parts: int, widths: tuple[int, int], stats_have_max: bool) -> int:
    """Each kernel asserts that this is what it needs."""
    head, both = 2 * parts * widths[0], 2 * parts * sum(widths)  # for one token
    if kernel in ("forward", "decode"):
        return tiles.queries * head + tiles.stages * tiles.keys * both
    if kernel != "key_gradient":
        return (tiles.queries + tiles.stages * tiles.keys) * both
    stats = common.round_up(4 * (2 + stats_have_max) * tiles.queries, 128) if tiles.stages > 1 else 0
    return tiles.keys * (both + 4 * parts * tiles.queries) + tiles.stages * (tiles.queries * both + stats)
