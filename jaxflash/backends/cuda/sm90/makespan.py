"""How long the busiest block of a persistent kernel works, given its jobs' costs. Needs no GPU."""

import heapq

import numpy as np

from jaxflash.backends.cuda import headers
from jaxflash.core.spec import MAX_WINDOW

MULTIPROCESSORS = 132
# What a collective may leave of them: see kernels/sm90/counters.cuh.
FREE_BY_CUT = [MULTIPROCESSORS - cut * headers.constant("kHeldPerCut") for cut in range(headers.constant("kCuts"))]


def reach(rows: int, columns: int, tile: int, offset: int, before: int | None, after: int | None) -> np.ndarray:
    """How many columns each tile of rows can see."""
    first = np.arange(0, rows, tile) + offset
    before, after = (MAX_WINDOW if side is None else side for side in (before, after))
    return np.maximum(np.clip(first + tile + after, 0, columns) - np.clip(first - before, 0, columns), 0)


def in_sections(costs: np.ndarray, units: int, section: int) -> np.ndarray:
    """All jobs in the order of kernels/sm90/schedule.cuh, when every unit has jobs of these costs."""
    return np.concatenate([np.repeat(costs, members) for members in np.diff([*range(0, units, section), units])])


def drawn(jobs: np.ndarray, blocks: int = MULTIPROCESSORS) -> float:
    """When each block draws the next job as it finishes one."""
    ends = [0.0] * blocks
    for cost in jobs.tolist():
        heapq.heapreplace(ends, ends[0] + cost)
    return max(ends)
