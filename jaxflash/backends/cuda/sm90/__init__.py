"""The Hopper kernels, for bfloat16 and float16: which programs a call needs. xla_ffi/cuda/sm90.cc launches them."""

import math

import jax

from jaxflash.backends.cuda import common, device, functions, sm80
from jaxflash.backends.cuda.common import Sizes, round_up
from jaxflash.backends.cuda.compiler import Constant
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90 import band, order, program, tiles
from jaxflash.backends.cuda.sm90.tiles import BackwardTiles, KeyTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import BIAS_ALIGNMENT, Traits, longest_walks
from jaxflash.core.spec import Operands, Spec, Wanted

_MOST_PRODUCER_REGISTERS = {1: 56, 2: 56, 3: 32, 4: 32}  # by the number of consumers and helpers
_HELPER_REGISTERS = 64  # of a warpgroup that sums dQ, or widens an 8-bit cache


def is_allowed(spec: Spec, architecture: int) -> bool:
    return architecture == device.HOPPER and spec.implementation != "cuda_sm80"


def serves(spec: Spec, operands: Operands, architecture: int) -> bool:
    return is_allowed(spec, architecture) and operands.query.dtype.itemsize == operands.key.dtype.itemsize == 2


def widens(spec: Spec, operands: Operands, architecture: int) -> bool:
    """Whether the forward kernel can read this 8-bit cache, in tasks. The copy engine moves rows in 16 bytes."""
    sizes = operands.query.shape[-1], operands.value.shape[-1]
    fits = common.slices(operands) == 1 and not any(size % 16 for size in sizes) and not spec.batch_invariant
    is_narrower = operands.query.dtype.itemsize == 2 and operands.key.dtype.itemsize == 1
    return is_allowed(spec, architecture) and is_narrower and fits


def wants_padded_bias(spec: Spec, operands: Operands) -> bool:
    """Whether rows that end on `BIAS_ALIGNMENT` would let the copy engine fetch a bias, and are worth a copy of it."""
    bias, sizes = operands.bias, Sizes.of(spec, operands)
    if bias is None or bias.shape[-1] == 1 or not sizes.keys % BIAS_ALIGNMENT:
        return False
    is_shared = math.prod(bias.shape[:-2]) < sizes.batch * sizes.kv_heads * sizes.group
    padded = jax.ShapeDtypeStruct((*bias.shape[:-1], round_up(sizes.keys, BIAS_ALIGNMENT)), bias.dtype)
    return is_shared and Traits.of(spec, operands._replace(bias=padded)).stages_bias


def forward_tiles(spec: Spec, operands: Operands, traits: Traits) -> QueryTiles:
    return tiles.forward(traits, longest_walks(spec, operands, traits))


def kernel(spec: Spec, operands: Operands) -> str:
    traits = Traits.of(spec, operands)
    chosen = forward_tiles(spec, operands, traits)
    kind = "wide" if traits.slices > 1 else "band" if chosen.band_keys else "general"
    return f"sm90_{kind}_{64 * chosen.consumers}x{chosen.keys}"


def forward(spec: Spec, operands: Operands, architecture: int, chosen: QueryTiles | None = None) -> Launch:
    traits = Traits.of(spec, operands)
    chosen = tiles.fit_query_tiles(chosen or forward_tiles(spec, operands, traits), traits, backward=False)
    launch = common.start("jaxflash_sm90_forward", architecture, spec, operands)
    if traits.slices > 1:
        add_query_major(launch, "forward_wide", spec, operands, chosen)
    elif chosen.band_keys and traits.window is not None:
        # No row's keys start further into its consumer's tile than this, nor end further from its end.
        edge = round_up(chosen.band_keys - traits.window, 8)
        add_query_major(launch, "band_forward", spec, operands, chosen, kBandKeys=chosen.band_keys, kEdgeKeys=edge)
    else:
        constants = {"kTakeTurns": chosen.take_turns, "kAlongDiagonals": _is_along_diagonals(spec, operands, traits)}
        add_query_major(launch, "forward", spec, operands, chosen, kShortcut=traits.has_shortcut, **constants)
    return launch


def _is_along_diagonals(spec: Spec, operands: Operands, traits: Traits) -> bool:
    """Whether a warp's rows are consecutive positions of one head, and the scores' options see only their distance."""
    if traits.packed_heads > 1 or traits.has_segments:
        return False
    return functions.follows_diagonals(spec.score_mod) if spec.score_mod else operands.alibi_slopes is not None


def backward(
    spec: Spec, operands: Operands, architecture: int, wanted: Wanted, chosen: BackwardTiles | None = None
) -> Launch:
    if chosen is None and (geometry := band.geometry(spec, operands, wanted)):
        launch = common.start("jaxflash_sm90_backward", architecture, spec, operands)
        band.add_backward(launch, spec, operands, geometry)
        return launch

    traits = Traits.of(spec, operands)
    chosen = chosen or tiles.backward(traits, wanted, spec.reproducible)
    launch = common.start_with_rows("jaxflash_sm90_backward", architecture, spec, operands, wanted)

    # Any other bias gets its gradient from the dQ kernel, in no fixed order.
    has_bias_kernel = wanted.bias and (traits.stages_bias or spec.reproducible)
    adds_to_bias = wanted.bias and not has_bias_kernel
    if has_bias_kernel:
        _add_bias_kernel(launch, spec, operands)

    walks_keys = (wanted.query and not chosen.keys.sums_queries) or wanted.scale or adds_to_bias
    walks_keys = walks_keys or (bool(wanted.captured) and not chosen.keys.sums_queries)
    launch.settings["prepares_rows"] = has_bias_kernel or not (walks_keys and chosen.queries.writes_stats)
    if walks_keys:
        add_query_major(
            launch,
            "backward_queries",
            spec,
            operands,
            tiles.fit_query_tiles(chosen.queries, traits, backward=True),
            kHeldColumns=chosen.queries.held_columns,
            kWritesStats=chosen.queries.writes_stats,
            kWantsQuery=wanted.query,
            kWantsBias=adds_to_bias,
            kWantsScale=wanted.scale,
            **functions.gradient_constants(spec, wanted),
        )
    launch.settings["stats_in_d_query"] = False
    if chosen.keys.sums_queries:
        _add_query_sums(launch, Sizes.of(spec, operands))
    if wanted.key or wanted.value:
        _add_key_major(launch, spec, operands, tiles.fit_key_tiles(chosen.keys, traits), wanted)
    return launch


