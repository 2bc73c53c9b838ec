"""The arrays that have an element for each query and key. Operands here have one batch axis.

`rows` numbers the queries to build them for. They are all of the call's, or a strip of them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.ascend import visibility
from jaxflash.core import dropout
from jaxflash.core.spec import Operands, Spec

# A strip has about this many pairs, but enough queries to be worth another pass over the keys.
STRIP_PAIRS = 2**26
LEAST_STRIP_QUERIES = 128


def strip_queries(operands: Operands) -> int:
    """For how many queries at a time to build these arrays."""
    batch, queries, heads, _ = operands.query.shape
    per_head = operands.mask is not None and operands.mask.shape[1] > 1
    per_head |= any(array is not None for array in (operands.bias, operands.alibi_slopes, operands.dropout_seeds))
    pairs_per_query = batch * (heads if per_head else 1) * operands.key.shape[1]
    return min(queries, max(STRIP_PAIRS // pairs_per_query // LEAST_STRIP_QUERIES, 1) * LEAST_STRIP_QUERIES)


def visible(spec: Spec, operands: Operands, rows: jax.Array) -> jax.Array:
    """Which pairs every option but the bias leaves visible, as `[b, n, rows, S]`."""
    keys = jnp.arange(operands.key.shape[1])
    first, end = visibility.key_ranges(spec, operands, rows)
    result = (first[..., None] <= keys) & (keys < end[..., None])
    if operands.query_segments is not None and operands.key_segments is not None:
        ids = visibility.at_rows(operands.query_segments, rows, 1)[..., None]
        result &= (ids == operands.key_segments[:, None]) & (ids >= 0)
    return result[:, None] if operands.mask is None else result[:, None] & visibility.at_rows(operands.mask, rows, 2)


def unhidden(spec: Spec, operands: Operands, rows: jax.Array) -> jax.Array:
    """Like `visible`, but without the pairs whose bias is -inf."""
    result = visible(spec, operands, rows)
    return result if operands.bias is None else result & (visibility.at_rows(operands.bias, rows, 2) != -jnp.inf)


def as_mask(is_visible: jax.Array, operands: Operands) -> jax.Array:
    """The operators' mask, where 1 hides. One that differs between heads needs the whole batch axis."""
    batch = operands.query.shape[0] if is_visible.shape[1] > 1 else is_visible.shape[0]
    return jnp.broadcast_to(~is_visible, (batch, *is_visible.shape[1:]))


def rows_with_keys(spec: Spec, operands: Operands, rows: jax.Array) -> jax.Array:
    """Which queries see any key, as an array that broadcasts to `[B, rows, N]`."""
    if operands.bias is not None or visibility.is_irregular(operands):
        return unhidden(spec, operands, rows).any(-1).mT
    first, end = visibility.key_ranges(spec, operands, rows)
    return (first < end)[..., None]


def pse(spec: Spec, operands: Operands, rows: jax.Array, dtype: Any) -> jax.Array:
    """The bias plus ALiBi, as `[b, N, rows or 1, S]`, clear of the values that the operators cannot take.

    They hide keys behind the lowest float32, and an online softmax makes NaN of -inf. So -inf moves to the lowest
    number that is left, and the finite values beside it stay above that.
    """
    heads, keys = operands.query.shape[2], operands.key.shape[1]
    terms = jnp.zeros((), dtype) if operands.bias is None else visibility.at_rows(operands.bias, rows, 2).astype(dtype)
    if operands.alibi_slopes is not None:
        distances = jnp.abs(visibility.positions(spec, operands, rows)[:, None, :, None] - jnp.arange(keys))
        terms -= operands.alibi_slopes[..., None, None] * distances.astype(dtype)

    lowest, zero = np.array(jnp.finfo(dtype).min, dtype), np.array(0, dtype)
    hidden = np.nextafter(lowest, zero) if dtype == jnp.float32 else lowest
    is_hidden, floor = terms == -jnp.inf, jnp.asarray(np.nextafter(hidden, zero))
    if dtype != jnp.float32:
        floor = jnp.where(is_hidden.any(-1, keepdims=True), floor, lowest)
    terms = jnp.where(is_hidden, hidden, jnp.maximum(terms, floor))

    # Padding may hold NaN.
    if operands.key_lengths is not None:
        terms = jnp.where(jnp.arange(keys) < operands.key_lengths[:, None, None, None], terms, 0)
    if operands.query_lengths is not None:
        each_row = rows[:, None] if terms.shape[2] > 1 else rows[0]
        terms = jnp.where(each_row < operands.query_lengths[:, None, None, None], terms, 0)
    return jnp.broadcast_to(terms, (terms.shape[0], heads, terms.shape[2], keys))


def dropout_bits(spec: Spec, seeds: jax.Array, rows: jax.Array, keys: int) -> jax.Array:
    """One bit for each pair of `[B, N, rows, S]`, set if it is kept, with the padding that torch_npu adds."""
    words = tuple(seeds[..., word, None, None] for word in range(4))
    i, j = rows.astype(jnp.uint32)[:, None], jnp.arange(keys, dtype=jnp.uint32)
    kept = dropout.keeps(words, i, j, spec.dropout_rate).ravel()
    return jnp.packbits(jnp.pad(kept, (0, -kept.size % 128 + 256)), bitorder="little")
