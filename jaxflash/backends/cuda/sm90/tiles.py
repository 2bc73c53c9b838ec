"""The one table of tile choices for Hopper. `python -m jaxflash.backends.cuda.sm90.sweep` times the alternatives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxflash.backends.cuda.passes import Sizes, ceil_div, round_up
from jaxflash.spec import Operands, Spec, Wanted

_SHARED_BYTES = 227 * 1024
_CONTROL_BYTES = 1024 + 384  # the alignment of absent tiles; barriers and work descriptions


@dataclass(frozen=True)
class QueryTiles:
    """For the forward and dQ kernels: 64 rows for each consumer warpgroup, against `keys` keys at a time."""

    consumers: int
    keys: int
    query_stages: int = 2
    key_stages: int = 4  # at most: see `fit`
    bias_stages: int = 2
    band_keys: int = 0  # forward only: how many of the keys one consumer takes, if one tile holds the whole window
    take_turns: bool = True  # forward only
    writes_stats: bool = False  # dQ only
    producer_registers: int = 40


@dataclass(frozen=True)
class KeyTiles:
    """For the dK and dV kernel: 64 keys for each consumer warpgroup, against `queries` queries at a time."""

    consumers: int
    queries: int
    key_stages: int = 1
    query_stages: int = 4  # at most: see `fit`
    rows_in_registers: int = 0  # 1 for the keys, 2 for the values too
    sums_queries: bool = False  # whether it also sums dQ, in a float32 buffer
    score_stages: int = 2
    stages_sums: bool = True  # whether those sums leave through shared memory
    producer_registers: int = 40


class BackwardTiles(NamedTuple):
    queries: QueryTiles
    keys: KeyTiles
    values: KeyTiles | None = None  # where registers do not hold dK and dV at once


class Traits(NamedTuple):
    """What tile choices depend on."""

    head_size: int
    value_size: int
    packed_heads: int
    window: int | None  # the keys that one query can see, if few
    short: bool  # whether a query sees so few keys that starting and finishing it matter
    offsets_per_query: bool
    has_bias: bool
    stages_bias: bool  # whether the copy engine can fetch the bias
    light: bool  # whether the options leave the registers to the products

    @classmethod
    def of(cls, spec: Spec, operands: Operands) -> "Traits":
        sizes, bias = Sizes.of(spec, operands), operands.bias
        window = None if spec.left is None or spec.right is None else spec.left + spec.right + 1
        if window is not None and not 0 < window <= _NARROW_WINDOW:
            window = None
        stages_bias = (
            bias is not None
            and bias.dtype.itemsize == 2
            and bias.shape[-2:] == (sizes.queries, sizes.keys)
            and min(sizes.queries, sizes.keys) > 1
            and sizes.keys % 8 == 0
            and max(sizes.head_size, sizes.value_size) <= 128
        )
        heavy = (bias, operands.mask, operands.alibi_slopes, operands.scale, operands.dropout_seeds, spec.softcap)
        packed = 1 if stages_bias else _packed_heads(sizes.group, window is not None)
        short = sizes.keys <= _SHORT_KEYS or spec.left is not None or operands.query_segments is not None
        per_query = operands.offsets is not None and operands.offsets.shape[-1] > 1
        light = all(option is None for option in heavy)
        return cls(sizes.head_size, sizes.value_size, packed, window, short, per_query, bias is not None, stages_bias, light)

    @property
    def size(self) -> int:
        return round_up(max(self.head_size, self.value_size), 64)


_NARROW_WINDOW = 512
_SHORT_KEYS = 2048


def _packed_heads(group: int, narrow: bool) -> int:
    """How many heads of a group share a warpgroup's rows. More heads mean fewer tokens, and so fewer keys."""
    spare_rows = 8 if narrow else 1
    return max(heads for heads in range(1, 17) if group % heads == 0 and 64 % heads <= spare_rows)


