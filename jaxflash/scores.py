"""Ready functions for `score_mod`. Each is short, so that it can be copied and changed. Gradients reach the tables."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash.core import checks

__all__ = ["swin_table", "t5_buckets"]

Score = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def t5_buckets(table: ArrayLike, *, bidirectional: bool = True, max_distance: int = 128) -> Score:
    """T5's relative bias, from `table` `[buckets, heads]`. Its decoder is not `bidirectional`.

    Half of a direction's buckets hold one distance each, and the rest grow logarithmically up to `max_distance`.
    """
    weights = jnp.asarray(table)
    checks.rank("table", weights, 2, "[buckets, heads]")
    buckets = weights.shape[0] // (2 if bidirectional else 1)
    exact = buckets // 2
    if not 0 < exact < max_distance:
        raise ValueError(f"table must have from 2 to 2 * max_distance buckets for each direction, but has {buckets}")

    def score_mod(score: jax.Array, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        distance = abs(key - query) if bidirectional else jnp.maximum(query - key, 0)
        # Counting the buckets' starts is exact, where a logarithm's rounding would differ between devices.
        bucket = jnp.minimum(distance, exact) + (distance >= jnp.array(starts)).sum()
        return score + weights[bucket + (key - query > 0) * buckets * bidirectional, head]

    steps = buckets - exact
    starts = [math.ceil(exact * (max_distance / exact) ** (step / steps) - 1e-9) for step in range(1, steps)]
    return score_mod


def swin_table(table: ArrayLike, window: tuple[int, int]) -> Score:
    """Swin's relative bias in a window of `(height, width)` tokens, from `table` `[(2h - 1) * (2w - 1), heads]`."""
    weights, (height, width) = jnp.asarray(table), window
    checks.rank("table", weights, 2, "[(2 * height - 1) * (2 * width - 1), heads]")
    checks.shape("table", weights, ((2 * height - 1) * (2 * width - 1), weights.shape[1]), f"for the window {window}")

    def score_mod(score: jax.Array, batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        down, across = query // width - key // width, query % width - key % width
        return score + weights[(down + height - 1) * (2 * width - 1) + across + width - 1, head]

    return score_mod
