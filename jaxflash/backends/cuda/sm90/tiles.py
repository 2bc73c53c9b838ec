"""The one table of tile choices for Hopper. `python -m jaxflash.backends.cuda.sm90.sweep` times the alternatives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxflash.backends.cuda import headers
from jaxflash.backends.cuda.common import ceil_div, round_up
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import Wanted

BIAS_QUERIES = headers.constant("kBiasQueries")
_SHARED_BYTES = headers.constant("kMaxSharedBytes")
_CONTROL_BYTES = 1024 + 416  # the alignment of absent tiles; barriers and work descriptions
# The microseconds that a plain forward block takes for 128 keys, by head size and consumers.
_STEP_TIMES = {64: {2: 1.13, 3: 1.43, 4: 1.9}, 128: {2: 1.53, 3: 1.95}}


@dataclass(frozen=True)
class QueryTiles:
    """For the forward and dQ kernels: 64 rows for each consumer warpgroup, against `keys` keys at a time."""

    consumers: int
    keys: int
    query_stages: int = 2
    key_stages: int = 4  # at most: see `fit_query_tiles`
    bias_stages: int = 2
    band_keys: int = 0  # forward only: how many of the keys one consumer takes, if one tile holds the whole window
    take_turns: bool = False  # forward only: whether consumers issue their products in a fixed order
    writes_stats: bool = False  # dQ only
    producer_registers: int = 40
    held_columns: int = 0  # dQ only: of the queries, in registers


@dataclass(frozen=True)
class KeyTiles:
    """For the dK and dV kernels: `keys` against `queries` at a time. Its two consumers halve 128 keys, or share 64."""

    keys: int
    queries: int
    key_stages: int = 1
    query_stages: int = 4  # at most: see `fit_key_tiles`
    rows_in_registers: int = 0  # 1 for the keys, 2 for the values too
    lean: bool = False  # whether S and dP share their registers
    take_turns: bool = False  # lean only: whether consumers issue their last products in a fixed order
    sums_queries: bool = False  # whether it sums dQ too, in a float32 buffer
    producer_registers: int = 40
    consumers: int = 2  # where heads come in slices, the two warpgroups count as one


class BackwardTiles(NamedTuple):
    queries: QueryTiles
    keys: KeyTiles


def forward(traits: Traits, walks: dict[int, float]) -> QueryTiles:
    """`walks` is from `traits.longest_walks`."""
    size = traits.size
    if traits.slices > 1:
        return QueryTiles(1, 64 if traits.options < 3 else 32, query_stages=1)
    if traits.options and size <= 128 and traits.tiny:
        return QueryTiles(2, 64, take_turns=True)
    if traits.only_bias and size == 64:
        return QueryTiles(3, 128) if traits.suits_three else QueryTiles(4, 64, bias_stages=3)
    if traits.options == 1 and size == 64 and not traits.has_bias:
        return QueryTiles(3 if traits.has_segments else 4, 64)
    if size == 128 and (traits.only_bias or traits.one_light_option or traits.nearly_plain):
        # With tanh, a turn would wait for the softmax.
        return QueryTiles(3, 64, take_turns=traits.has_shortcut or not traits.has_softcap)
    if traits.options > traits.nearly_plain and size > 128:
        return QueryTiles(2, 64 if traits.options < 3 else 32, query_stages=1, take_turns=True)
    if traits.options and size <= 128:
        return QueryTiles(2, 64, take_turns=True)
    if band := _band(traits):
        return band
    if size > 128:
        return QueryTiles(2, 96 if size == 192 else 80, query_stages=1, take_turns=True)
    consumers = _plain_consumers(traits, walks)
    if consumers == 2:
        return QueryTiles(2, _even_tile(traits, 2, 128), query_stages=2 if size == 64 else 1, take_turns=True)
    if size == 64:
        return QueryTiles(4, _even_tile(traits, 4, 64)) if consumers == 4 else QueryTiles(3, 128)
    return QueryTiles(3, _even_tile(traits, 3, 64), take_turns=True)


def for_tasks(traits: Traits, queries: int | None, batch_invariant: bool) -> QueryTiles:
    """For the forward kernel over a list of tasks. `queries` is those of a usual sequence, where that is known."""
    tiles = forward(traits, walks={})  # splits fill the card
    if traits.size == 64 and traits.nearly_plain and traits.has_mask_mod and not traits.tiny:
        tiles = QueryTiles(3, 128)
    if traits.options and traits.size <= 128:  # the producer has pages to find, and maybe a mask to look at
        tiles = replace(tiles, producer_registers=56)
    if batch_invariant:  # the bits follow the tiles of keys
        tiles = replace(tiles, keys=min(tiles.keys, 64))
    if queries and round_up(queries, 2 * traits.tokens) < 0.85 * round_up(queries, tiles.consumers * traits.tokens):
        if batch_invariant or traits.options:
            return replace(tiles, consumers=2)
        return QueryTiles(2, 128, query_stages=1, take_turns=True)
    return tiles


def for_eight_bits(traits: Traits) -> QueryTiles:
    """For tasks over an 8-bit cache. The warpgroup that widens it leaves registers for two consumers."""
    if traits.size > 128:
        return QueryTiles(2, 32 if traits.options else 64, 1, 3, take_turns=True)
    return QueryTiles(2, 64 if traits.options else 128, 1, 3, take_turns=True)


def backward(traits: Traits, wanted: Wanted, reproducible: bool) -> BackwardTiles:
    size = traits.size
    # Summing dQ beside dK and dV takes five products rather than seven, but also two more passes over memory.
    fused = wanted.query and wanted.key and not reproducible and (not traits.brief or traits.has_dropout or traits.tiny)
    if traits.slices > 1:  # 64 rows of one side take more than half of shared memory
        return BackwardTiles(QueryTiles(1, 16, 1), KeyTiles(64, 16, consumers=1, producer_registers=56))
    if size == 192 and traits.value_size <= 128 and not (traits.options or traits.has_segments):
        fused = fused and not traits.short
        wide = KeyTiles(128, 64, lean=True, take_turns=not fused, sums_queries=fused, producer_registers=24)
        return BackwardTiles(QueryTiles(2, 64, 1), wide)
    if size > 128:
        keys = 48 if traits.options == traits.nearly_plain else 32 if traits.options < 3 else 16
        queries = QueryTiles(2, keys, 1)
        if not (traits.options or traits.has_segments):
            queries = replace(queries, held_columns=min(128, round_up(traits.head_size, 16)), producer_registers=24)
        return BackwardTiles(queries, KeyTiles(64, 32 if traits.options > 1 or traits.has_bias else 64))

    # The gradients of a `score_mod`'s arrays are summed where dQ is, if there are registers for that.
    fused = fused and (not wanted.captured or (traits.nearly_plain and size == 64))
    if traits.nearly_plain and fused:
        summing = KeyTiles(128, 64, 2 if size == 64 else 1, lean=True, take_turns=True, sums_queries=True)
        return BackwardTiles(QueryTiles(2, 64, 1), summing)
    if traits.only_bias and size == 64:
        queries = QueryTiles(3 if traits.suits_three else 2, 64, writes_stats=True)
        return BackwardTiles(queries, KeyTiles(128, 64, 2, sums_queries=fused))
    if traits.options and size == 64:
        fused = fused and traits.options == 1 and not (wanted.bias or wanted.scale)
        return BackwardTiles(QueryTiles(2, 64, writes_stats=True), KeyTiles(128, 64, 2, sums_queries=fused))
    if traits.one_light_option:
        return BackwardTiles(
            QueryTiles(2, 64, 1), KeyTiles(128, 64, producer_registers=24 if traits.nearly_plain else 40)
        )
    if traits.options:
        return BackwardTiles(QueryTiles(2, 64 if traits.options < 5 else 32, 1), KeyTiles(128, 32))
    if size == 64:
        queries = QueryTiles(3, _even_tile(traits, 3, 80 if traits.brief else 96), writes_stats=True)
        return BackwardTiles(
            queries, KeyTiles(128, 64, 2, rows_in_registers=2, lean=True, take_turns=not fused, sums_queries=fused)
        )
    queries = QueryTiles(2, _even_tile(traits, 2, 80), 1, writes_stats=True) if traits.brief else QueryTiles(2, 96, 1)
    if fused:
        return BackwardTiles(queries, KeyTiles(128, 64, lean=True, take_turns=True, sums_queries=True))
    return BackwardTiles(queries, KeyTiles(128, 64, 2, producer_registers=24))


def bias_keys(traits: Traits) -> int:
    """The key tile of the kernel for the bias's gradient."""
    return 128 if traits.only_bias and traits.size == 64 else 64