def _band_tile(traits: Traits, consumers: int, widest: int) -> int:
    """The key tile that covers a narrow window's band in the fewest steps, with the least to spare."""
    assert traits.window is not None
    band = traits.window - 1 + consumers * (64 // traits.packed_heads)
    return round_up(ceil_div(band, ceil_div(band, widest)), 16)


def _band(traits: Traits) -> QueryTiles | None:
    """The tiles of the narrow-window kernel, with as many consumers as registers allow."""
    if traits.window is None or traits.offsets_per_query or traits.size > 128:
        return None
    tokens = 64 // traits.packed_heads
    own = round_up(traits.window - 1 + tokens + 7, 16)  # a consumer's keys start on a multiple of eight
    for consumers, widest in ((4, 144), (3, 224), (2, 256)) if traits.size == 64 else ((3, 160), (2, 256)):
        keys = max(own, round_up(traits.window - 1 + consumers * tokens, 16))
        for query_stages in (3, 2):
            tiles = QueryTiles(consumers, keys, query_stages, band_keys=own)
            if own <= widest and keys <= 256 and fit_query_tiles(tiles, traits, backward=False).key_stages >= 2:
                return tiles
    return None


def forward(traits: Traits) -> QueryTiles:
    size = traits.size
    if not traits.light:
        if traits.stages_bias and size == 64:
            return QueryTiles(2, 128, take_turns=False)
        return QueryTiles(2, 64, query_stages=2 if size <= 128 else 1)
    if band := _band(traits):
        return band
    if traits.window is not None and size <= 128:
        consumers = 4 if size == 64 else 3
        return QueryTiles(consumers, _band_tile(traits, consumers, 64), take_turns=False)
    return {
        64: QueryTiles(4, 64, take_turns=False) if traits.short else QueryTiles(3, 128, take_turns=False),
        128: QueryTiles(3, 64),
        192: QueryTiles(2, 96, query_stages=1),
        256: QueryTiles(2, 80, query_stages=1),
    }[size]


def backward(traits: Traits, wanted: Wanted, reproducible: bool) -> BackwardTiles:
    size = traits.size
    if size > 128:
        queries = QueryTiles(2, 48 if traits.light else 32, query_stages=1)
        if traits.light and traits.head_size + traits.value_size <= 320:
            return BackwardTiles(queries, KeyTiles(2, 32))
        return BackwardTiles(queries, KeyTiles(2, 32), KeyTiles(2, 64 if traits.light else 32))
    if not traits.light:
        queries = QueryTiles(2, 64, query_stages=2 if size == 64 else 1, writes_stats=size == 64)
        return BackwardTiles(queries, KeyTiles(2, 64 if size == 64 else 32, key_stages=2 if size == 64 else 1))

    # Summing dQ beside dK and dV takes five products rather than seven, but also two more passes over memory.
    fused = wanted.query and wanted.key and not reproducible and traits.window is None
    if size == 64:
        keys = _band_tile(traits, 2, 144) if traits.window is not None else 128
        return BackwardTiles(
            QueryTiles(2, keys, writes_stats=True), KeyTiles(2, 64, 2, rows_in_registers=2, sums_queries=fused)
        )
    keys = _band_tile(traits, 2, 80) if traits.window is not None else 96
    return BackwardTiles(QueryTiles(2, keys, query_stages=1), KeyTiles(2, 64, sums_queries=fused, producer_registers=24))


def _tile_bytes(rows: int, columns: int) -> int:
    return rows * round_up(columns, 64) * 2


def fit_query_tiles(tiles: QueryTiles, traits: Traits, backward: bool) -> QueryTiles:
    """Drops the stages that shared memory has no room for."""
    query, out = _tile_bytes(64, traits.head_size), _tile_bytes(64, traits.value_size)
    rows = query + out * (1 + tiles.writes_stats) if backward else max(query, out)
    fixed = tiles.query_stages * tiles.consumers * rows + _CONTROL_BYTES
    fixed += traits.stages_bias * tiles.bias_stages * _tile_bytes(64 * tiles.consumers, tiles.keys)
    stage = _tile_bytes(tiles.keys, traits.head_size) + _tile_bytes(tiles.keys, traits.value_size)
    return replace(tiles, key_stages=min(tiles.key_stages, (_SHARED_BYTES - fixed) // stage))


def fit_key_tiles(tiles: KeyTiles, traits: Traits, wants_key: bool) -> KeyTiles:
    keys = 64 * tiles.consumers
    fixed = tiles.key_stages * (_tile_bytes(keys, traits.head_size) + wants_key * _tile_bytes(keys, traits.value_size))
    if tiles.sums_queries:
        fixed += tiles.score_stages * _tile_bytes(keys, tiles.queries) + (2 * 64 * 64 * 4 if tiles.stages_sums else 1024)
    stage = _tile_bytes(tiles.queries, traits.head_size) + _tile_bytes(tiles.queries, traits.value_size)
    stage += traits.stages_bias * _tile_bytes(tiles.queries, keys) + (2 + traits.has_bias) * 4 * tiles.queries + 32
    return replace(tiles, query_stages=min(tiles.query_stages, (_SHARED_BYTES - _CONTROL_BYTES - fixed) // stage))
