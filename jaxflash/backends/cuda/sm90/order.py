"""In which order the Hopper kernels take their work: the settings of kernels/sm90/schedule.cuh.

Any order gives the right result, so the sizes here may be guesses: partitioning and traced lengths change them later.
"""

from typing import NamedTuple

import numpy as np

from jaxflash.backends.cuda.common import Sizes, ceil_div
from jaxflash.backends.cuda.sm90.tiles import KeyTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import MAX_WINDOW, Operands, Spec

MULTIPROCESSORS = 132
_L2_BUDGET = 16 * 2**20
_ALL_UNITS = 2**30
_MOST_SIMULATED_JOBS = 2**17
_MOST_SORTED_JOBS = 2**14

# What starting and finishing a tile costs, in steps of 64 columns: alone, and when its sums are shared.
_TILE_COST = 2
_SHARED_TILE_COST = 7


class Order(NamedTuple):
    section: int  # units that are worked on together
    counted: bool = False  # whether blocks draw their jobs from a counter
    paired: bool = False
    batch_inner: bool = False
    splits: int = 1  # of the key kernel, as is the next
    heads_inner: bool = False
    sorted_jobs: int = 0  # of each batch entry and KV head, if a kernel first sorts them by length


def local_units(spec: Spec, sizes: Sizes) -> int:
    """The batch entries times KV heads that one device is likely to get."""
    return max(1, sizes.batch * sizes.kv_heads // spec.devices)


def _is_irregular(operands: Operands) -> bool:
    arrays = (operands.query_lengths, operands.key_lengths, operands.offsets, operands.query_segments, operands.mask)
    return any(array is not None for array in arrays)


def _shares_bias_across_batch(operands: Operands, traits: Traits, sizes: Sizes) -> bool:
    return traits.stages_bias and operands.bias is not None and int(np.prod(operands.bias.shape[:-3])) < sizes.batch


def query_major(spec: Spec, operands: Operands, traits: Traits, tiles: QueryTiles) -> Order:
    sizes, counted = Sizes.of(spec, operands), _is_irregular(operands)
    packs = sizes.group // traits.packed_heads
    if _shares_bias_across_batch(operands, traits, sizes):
        return Order(sizes.batch, counted, batch_inner=True)
    if traits.window is not None:
        return Order(sizes.kv_heads * packs, counted)
    section = packs * max(1, _L2_BUDGET // (sizes.keys * (sizes.head_size + sizes.value_size) * 2))
    if counted:
        return Order(section, counted)

    # The counter would be the forward pass's only scratch, so blocks are balanced ahead of time where lengths allow.
    tokens = tiles.consumers * traits.tokens
    costs = _reach(sizes.queries, sizes.keys, tokens, spec.offset, spec.left, spec.right)[::-1] / 64 + _TILE_COST
    units = local_units(spec, sizes) * packs
    if units * len(costs) > _MOST_SIMULATED_JOBS:
        return Order(section, counted=True)
    candidates = sorted({min(section * halves // 2, units) for halves in (2, 3, 4, 5, 6, 8)})
    spans = [_makespan(costs, units, candidate) for candidate in candidates]
    return Order(next(one for one, span in zip(candidates, spans, strict=True) if span <= 1.015 * min(spans)))


def key_major(spec: Spec, operands: Operands, traits: Traits, tiles: KeyTiles) -> Order:
    sizes, counted = Sizes.of(spec, operands), _is_irregular(operands)
    steps = _reach(sizes.keys, sizes.queries, tiles.keys, -spec.offset, spec.right, spec.left)
    steps = steps * sizes.group / 64
    units = local_units(spec, sizes)
    unit_bytes = sizes.group * sizes.queries * (sizes.head_size * (2 + 4 * tiles.sums_queries) + sizes.value_size * 2)
    long_walks = traits.window is None
    can_pair = long_walks and not counted and steps[0] > 2 * steps[-1]

    def cost(candidate: tuple[int, bool]) -> float:
        splits, paired = candidate
        costs = steps / splits + (_SHARED_TILE_COST if splits > 1 else _TILE_COST)
        if paired:
            return _paired_makespan(costs, units * splits)
        # Unpaired blocks drift apart, and then miss L2. That costs most where wide rows of dQ are summed there.
        misses = can_pair and units * unit_bytes > 2 * _L2_BUDGET
        drift = 1 if not misses else 1.15 if tiles.sums_queries and traits.size > 64 else 1.05
        return drift * _makespan(costs, units * splits, _ALL_UNITS)

    splits, paired = 1, can_pair
    if units * len(steps) < 16 * MULTIPROCESSORS:
        splits, paired = min(((n, pair) for n in (1, 2, 3, 4, 6, 8, 16) for pair in {False, can_pair}), key=cost)
    if _shares_bias_across_batch(operands, traits, sizes):
        return Order(sizes.batch, counted, paired, batch_inner=True, splits=splits)
    if can_pair and not paired:
        section = _ALL_UNITS
    elif long_walks:
        section = splits * max(1, _L2_BUDGET // unit_bytes)
    else:
        section = splits * sizes.kv_heads
    # Tiles that are not on the same queries are a few apart, which is a few steps only within one head.
    slides = spec.left is not None and spec.right is not None and spec.left + spec.right < 0.75 * sizes.queries
    heads_inner = long_walks and (paired or counted) and not slides
    # A long job that is drawn late leaves the card idle, unless there are many rounds.
    jobs = splits * len(steps)
    sorts = counted and long_walks and MULTIPROCESSORS < units * jobs <= _MOST_SORTED_JOBS
    return Order(section, counted, paired, splits=splits, heads_inner=heads_inner, sorted_jobs=jobs * sorts)


def _reach(rows: int, columns: int, tile: int, offset: int, before: int | None, after: int | None) -> np.ndarray:
    """How many columns each tile of rows can see."""
    first = np.arange(0, rows, tile) + offset
    before, after = (MAX_WINDOW if side is None else side for side in (before, after))
    return np.maximum(np.clip(first + tile + after, 0, columns) - np.clip(first - before, 0, columns), 0)


def _makespan(costs: np.ndarray, units: int, section: int) -> float:
    """The busiest block's share of unpaired jobs, when every unit has tiles of these costs."""
    members = np.diff([*range(0, units, section), units])
    jobs = np.concatenate([np.repeat(costs[:: (-1) ** after], n) for after, n in enumerate(members[::-1])][::-1])
    rounds = np.pad(jobs, (0, -len(jobs) % MULTIPROCESSORS)).reshape(-1, MULTIPROCESSORS)
    return float((rounds[::2].sum(0) + rounds[1::2, ::-1].sum(0)).max())


def _paired_makespan(costs: np.ndarray, units: int) -> float:
    return ceil_div(units * ceil_div(len(costs), 2), MULTIPROCESSORS) * float((costs + costs[::-1]).max())
