"""In which order the Hopper kernels take their work: the settings of kernels/sm90/schedule.cuh.

Any order gives the right result, so the sizes here may be guesses: partitioning and traced lengths change them later.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxflash.backends.cuda import headers
from jaxflash.backends.cuda.common import Sizes, ceil_div
from jaxflash.backends.cuda.sm90 import makespan
from jaxflash.backends.cuda.sm90.makespan import FREE_BY_CUT, MULTIPROCESSORS
from jaxflash.backends.cuda.sm90.tiles import BIAS_QUERIES, KeyTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import Operands, Spec

COUNTER_BYTES = headers.constant("kCounterBytes")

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
_SHARED_TILE_COST = 6
_SHARED_BIAS_TILE_COST = 8
_SHARING_COST = 4  # of clearing and rounding the shared sums
_SHOWN_BY_A_MASK = 1 / 8  # of the steps: a guess that keeps short tiles from being shared
_LEAST_GAIN = 0.02  # beside a collective, for which a tail of its own is worth having
_FEW_UNITS = 12  # up to which unpaired blocks share enough of what they read


class Tail(NamedTuple):
    """The key kernel's last jobs, which are each dealt out in `shares`."""

    shared_jobs: int = 0
    shares: int = 1


class Order(NamedTuple):
    section: int  # units that are worked on together
    batch_inner: bool = False
    # The rest concerns the key kernel.
    paired: bool = False
    alternates: bool = False
    heads_inner: bool = False
    tails: tuple[Tail, ...] = ()  # for each of `FREE_BY_CUT`
    room: int = 0  # for how many shared jobs each unit brings scratch
    sorted_jobs: int = 0  # of each batch entry and KV head, if a kernel first sorts them by length