def _plain_consumers(traits: Traits, walks: dict[int, float]) -> int:
    """More of them do more in a step, but fewer take less time over it, which counts where blocks get few tiles."""
    usual = 4 if traits.size == 64 and traits.short else 3
    if not walks:
        return 2 if traits.tiny else usual
    times = {count: walks[count] * _STEP_TIMES[traits.size][count] for count in range(2, usual + 1)}
    quickest = min(times, key=times.__getitem__)
    return quickest if times[quickest] < 0.95 * times[usual] else usual


def _band(traits: Traits) -> QueryTiles | None:
    """The tiles of the narrow-window kernel, with as many consumers as registers allow."""
    if traits.window is None or traits.offsets_per_query or traits.size > 128:
        return None
    own = round_up(traits.window - 1 + traits.tokens + 7, 16)  # a consumer's keys start on a multiple of eight
    for consumers, widest in ((3, 224), (2, 256)) if traits.size == 64 else ((3, 160), (2, 256)):
        keys = max(own, round_up(traits.window - 1 + consumers * traits.tokens, 16))
        for query_stages in (3, 2):
            tiles = QueryTiles(consumers, keys, query_stages, band_keys=own)
            if own <= widest and keys <= 256 and fit_query_tiles(tiles, traits, backward=False).key_stages >= 2:
                return tiles
    return None


