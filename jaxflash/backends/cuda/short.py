"""Both passes for sequences that fit in one tile, on every card. The other end is short.cc."""

from jaxflash.backends.cuda import common, sm80_tiles
from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core.spec import Operands, Spec, Wanted

USUAL_TOKENS = 64  # the most, except for narrow 16-bit heads

# For so many bytes of a key and a value together, the most tokens that every card has the shared memory for.
_MOST_TOKENS = {128: 128, 256: 96, 512: USUAL_TOKENS}
_MAX_WALK = 8  # heads that a block may take in turn, unless the other blocks fill the card
_ENOUGH_BLOCKS = 256


def serves_forward(spec: Spec, operands: Operands) -> bool:
    """Few queries are left to the decode kernel, which fills its rows with the heads of a group."""
    sizes = common.Sizes.of(spec, operands)
    is_cache = spec.page_size is not None or operands.key.dtype.itemsize == 1
    return _fits(spec, operands) and not is_cache and 2 * sizes.queries >= sizes.keys


def serves_backward(spec: Spec, operands: Operands, wanted: Wanted) -> bool:
    sizes = common.Sizes.of(spec, operands)
    if wanted.bias and (sizes.group > 1 or spec.reproducible):
        return False
    fills_card = sizes.group <= _MAX_WALK or sizes.batch * sizes.kv_heads >= _ENOUGH_BLOCKS * spec.devices
    return _fits(spec, operands) and fills_card


def kernel(spec: Spec, operands: Operands) -> str:
    return "short"


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    head, value = sm80_tiles.widths(operands)
    shared_bytes = 2 * sm80_tiles.parts(spec, operands) * 16 * _warps(spec, operands) * (2 * head + value)
    has_spare_registers = operands.bias is None or head + value <= 64
    resident_warps = 8 if not _is_light(spec, operands) else 16 if has_spare_registers else 12
    return _launch("forward", spec, operands, architecture, shared_bytes, resident_warps)


def backward(spec: Spec, operands: Operands, architecture: int, wanted: Wanted) -> Launch:
    warps = _warps(spec, operands)
    tokens = 16 * warps
    shared_bytes = 2 * tokens * (_row_bytes(spec, operands) + 2 * sm80_tiles.parts(spec, operands) * tokens)
    shared_bytes += 8 * warps + 4
    resident_warps = 12 if _is_light(spec, operands) else 8
    launch = _launch("backward", spec, operands, architecture, shared_bytes, resident_warps, kWantsBias=wanted.bias)
    if wanted.bias:
        launch.scratch["counters"] = 4
    return launch


def _launch(
    name: str,
    spec: Spec,
    operands: Operands,
    architecture: int,
    shared_bytes: int,
    resident_warps: int,
    **constants: Constant,
) -> Launch:
    launch = common.start(f"jaxflash_short_{name}", architecture, spec, operands, skips_tiles=False)
    warps, is_grouped = _warps(spec, operands), common.Sizes.of(spec, operands).group > 1
    resident = resident_warps // warps
    constants |= common.constants(spec, operands) | sm80_tiles.number_constants(spec, operands)
    constants |= {"kWarps": warps, "kResident": resident, "kSharedBytes": shared_bytes, "kGrouped": is_grouped}
    launch.programs["short"] = Program.of(f"sm80/short_{name}.cu", architecture, constants)
    launch.settings |= {"shared": shared_bytes, "resident": resident}
    return launch


def _fits(spec: Spec, operands: Operands) -> bool:
    has_functions = bool(spec.score_mod or spec.mask_mod)
    most = next((tokens for widest, tokens in _MOST_TOKENS.items() if _row_bytes(spec, operands) <= widest), 0)
    # Float32's parts take more memory. A group shares its keys in the other kernels, which only a mask outweighs.
    is_grouped = common.Sizes.of(spec, operands).group > 1
    if sm80_tiles.parts(spec, operands) > 1 or (is_grouped and operands.mask is None):
        most = min(most, USUAL_TOKENS)
    return 16 * _warps(spec, operands) <= most and not has_functions


def _warps(spec: Spec, operands: Operands) -> int:
    sizes = common.Sizes.of(spec, operands)
    return common.ceil_div(max(sizes.queries, sizes.keys), 16)


def _is_light(spec: Spec, operands: Operands) -> bool:
    """Narrow heads need few registers, and many blocks at once to keep the memory busy."""
    has_wide_bias = operands.bias is not None and operands.bias.dtype.itemsize > 2
    is_narrow = _row_bytes(spec, operands) <= (128 if has_wide_bias else 256) and sm80_tiles.parts(spec, operands) == 1
    return is_narrow and common.per_score_options(common.constants(spec, operands)) <= 2


def _row_bytes(spec: Spec, operands: Operands) -> int:
    return 2 * sm80_tiles.parts(spec, operands) * sum(sm80_tiles.widths(operands))
