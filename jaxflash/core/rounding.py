"""Keeps a compiler from skipping the rounding of a score."""

import jax
import jax.numpy as jnp
import numpy as np

_TINY = float(np.finfo(np.float32).tiny)


def rounded(product: jax.Array, keeps_zero: bool = False) -> jax.Array:
    """A product that will not be fused with whatever is next added to it.

    Fused, `scale * dot - row_max` leaves the product's rounding error where the largest score should give zero: up to
    512 at 1e10, whose exponential overflows. This gives the compiler a harmless sum to fuse the product with instead.
    Only a `score_mod` could tell that sum from a zero, which is what `keeps_zero` is for.
    """
    return jnp.where(product == 0, product, product + _TINY) if keeps_zero else product + _TINY
