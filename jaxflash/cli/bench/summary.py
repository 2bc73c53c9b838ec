"""Sums up the rows of a random draw: jaxflash's lowest speed-up, and the geometric mean."""

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from jaxflash.cli.bench.contenders import PEERS
from jaxflash.cli.bench.measuring import Row

FASTEST = "the fastest peer"


class Summary(NamedTuple):
    draw: str
    passes: str
    over: str  # a peer, or whichever is fastest in each row
    rows: int
    lowest: float
    lowest_case: str
    geometric_mean: float


def summarize(rows: Sequence[Row]) -> list[Summary]:
    groups: dict[tuple[str, str, str], dict[str, float]] = collections.defaultdict(dict)
    for row in rows:
        speedups = {name: ratio for name in row.measurements if name in PEERS and (ratio := row.speedup(name))}
        if row.case.draw and speedups:
            for over, ratio in ({FASTEST: min(speedups.values())} | speedups).items():
                groups[row.case.draw, row.passes, over][row.case.name] = ratio
    summaries = []
    for group, ratios in groups.items():
        lowest = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        summaries.append(Summary(*group, len(ratios), ratios[lowest], lowest, mean))
    return summaries
