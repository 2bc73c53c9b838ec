"""In which order the Hopper kernels take their work: the settings of kernels/sm90/schedule.cuh.

Any order gives the right result, so the sizes here may be guesses: partitioning and traced lengths change them later.
"""

from typing import NamedTuple

import numpy as np

from jaxflash.backends.cuda.common import Sizes, ceil_div
from jaxflash.backends.cuda.sm90 import makespan
from jaxflash.backends.cuda.sm90.makespan import MULTIPROCESSORS
from jaxflash.backends.cuda.sm90.tiles import BIAS_QUERIES, KeyTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import MAX_WINDOW, Operands, Spec

_L2_BUDGET = 16 * 2**20
_MOST_UNPAIRED_BYTES = 512 * 2**20  # of all units. With more, blocks drift further apart than L2 reaches
_ALL_UNITS = 2**30
_MOST_SIMULATED_JOBS = 2**17
_MOST_SORTED_JOBS = 2**14

_MOST_SHARED_ROUNDS = 20  # with more, the last round hardly matters
_MOST_CUT_ROUNDS = 2  # with more, sharing every job takes too much scratch
_MOST_BIAS_SUMS = 4 * MULTIPROCESSORS
_SHARES = (2, 3, 4, 6, 8, 12, 16)

# What starting and finishing a tile costs, in steps of 64 columns: alone, and when its sums are shared.
_TILE_COST = 2
_SHARED_TILE_COST = 8
_SHARING_COST = 4  # of clearing and rounding the shared sums
_SHOWN_BY_A_MASK = 1 / 8  # of the steps: a guess that keeps short tiles from being shared
_KEY_STEP_COST = 1.7  # in steps of the forward kernel
_LEAST_COUNTED_STEPS = 256  # of a forward block with heads of 128, beside which clearing the counter is lost
_COLLECTIVE_WEIGHT = 0.2  # of the time beside a collective, against that on a free card


class Order(NamedTuple):
    section: int  # units that are worked on together
    counted: bool = False  # whether blocks draw their jobs from a counter
    batch_inner: bool = False
    # The rest concerns the key kernel.
    paired: bool = False
    alternates: bool = False
    heads_inner: bool = False
    shared_jobs: int = 0  # the last ones, which are each dealt out in `shares`
    shares: int = 1
    room: int = 0  # for how many shared jobs each unit brings scratch
    sorted_jobs: int = 0  # of each batch entry and KV head, if a kernel first sorts them by length


class Sharing(NamedTuple):
    """One way to cut up the key kernel's work."""

    paired: bool
    shared_jobs: int = 0
    shares: int = 1


