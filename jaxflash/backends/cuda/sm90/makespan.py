"""How long the busiest block of a persistent kernel works, given its jobs' costs. Needs no GPU."""

import heapq

import numpy as np

MULTIPROCESSORS = 132
# What is left of them beside a collective.
_FEWER = (124, 116)


def in_sections(costs: np.ndarray, units: int, section: int, alternating: bool = False) -> np.ndarray:
    """All jobs in the order of kernels/sm90/schedule.cuh, when every unit has jobs of these costs."""
    members = np.diff([*range(0, units, section), units])
    parts = [np.repeat(costs[:: -1 if alternating and after % 2 else 1], n) for after, n in enumerate(members[::-1])]
    return np.concatenate(parts[::-1])


def dealt(jobs: np.ndarray) -> float:
    """When the jobs are dealt out ahead of time, back and forth over the blocks."""
    rounds = np.pad(jobs, (0, -len(jobs) % MULTIPROCESSORS)).reshape(-1, MULTIPROCESSORS)
    return float((rounds[::2].sum(0) + rounds[1::2, ::-1].sum(0)).max())


def drawn(jobs: np.ndarray, blocks: int = MULTIPROCESSORS) -> float:
    """When each block draws the next job as it finishes one."""
    ends = [0.0] * blocks
    for cost in jobs.tolist():
        heapq.heapreplace(ends, ends[0] + cost)
    return max(ends)


def drawn_beside_a_collective(jobs: np.ndarray) -> float:
    """The same on fewer multiprocessors, less the slowing that is in proportion."""
    return max(drawn(jobs, blocks) * blocks / MULTIPROCESSORS for blocks in _FEWER)


def full_rounds(jobs: int) -> set[int]:
    """How many of so many equal jobs make whole rounds, with or without a collective."""
    return {jobs // MULTIPROCESSORS * blocks for blocks in (MULTIPROCESSORS, min(_FEWER))}
