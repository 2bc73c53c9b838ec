"""Says in the operators' terms which keys a query sees. Operands here have one batch axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.ascend.operators import BAND, BOTTOM_RIGHT_CAUSAL, TOP_LEFT_CAUSAL
from jaxflash.core.spec import Operands, Spec, total_offsets, window_sides

# Fields of `operators.Scalars`. Without any, every key is visible that a dense mask does not hide.
Sparsity = dict[str, Any]


def has_window(spec: Spec) -> bool:
    return spec.left is not None or spec.right is not None


def has_lengths(operands: Operands) -> bool:
    return operands.query_lengths is not None or operands.key_lengths is not None


def has_traced_window(operands: Operands) -> bool:
    return operands.left_sides is not None or operands.right_sides is not None


def is_irregular(operands: Operands) -> bool:
    """Whether only a dense mask can say what is visible."""
    return operands.mask is not None or operands.query_segments is not None or has_traced_window(operands)


def is_static(operands: Operands) -> bool:
    """Whether the window alone says what is visible."""
    return not (is_irregular(operands) or has_lengths(operands) or operands.offsets is not None)


def is_top_left_causal(spec: Spec, keys_before: int) -> bool:
    """`keys_before` is how far the window would have to reach back to hide nothing."""
    reaches_back = spec.left is None or spec.left - spec.offset >= keys_before
    return reaches_back and spec.right is not None and spec.right + spec.offset == 0


def band(spec: Spec, queries: int, keys: int, shift: int = 0) -> Sparsity:
    """The window of queries that sit `shift` places after those aligned bottom-right."""
    before = keys if spec.left is None else min(spec.left - shift, keys)
    after = queries if spec.right is None else min(spec.right + shift, queries)
    if after == 0 and before >= keys - 1:
        return {"sparse_mode": BOTTOM_RIGHT_CAUSAL}
    return {"sparse_mode": BAND, "pre_tokens": before, "next_tokens": after}


def static_sparsity(spec: Spec, queries: int, keys: int) -> Sparsity | None:
    """The sparse mode for a window at a static offset, or None if it needs a dense mask."""
    first, last = _static_ranges(spec, queries, keys)
    if first[-1] == 0 and last[0] == keys - 1:
        return {}
    if is_top_left_causal(spec, queries - 1):
        return {"sparse_mode": TOP_LEFT_CAUSAL}
    sparsity = band(spec, queries, keys, spec.offset - (keys - queries))
    # The operators document negative sides only down to these bounds, and only for bands that meet the matrix.
    in_bounds = sparsity.get("pre_tokens", 0) > -queries and sparsity.get("next_tokens", 0) > -keys
    return sparsity if in_bounds and (first <= last).any() else None


def has_gradient(sparsity: Sparsity) -> bool:
    """The backward operators refuse a band of one key."""
    return sparsity.get("sparse_mode") != BAND or sparsity["pre_tokens"] + sparsity["next_tokens"] > 0


def all_rows_see(spec: Spec, operands: Operands) -> bool:
    """Whether it is known while tracing that every query has a key, unless the bias hides them all."""
    first, last = _static_ranges(spec, operands.query.shape[1], operands.key.shape[1])
    return is_static(operands) and bool((first <= last).all())


def _static_ranges(spec: Spec, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(queries) + spec.offset
    first = np.zeros(queries, int) if spec.left is None else np.maximum(positions - spec.left, 0)
    last = np.full(queries, keys - 1) if spec.right is None else np.minimum(positions + spec.right, keys - 1)
    return first, last


def at_rows(array: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    """The part of an array that belongs to some queries, which are all of them if they are as many."""
    return array if array.shape[axis] in (1, len(rows)) else jnp.take(array, rows, axis, mode="clip")


def positions(spec: Spec, operands: Operands, rows: jax.Array) -> jax.Array:
    """Where some queries sit among the keys, as `[b, rows]`."""
    if operands.offsets is None:
        return rows[None] + spec.offset
    return rows + total_offsets(spec, at_rows(operands.offsets, rows, 1))


def key_ranges(spec: Spec, operands: Operands, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first key that the window and the lengths leave some queries, and the one after the last, as `[b, rows]`."""
    position, keys = positions(spec, operands, rows), operands.key.shape[1]
    left, right = window_sides(spec, operands, 1)
    first = jnp.zeros_like(position) if left is None else jnp.clip(position - left, 0, keys)
    end = jnp.full_like(position, keys) if right is None else jnp.clip(position + right + 1, 0, keys)
    if operands.key_lengths is not None:
        end = jnp.minimum(end, operands.key_lengths[:, None])
    if operands.query_lengths is not None:
        end = jnp.where(rows < operands.query_lengths[:, None], end, 0)
    return first, end


def clamped(lengths: jax.Array | None, batch: int, tokens: int) -> jax.Array:
    return jnp.full(batch, tokens, jnp.int32) if lengths is None else jnp.clip(lengths, 0, tokens)


def within(lengths: jax.Array | None, tokens: int) -> jax.Array:
    """Which tokens `[B or 1, tokens]` are not padding."""
    return jnp.ones((1, tokens), bool) if lengths is None else jnp.arange(tokens) < lengths[:, None]


def without_padding(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeros `[B, tokens, N, size]` beyond the lengths, where it may hold NaN that a zero weight would not cancel."""
    return array if lengths is None else jnp.where(within(lengths, array.shape[1])[..., None, None], array, 0)