def local_units(spec: Spec, sizes: Sizes) -> int:
    """The batch entries times KV heads that one device is likely to get."""
    return max(1, sizes.batch * sizes.kv_heads // spec.devices)


def _is_irregular(spec: Spec, operands: Operands) -> bool:
    arrays = (operands.query_lengths, operands.key_lengths, operands.offsets, operands.query_segments, operands.mask)
    return spec.mask_mod is not None or any(array is not None for array in arrays)


def _is_long(steps: float, traits: Traits) -> bool:
    return steps * traits.size / 128 > _LEAST_COUNTED_STEPS * MULTIPROCESSORS


def _shares_bias_across_batch(operands: Operands, traits: Traits, sizes: Sizes) -> bool:
    """Whether the batch's entries should use each tile of a bias together. A small one stays in L2 anyway."""
    if operands.bias is None or not traits.stages_bias or 2 * operands.bias.size <= _L2_BUDGET // 2:
        return False
    return int(np.prod(operands.bias.shape[:-3])) < sizes.batch


def query_major(spec: Spec, operands: Operands, traits: Traits, tiles: QueryTiles) -> Order:
    sizes, counted = Sizes.of(spec, operands), _is_irregular(spec, operands)
    packs = sizes.group // traits.packed_heads
    if _shares_bias_across_batch(operands, traits, sizes):
        return Order(sizes.batch, counted, batch_inner=True)
    if traits.window is not None:
        return Order(sizes.kv_heads * packs, counted)
    section = packs * max(1, _L2_BUDGET // (sizes.keys * (sizes.head_size + sizes.value_size) * 2))
    if counted:
        return Order(section, counted)

    tokens = tiles.consumers * traits.tokens
    costs = _reach(sizes.queries, sizes.keys, tokens, spec.offset, spec.left, spec.right)[::-1] / 64 + _TILE_COST
    units = local_units(spec, sizes) * packs
    is_long = _is_long(units * float(costs.sum()), traits)
    if units * len(costs) > _MOST_SIMULATED_JOBS:
        return Order(section, counted=True)

    def span(section: int) -> float:
        jobs = makespan.in_sections(costs, units, section, alternating=not is_long)
        return makespan.drawn(jobs) if is_long else makespan.dealt(jobs)

    candidates = sorted({min(section * halves // 2, units) for halves in (2, 3, 4, 5, 6, 8)})
    spans = [span(candidate) for candidate in candidates]
    return Order(next(one for one, span in zip(candidates, spans, strict=True) if span <= 1.015 * min(spans)), is_long)


def key_steps(spec: Spec, sizes: Sizes, tiles: KeyTiles) -> np.ndarray:
    """How many steps of 64 queries each tile of keys takes."""
    reach = _reach(sizes.keys, sizes.queries, tiles.keys, -spec.offset, spec.right, spec.left)
    return np.ceil(reach / 64) * sizes.group


def key_jobs(steps: np.ndarray, units: int, section: int, sharing: Sharing) -> np.ndarray:
    """The cost of each job or share that the key kernel's blocks draw."""
    if sharing.paired:
        mirrored = np.where(np.arange(len(steps)) < len(steps) // 2, steps[::-1], 0)
        steps = (steps + mirrored)[: ceil_div(len(steps), 2)]
    whole, shared = np.split(makespan.in_sections(steps, units, section), [units * len(steps) - sharing.shared_jobs])
    tiles = 1 + sharing.paired
    shares = np.repeat(shared / sharing.shares + tiles * _SHARED_TILE_COST, sharing.shares)
    return np.concatenate([whole + tiles * _TILE_COST, shares])


def key_major(spec: Spec, operands: Operands, traits: Traits, tiles: KeyTiles) -> Order:
    sizes, is_irregular = Sizes.of(spec, operands), _is_irregular(spec, operands)
    steps, units = key_steps(spec, sizes, tiles), local_units(spec, sizes)
    if spec.mask_mod is not None or operands.query_segments is not None:
        steps = np.ceil(steps * _SHOWN_BY_A_MASK)
    unit_bytes = sizes.group * sizes.queries * (sizes.head_size * (2 + 4 * tiles.sums_queries) + sizes.value_size * 2)
    long_walks = traits.window is None
    can_pair = long_walks and not is_irregular and steps[0] > 2 * steps[-1]
    batch_inner = _shares_bias_across_batch(operands, traits, sizes)

    def section(paired: bool) -> int:
        if batch_inner:
            return sizes.batch
        if can_pair and not paired:
            return _ALL_UNITS
        return max(1, _L2_BUDGET // unit_bytes) if long_walks else sizes.kv_heads

    counted = is_irregular or _is_long(units * float(steps.sum()) * _KEY_STEP_COST, traits)

    def cost(sharing: Sharing) -> float:
        jobs = key_jobs(steps, units, section(sharing.paired), sharing)
        span = makespan.drawn(jobs) if counted else makespan.dealt(jobs)
        if counted:
            span += _COLLECTIVE_WEIGHT * (makespan.drawn_beside_a_collective(jobs) - span)
        # Unpaired, a round takes a few tiles of every unit, so with many units few blocks share what they read. That
        # costs most where wide rows of dQ are summed in L2.
        if can_pair and not sharing.paired and units * unit_bytes > 2 * _L2_BUDGET:
            weight = 1 / 6 if traits.size == 64 else 1 if tiles.sums_queries else 1 / 3
            span *= 1 + min(max(units - 12, 0) / 100, 0.3) * weight
            span *= 1 + 0.2 * max(units * unit_bytes / _MOST_UNPAIRED_BYTES - 1, 0) * tiles.sums_queries
        return span + _SHARING_COST * (sharing.shared_jobs > 0)

    def ways(paired: bool) -> list[Sharing]:
        jobs = units * ceil_div(len(steps), 1 + paired)
        # Sorting puts the short jobs last, so where lengths depend on the data all jobs are shared or none is.
        wholes = {0} if is_irregular else makespan.full_rounds(jobs) - {jobs}
        if can_pair and jobs <= _MOST_CUT_ROUNDS * MULTIPROCESSORS:
            wholes.add(0)  # the longest tile may outlast all the rest
        return [Sharing(paired), *(Sharing(paired, jobs - whole, n) for whole in sorted(wholes) for n in _SHARES)]

    chosen = Sharing(can_pair)
    if units * len(steps) < (1 + can_pair) * _MOST_SHARED_ROUNDS * MULTIPROCESSORS:
        chosen = min((way for paired in sorted({False, can_pair}) for way in ways(paired)), key=cost)
    # Tiles that are not on the same queries are a few apart, which is a few steps only within one head.
    slides = spec.left is not None and spec.right is not None and spec.left + spec.right < 0.75 * sizes.queries
    # A long job that is drawn late leaves the card idle, unless there are many rounds.
    sorts = is_irregular and long_walks and MULTIPROCESSORS < units * len(steps) * chosen.shares <= _MOST_SORTED_JOBS
    return Order(
        section(chosen.paired),
        counted,
        batch_inner=batch_inner,
        alternates=can_pair,
        heads_inner=long_walks and (can_pair or is_irregular) and not slides and not batch_inner,
        room=ceil_div(chosen.shared_jobs, units),
        sorted_jobs=len(steps) * (sorts and not batch_inner),
        **chosen._asdict(),
    )


def bias_shares(spec: Spec, operands: Operands, keys: int) -> tuple[int, int]:
    """How many blocks share a tile of the bias's gradient, and for how many sums each unit then brings scratch."""
    assert operands.bias is not None
    sizes, planes = Sizes.of(spec, operands), int(np.prod(operands.bias.shape[:-2]))
    tiles = planes * ceil_div(sizes.queries, BIAS_QUERIES) * ceil_div(sizes.keys, keys)
    sharers = ceil_div(local_units(spec, sizes) * sizes.group, planes)

    def cost(shares: int) -> float:
        job = ceil_div(sharers, shares) + (_SHARED_TILE_COST if shares > 1 else _TILE_COST)
        return ceil_div(tiles * shares, MULTIPROCESSORS) * job

    shares = min(range(1, max(1, _MOST_BIAS_SUMS // tiles) + 1), key=cost)
    return shares, ceil_div(tiles * shares, local_units(spec, sizes)) if shares > 1 else 0


def _reach(rows: int, columns: int, tile: int, offset: int, before: int | None, after: int | None) -> np.ndarray:
    """How many columns each tile of rows can see."""
    first = np.arange(0, rows, tile) + offset
    before, after = (MAX_WINDOW if side is None else side for side in (before, after))
    return np.maximum(np.clip(first + tile + after, 0, columns) - np.clip(first - before, 0, columns), 0)