def _even_tile(traits: Traits, consumers: int, widest: int) -> int:
    """The key tile that covers a window's band in the fewest steps, with the least to spare."""
    if traits.window is None:
        return widest
    band = traits.window - 1 + consumers * traits.tokens
    return round_up(ceil_div(band, ceil_div(band, widest)), 16)


def _tile_bytes(rows: int, columns: int) -> int:
    return rows * round_up(columns, 64) * 2


def _pair_bytes(rows: int, traits: Traits) -> int:
    return _tile_bytes(rows, traits.head_size) + _tile_bytes(rows, traits.value_size)


def fit_query_tiles(tiles: QueryTiles, traits: Traits, backward: bool, values_bytes: int | None = None) -> QueryTiles:
    """Drops the stages that shared memory has no room for. `values_bytes` is for a tile of values in another form."""
    query, out = _tile_bytes(64, traits.head_size), _tile_bytes(64, traits.value_size)
    rows = query + out * (1 + tiles.writes_stats) if backward else max(query, out)
    fixed = tiles.query_stages * tiles.consumers * rows + _CONTROL_BYTES
    if traits.slices > 1:  # what the two warpgroups hand each other follows the control, which 1024 bytes hold
        parcels = 4 * 64 * tiles.keys * 4 if backward else _tile_bytes(tiles.keys, 64) + 128 * 16
        fixed += 1024 - _CONTROL_BYTES + parcels
    fixed += traits.stages_bias * tiles.bias_stages * _tile_bytes(64 * tiles.consumers, tiles.keys)
    stage = _tile_bytes(tiles.keys, traits.head_size)
    if not traits.values_in_keys:
        stage += values_bytes or _tile_bytes(tiles.keys, traits.value_size)
    return replace(tiles, key_stages=min(tiles.key_stages, (_SHARED_BYTES - fixed) // stage))


def fit_key_tiles(tiles: KeyTiles, traits: Traits) -> KeyTiles:
    """Drops the stages that shared memory has no room for."""
    fixed = tiles.key_stages * _pair_bytes(tiles.keys, traits) + _CONTROL_BYTES
    if tiles.sums_queries:
        fixed += 2 * _tile_bytes(tiles.keys, tiles.queries) + 2 * 64 * 64 * 4  # dS and pieces of dQ
    if tiles.keys == 64:
        fixed += 2 * 64 * tiles.queries * 4  # the weights on their way between consumers
    stage = _pair_bytes(tiles.queries, traits) + traits.stages_bias * _tile_bytes(tiles.queries, tiles.keys)
    stage += (3 - traits.factored) * 4 * tiles.queries + 32
    return replace(tiles, query_stages=min(tiles.query_stages, (_SHARED_BYTES - fixed) // stage))
