"""The dropout pattern, which every kernel repeats bit for bit.

A head's seeds are four uint32 words: two random ones, then the indices of its first query and first key, which are
zero except in ring attention. Hashing each (query, key) pair alone makes the pattern independent of tiling.
"""

import jax
import numpy as np


def threshold(rate: float) -> int:
    """A pair is kept when its 32 random bits are at least this."""
    return min(round(rate * 2**32), 2**32 - 1)


def _mix(x: jax.Array) -> jax.Array:
    # The constants are those of Chris Wellons' lowbias32 integer hash.
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def keeps(seeds: tuple[jax.Array, ...], i: jax.Array, j: jax.Array, rate: float) -> jax.Array:
    """Whether query `i` keeps key `j`. The four seed words and both indices are uint32, and broadcast together."""
    query_seed, key_seed, first_query, first_key = seeds
    bits = _mix(_mix((i + first_query) ^ query_seed) + _mix((j + first_key) ^ key_seed))
    return bits >= np.uint32(threshold(rate))
