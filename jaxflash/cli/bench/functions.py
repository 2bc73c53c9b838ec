"""The `score_mod` and `mask_mod` of the benchmark's rows, written once for NumPy, JAX and PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxflash.cli.bench.cases import Case

TABLE_REACH = 128  # the distances that have an entry of their own in the relative table
_IMAGE_SIDE, _WINDOW_SIDE = 128, 13


def _neighbours(xp: Any, query: Any, key: Any) -> Any:
    def is_near(centre: Any, other: Any) -> Any:
        first = xp.clip(centre - _WINDOW_SIDE // 2, 0, _IMAGE_SIDE - _WINDOW_SIDE)
        return (first <= other) & (other < first + _WINDOW_SIDE)

    return is_near(query // _IMAGE_SIDE, key // _IMAGE_SIDE) & is_near(query % _IMAGE_SIDE, key % _IMAGE_SIDE)


# Each takes the array library and the two tokens.
MASKS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "causal": lambda xp, query, key: key <= query,
    "prefix": lambda xp, query, key: (key <= query) | (key < 1500),
    "chunks": lambda xp, query, key: (key <= query) & (query // 2048 == key // 2048),
    "neighbours": _neighbours,
}


def mask_mod(case: Case, xp: Any) -> Callable[..., Any] | None:
    mask = MASKS.get(case.mask_mod or "")
    return None if mask is None else lambda batch, head, query, key: mask(xp, query, key)


def score_mod(case: Case, xp: Any, slopes: Any, table: Any) -> Callable[..., Any] | None:
    def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score - slopes[head] * abs(query - key)

    def relative(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score + table[head, xp.clip(key - query, -TABLE_REACH, TABLE_REACH) + TABLE_REACH]

    return {None: None, "alibi": alibi, "table": relative}[case.score_mod]


@functools.cache
def keys_seen(case: Case) -> np.ndarray:
    """How many keys the case's `mask_mod` shows each query."""
    mask, tokens = MASKS[case.mask_mod or ""], np.arange(case.tokens, dtype=np.int32)
    parts = np.array_split(tokens, -(-case.tokens // 256))
    return np.concatenate([np.count_nonzero(mask(np, part[:, None], tokens), axis=1) for part in parts])