def local_units(spec: Spec, sizes: Sizes) -> int:
    """The batch entries times KV heads that one device is likely to get."""
    return max(1, sizes.batch * sizes.kv_heads // spec.devices)


def _is_irregular(spec: Spec, operands: Operands) -> bool:
    arrays = (operands.query_lengths, operands.key_lengths, operands.offsets, operands.query_segments, operands.mask)
    return spec.mask_mod is not None or any(array is not None for array in arrays)


def _shares_bias_across_batch(operands: Operands, traits: Traits, sizes: Sizes) -> bool:
    """Whether the batch's entries should use each tile of a bias together. A small one stays in L2 anyway."""
    if operands.bias is None or not traits.stages_bias or 2 * operands.bias.size <= _L2_BUDGET // 2:
        return False
    return int(np.prod(operands.bias.shape[:-3])) < sizes.batch


def query_major(spec: Spec, operands: Operands, traits: Traits, tiles: QueryTiles) -> Order:
    sizes = Sizes.of(spec, operands)
    packs = sizes.group // traits.packed_heads
    if _shares_bias_across_batch(operands, traits, sizes):
        return Order(sizes.batch, batch_inner=True)
    if traits.window is not None:
        return Order(sizes.kv_heads * packs)
    section = packs * max(1, _L2_BUDGET // (sizes.keys * (sizes.head_size + sizes.value_size) * 2))
    tokens, units = tiles.consumers * traits.tokens, local_units(spec, sizes) * packs
    if _is_irregular(spec, operands) or units * ceil_div(sizes.queries, tokens) > _MOST_SIMULATED_JOBS:
        return Order(section)

    reach = makespan.reach(sizes.queries, sizes.keys, tokens, spec.offset, spec.left, spec.right)
    costs = reach[::-1] / 64 + _TILE_COST
    candidates = sorted({min(section * halves // 2, units) for halves in (2, 3, 4, 5, 6, 8)})
    spans = [makespan.drawn(makespan.in_sections(costs, units, candidate)) for candidate in candidates]
    return Order(next(one for one, span in zip(candidates, spans, strict=True) if span <= 1.015 * min(spans)))


def key_steps(spec: Spec, sizes: Sizes, tiles: KeyTiles) -> np.ndarray:
    """How many steps of 64 queries each tile of keys takes."""
    reach = makespan.reach(sizes.keys, sizes.queries, tiles.keys, -spec.offset, spec.right, spec.left)
    return np.ceil(reach / 64) * sizes.group


def key_jobs(steps: np.ndarray, units: int, section: int, paired: bool, tail: Tail) -> np.ndarray:
    """The cost of each job or share that the key kernel's blocks draw."""
    if paired:
        mirrored = np.where(np.arange(len(steps)) < len(steps) // 2, steps[::-1], 0)
        steps = (steps + mirrored)[: ceil_div(len(steps), 2)]
    whole, shared = np.split(makespan.in_sections(steps, units, section), [units * len(steps) - tail.shared_jobs])
    shares = np.repeat(shared / tail.shares + (1 + paired) * _SHARED_TILE_COST, tail.shares)
    return np.concatenate([whole + (1 + paired) * _TILE_COST, shares])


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

    @functools.cache
    def span(paired: bool, tail: Tail, blocks: int = MULTIPROCESSORS) -> float:
        jobs = key_jobs(steps, units, section(paired), paired, tail)
        return makespan.drawn(jobs, blocks) + _SHARING_COST * (tail.shared_jobs > 0)

    def job_count(paired: bool) -> int:
        return units * ceil_div(len(steps), 1 + paired)

    def best_tail(paired: bool, blocks: int = MULTIPROCESSORS) -> Tail:
        jobs = job_count(paired)
        # Sorting puts the short jobs last, so where lengths depend on the data all jobs are shared or none is.
        wholes = {0} if is_irregular else {jobs // blocks * blocks} - {jobs}
        if can_pair and jobs <= _MOST_CUT_ROUNDS * MULTIPROCESSORS:
            wholes.add(0)  # the longest tile may outlast all the rest
        tails = [Tail(), *(Tail(jobs - whole, shares) for whole in sorted(wholes) for shares in _SHARES)]
        return min(tails, key=lambda tail: span(paired, tail, blocks))

    def cost(paired: bool) -> float:
        slowing = 1.0
        # Unpaired, a round takes a few tiles of every unit, so with many units few blocks share what they read. That
        # costs most where wide rows of dQ are summed in L2.
        if can_pair and not paired and units * unit_bytes > 2 * _L2_BUDGET:
            weight = 1 / 6 if traits.size == 64 else 1 if tiles.sums_queries else 1 / 3
            slowing *= 1 + min(max(units - _FEW_UNITS, 0) / 100, 0.3) * weight
            slowing *= 1 + 0.2 * max(units * unit_bytes / _MOST_UNPAIRED_BYTES - 1, 0) * tiles.sums_queries
        return span(paired, best_tail(paired)) * slowing

    def tail_beside_a_collective(paired: bool, usual: Tail, blocks: int) -> Tail:
        # A free card too clears and visits the sums of every tail.
        is_cheap = usual.shared_jobs or _LEAST_GAIN * span(paired, usual) * traits.size / 128 > _SHARING_COST
        if spec.reproducible or not is_cheap:  # the tail decides the order of the sums
            return usual
        own = best_tail(paired, blocks)
        if job_count(paired) - own.shared_jobs < MULTIPROCESSORS:  # the blocks are counted after their first jobs
            return usual
        return own if span(paired, own, blocks) < (1 - _LEAST_GAIN) * span(paired, usual, blocks) else usual

    paired, tails = can_pair, (Tail(),) * len(FREE_BY_CUT)
    if units * len(steps) < (1 + can_pair) * _MOST_SHARED_ROUNDS * MULTIPROCESSORS:
        paired = min(sorted({False, can_pair}), key=cost)
        usual = best_tail(paired)
        tails = tuple(tail_beside_a_collective(paired, usual, blocks) for blocks in FREE_BY_CUT)
    # Tiles that are not on the same queries are a few apart, which is a few steps only within one head.
    slides = spec.left is not None and spec.right is not None and spec.left + spec.right < 0.75 * sizes.queries
    # A long job that is drawn late leaves the card idle, unless there are many rounds.
    sorts = is_irregular and long_walks and MULTIPROCESSORS < units * len(steps) * tails[0].shares <= _MOST_SORTED_JOBS
    return Order(
        section(paired),
        batch_inner=batch_inner,
        paired=paired,
        alternates=can_pair,
        heads_inner=long_walks and (can_pair or is_irregular) and not slides and not batch_inner,
        tails=tails,
        room=ceil_div(max(tail.shared_jobs for tail in tails), units),
        sorted_jobs=len(steps) * (sorts and not batch_inner),
    )


def bias_shares(spec: Spec, operands: Operands, keys: int) -> tuple[int, int]:
    """How many blocks share a tile of the bias's gradient, and for how many sums each unit then brings scratch."""
    assert operands.bias is not None
    sizes, planes = Sizes.of(spec, operands), int(np.prod(operands.bias.shape[:-2]))
    tiles = planes * ceil_div(sizes.queries, BIAS_QUERIES) * ceil_div(sizes.keys, keys)
    sharers = ceil_div(local_units(spec, sizes) * sizes.group, planes)

    def cost(shares: int) -> float:
        job = ceil_div(sharers, shares) + (_SHARED_BIAS_TILE_COST if shares > 1 else _TILE_COST)
        return ceil_div(tiles * shares, MULTIPROCESSORS) * job

    shares = min(range(1, max(1, _MOST_BIAS_SUMS // tiles) + 1), key=cost)
    return shares, ceil_div(tiles * shares, local_units(spec, sizes)) if shares > 1 else 0