def _add_bias_kernel(launch: Launch, spec: Spec, operands: Operands) -> None:
    traits = Traits.of(spec, operands)
    if not traits.stages_bias or operands.bias is None:
        return sm80.add_bias_gradient(launch, spec, operands)
    keys = launch.settings["bias_keys"] = tiles.bias_keys(traits)
    constants = {"kConsumers": tiles.BIAS_QUERIES // 64, "kProducerRegisters": 40, "kKeyTile": keys}
    launch.programs["bias"] = program.of("backward_bias", launch.architecture, spec, operands, (keys,), **constants)
    shares, room = order.bias_shares(spec, operands, keys)
    launch.settings |= {"bias_shares": shares, "bias_room": room}
    launch.scratch["bias_counters"] = order.COUNTER_BYTES
    if room:
        launch.scratch["bias_sums"] = room * tiles.BIAS_QUERIES * keys * 4
    launch.ffi_options["bias_gradient_dtype"] = operands.bias.dtype


def _add_query_sums(launch: Launch, sizes: Sizes) -> None:
    launch.scratch["d_query_sums"] = sizes.group * sizes.padded_queries * sizes.head_size * 4
    # A summed dQ is written last, and until then its memory can hold the statistics.
    if 8 * sizes.padded_queries <= 2 * sizes.queries * sizes.head_size:
        launch.settings["stats_in_d_query"] = True
        del launch.scratch["stat_lse"], launch.scratch["stat_delta"]


def add_query_major(
    launch: Launch, source: str, spec: Spec, operands: Operands, chosen: QueryTiles, *widths: int, **constants: Constant
) -> None:
    traits, role = Traits.of(spec, operands), "queries" if source == "backward_queries" else "forward"
    launch.programs[role] = program.of(
        source,
        launch.architecture,
        spec,
        operands,
        (chosen.band_keys, chosen.band_keys // 2) if chosen.band_keys else (chosen.keys, *widths),
        **pipeline(chosen),
        **constants,
        kKeyTile=chosen.keys,
        kBiasStages=traits.stages_bias * chosen.bias_stages,
    )
    settings = {"consumers": chosen.consumers, "packed_heads": traits.packed_heads, "stages_bias": traits.stages_bias}
    _add_settings(launch, role, order.query_major(spec, operands, traits, chosen), tile=chosen.keys, **settings)


def _add_key_major(launch: Launch, spec: Spec, operands: Operands, chosen: KeyTiles, wanted: Wanted) -> None:
    traits = Traits.of(spec, operands)
    launch.programs["keys"] = program.of(
        "backward_wide" if chosen.keys == 64 else "backward_keys",
        launch.architecture,
        spec,
        operands,
        (chosen.queries, round_up(traits.head_size, 16) % 64 or 64),  # the latter for dQ's last piece
        **pipeline(chosen, has_helper=chosen.sums_queries and traits.size <= 128),
        kKeyTile=chosen.keys,
        kQueryTile=chosen.queries,
        kStagesBias=traits.stages_bias,
        kRowsInRegisters=chosen.rows_in_registers,
        kLean=chosen.lean and wanted.key,
        kTakeTurns=chosen.take_turns and wanted.key,
        kWantsQuery=chosen.sums_queries,
        kWantsKey=wanted.key,
        kWantsValue=wanted.value,
        **functions.gradient_constants(spec, wanted if chosen.sums_queries else Wanted()),
    )
    ordered = order.key_major(spec, operands, traits, chosen)
    widths = sum(common.slice_widths(operands))
    tile_sums_bytes = (ordered.tails[0].shares if spec.reproducible else 1) * chosen.keys * widths * 4
    settings = {"keys": chosen.keys, "stages_bias": traits.stages_bias, "tile_sums_bytes": tile_sums_bytes}
    _add_settings(launch, "keys", ordered, tile=chosen.queries, slices=traits.slices, **settings)
    if ordered.room:
        launch.scratch["key_sums"] = ordered.room * (1 + ordered.paired) * tile_sums_bytes


def pipeline(chosen: QueryTiles | KeyTiles, has_helper: bool = False) -> dict[str, Constant]:
    return {
        "kConsumers": chosen.consumers,
        "kQueryStages": chosen.query_stages,
        "kKeyStages": chosen.key_stages,
        "kProducerRegisters": min(chosen.producer_registers, _MOST_PRODUCER_REGISTERS[chosen.consumers + has_helper]),
        "kHelperRegisters": _HELPER_REGISTERS * has_helper,
    }


def _add_settings(launch: Launch, role: str, ordered: order.Order, **settings: int) -> None:
    settings |= ordered._asdict()
    del settings["tails"]
    for cut, tail in enumerate(ordered.tails):
        settings |= {f"{name}_{cut}": value for name, value in tail._asdict().items()}
    launch.scratch[f"{role}_counters"] = order.COUNTER_BYTES
    if jobs := settings.pop("sorted_jobs"):
        launch.scratch[f"{role}_sorted"] = 4 * jobs
    launch.settings |= {f"{role}_{name}": value for name, value in settings.items()}
