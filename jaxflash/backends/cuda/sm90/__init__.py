"""The Hopper kernels, for bfloat16 and float16: which programs a call needs. xla_ffi/cuda/sm90.cc launches them."""

from jaxflash.backends.cuda import passes, sm80
from jaxflash.backends.cuda.compiler import Constant
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.passes import Sizes, round_up
from jaxflash.backends.cuda.sm90 import band, order, program, tiles
from jaxflash.backends.cuda.sm90.tiles import BackwardTiles, KeyTiles, QueryTiles, Traits
from jaxflash.spec import Operands, Spec, Wanted

_MOST_PRODUCER_REGISTERS = {2: 40, 3: 32, 4: 32}  # by the number of consumers


def kernel(spec: Spec, operands: Operands) -> str:
    traits = Traits.of(spec, operands)
    chosen = tiles.forward(traits)
    return f"sm90_{'band' if chosen.band_keys else 'general'}_{64 * chosen.consumers}x{chosen.keys}"


def forward(spec: Spec, operands: Operands, architecture: int, chosen: QueryTiles | None = None) -> Launch:
    traits = Traits.of(spec, operands)
    chosen = tiles.fit_query_tiles(chosen or tiles.forward(traits), traits, backward=False)
    launch = passes.start_forward("jaxflash_sm90_forward", architecture, spec, operands)
    if chosen.band_keys:
        _add_query_major(launch, "forward", "band_forward", spec, operands, chosen, kBandKeys=chosen.band_keys)
    else:
        _add_query_major(launch, "forward", "forward", spec, operands, chosen, kTakeTurns=chosen.take_turns)
    return launch


def backward(
    spec: Spec, operands: Operands, architecture: int, wanted: Wanted, chosen: BackwardTiles | None = None
) -> Launch:
    if chosen is None and (geometry := band.geometry(spec, operands, wanted)):
        launch = passes.start_forward("jaxflash_sm90_backward", architecture, spec, operands)
        band.add_backward(launch, spec, operands, geometry)
        return launch

    traits, sizes = Traits.of(spec, operands), Sizes.of(spec, operands)
    chosen = chosen or tiles.backward(traits, wanted, spec.reproducible)
    launch = passes.start_backward("jaxflash_sm90_backward", architecture, spec, operands, wanted)

    # The dQ kernel adds to the bias's gradient in no fixed order.
    adds_to_bias = wanted.bias and not spec.reproducible
    sums_bias = wanted.bias and spec.reproducible
    if sums_bias:
        sm80.add_bias_gradient(launch, spec, operands)

    walks_keys = (wanted.query and not chosen.keys.sums_queries) or adds_to_bias or wanted.scale
    launch.settings["prepares_rows"] = sums_bias or not (walks_keys and chosen.queries.writes_stats)
    if walks_keys:
        _add_query_major(
            launch,
            "queries",
            "backward_queries",
            spec,
            operands,
            tiles.fit_query_tiles(chosen.queries, traits, backward=True),
            kWritesStats=chosen.queries.writes_stats,
            kWantQuery=wanted.query,
            kWantBias=adds_to_bias,
            kWantScale=wanted.scale,
        )
    # A summed dQ is written last, and until then its memory can hold the statistics.
    stats_in_d_query = chosen.keys.sums_queries and 8 * sizes.padded_queries <= 2 * sizes.queries * sizes.head_size
    launch.settings["stats_in_d_query"] = stats_in_d_query
    if stats_in_d_query:
        del launch.scratch["stat_lse"], launch.scratch["stat_delta"]
    if chosen.keys.sums_queries:
        launch.scratch["d_query_sums"] = sizes.group * sizes.padded_queries * round_up(sizes.head_size, 64) * 4
    if wanted.value and chosen.values is not None:
        _add_key_major(launch, "values", spec, operands, chosen.values, key=False, value=True)
        wanted = wanted._replace(value=False)
    if wanted.key or wanted.value:
        _add_key_major(launch, "keys", spec, operands, chosen.keys, key=wanted.key, value=wanted.value)
    return launch


def _add_query_major(
    launch: Launch, role: str, source: str, spec: Spec, operands: Operands, chosen: QueryTiles, **constants: Constant
) -> None:
    traits = Traits.of(spec, operands)
    constants |= {"kKeyTile": chosen.keys, "kBiasStages": traits.stages_bias * chosen.bias_stages}
    _add(launch, role, source, spec, operands, chosen, chosen.keys, order.query_major(spec, operands, traits, chosen), constants)


def _add_key_major(
    launch: Launch, role: str, spec: Spec, operands: Operands, chosen: KeyTiles, *, key: bool, value: bool
) -> None:
    traits, sizes = Traits.of(spec, operands), Sizes.of(spec, operands)
    chosen = tiles.fit_key_tiles(chosen, traits, key)
    ordered = order.key_major(spec, operands, traits, chosen)
    constants: dict[str, Constant] = {
        "kQueryTile": chosen.queries,
        "kStagesBias": traits.stages_bias,
        "kRowsInRegisters": chosen.rows_in_registers,
        "kScoreStages": chosen.score_stages,
        "kStagesSums": chosen.stages_sums,
        "kWantQuery": chosen.sums_queries,
        "kWantKey": key,
        "kWantValue": value,
    }
    _add(launch, role, "backward_keys", spec, operands, chosen, chosen.queries, ordered, constants)
    if ordered.splits > 1:
        rows = sizes.keys * (ordered.splits if spec.reproducible else 1)
        if key:
            launch.scratch["d_key_sums"] = rows * sizes.head_size * 4
        if value:
            launch.scratch["d_value_sums"] = rows * sizes.value_size * 4


def _add(
    launch: Launch,
    role: str,
    source: str,
    spec: Spec,
    operands: Operands,
    chosen: QueryTiles | KeyTiles,
    tile: int,
    ordered: order.Order,
    constants: dict[str, Constant],
) -> None:
    traits = Traits.of(spec, operands)
    band_keys = int(constants.get("kBandKeys", 0))
    launch.programs[role] = program.of(
        source,
        launch.architecture,
        spec,
        operands,
        (tile, band_keys, band_keys // 2) if band_keys else (tile,),
        kConsumers=chosen.consumers,
        kQueryStages=chosen.query_stages,
        kKeyStages=chosen.key_stages,
        kProducerRegisters=min(chosen.producer_registers, _MOST_PRODUCER_REGISTERS[chosen.consumers]),
        **constants,
    )

    settings = ordered._asdict() | {
        "consumers": chosen.consumers,
        "tile": tile,
        "packed_heads": traits.packed_heads,
        "stages_bias": traits.stages_bias,
    }
    if settings.pop("counted"):
        launch.scratch[f"{role}_claimed"] = 4
    launch.settings |= {f"{role}_{name}": value for name, value in settings.items()}
