"""Says in the operators' terms which keys a query sees. Operands here have one batch axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.ascend.operators import BAND, BOTTOM_RIGHT_CAUSAL, TOP_LEFT_CAUSAL
from jaxflash.backends.reference import formula
from jaxflash.core.spec import Operands, Spec

# Fields of `operators.Scalars`. Without any, every key is visible that a dense mask does not hide.
Sparsity = dict[str, Any]


def has_window(spec: Spec) -> bool:
    return spec.left is not None or spec.right is not None


def has_lengths(operands: Operands) -> bool:
    return operands.query_lengths is not None or operands.key_lengths is not None


def is_irregular(operands: Operands) -> bool:
    """Whether only a dense mask can say what is visible."""
    return operands.mask is not None or operands.query_segments is not None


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
    first, last = _key_ranges(spec, queries, keys)
    if first[-1] == 0 and last[0] == keys - 1:
        return {}
    if is_top_left_causal(spec, queries - 1):
        return {"sparse_mode": TOP_LEFT_CAUSAL}
    sparsity = band(spec, queries, keys, spec.offset - (keys - queries))
    # The operators document negative sides only down to these bounds, and only for bands that meet the matrix.
    in_bounds = sparsity.get("pre_tokens", 0) > -queries and sparsity.get("next_tokens", 0) > -keys
    return sparsity if in_bounds and (first <= last).any() else None


def rows_in_window(spec: Spec, queries: int, keys: int) -> np.ndarray:
    """Which queries `[T]` see any key, for a window at a static offset."""
    first, last = _key_ranges(spec, queries, keys)
    return first <= last


def _key_ranges(spec: Spec, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(queries) + spec.offset
    first = np.zeros(queries, int) if spec.left is None else np.maximum(positions - spec.left, 0)
    last = np.full(queries, keys - 1) if spec.right is None else np.minimum(positions + spec.right, keys - 1)
    return first, last


def dense(spec: Spec, operands: Operands) -> jax.Array:
    """Which pairs are visible, as `[1, 1, T, S]`, `[B, 1, T, S]` or `[B, N, T, S]`: the shapes that masks may have."""
    batch, queries, _, _ = operands.query.shape
    per_head = operands.mask is not None and operands.mask.shape[1] > 1
    is_shared = is_static(operands._replace(mask=None)) and not per_head
    one_head = jax.ShapeDtypeStruct((1 if is_shared else batch, queries, 1, 1), operands.query.dtype)
    return formula.geometry(spec, operands._replace(query=one_head), operands.key.shape[1])[1]


def rows_with_keys(spec: Spec, operands: Operands) -> jax.Array:
    """Which queries see any key, as an array that broadcasts to `[B, T, N]`."""
    if is_static(operands) and operands.bias is None:
        return jnp.asarray(rows_in_window(spec, operands.query.shape[1], operands.key.shape[1]))[:, None]
    visible = dense(spec, operands)
    return (visible if operands.bias is None else visible & (operands.bias != -jnp.inf)).any(-1).mT


def within(lengths: jax.Array | None, tokens: int) -> jax.Array:
    """Which tokens `[B or 1, tokens]` are not padding."""
    return jnp.ones((1, tokens), bool) if lengths is None else jnp.arange(tokens) < lengths[:, None]


def without_padding(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeros `[B, tokens, N, size]` beyond the lengths, where it may hold NaN that a zero weight would not cancel."""
    return array if lengths is None else jnp.where(within(lengths, array.shape[1])[..., None, None], array, 0)


def finite_bias(operands: Operands, dtype: Any) -> jax.Array | None:
    """The bias as `[B or 1, N, T, S]`, clear of the values that the operators cannot take.

    They hide keys behind the lowest float32, and an online softmax makes NaN of -inf. So -inf moves to just above
    the lowest number of `dtype`, and every finite value stays above that.
    """
    if operands.bias is None:
        return None
    _, queries, heads, _ = operands.query.shape
    keys = operands.key.shape[1]
    lowest, zero = np.array(jnp.finfo(dtype).min, dtype), np.array(0, dtype)
    hidden = np.nextafter(lowest, zero) if dtype == jnp.float32 else lowest
    bias = operands.bias.astype(dtype)
    bias = jnp.where(bias == -jnp.inf, hidden, jnp.maximum(bias, np.nextafter(hidden, zero)))
    if has_lengths(operands):
        rows, columns = within(operands.query_lengths, queries), within(operands.key_lengths, keys)
        bias = jnp.where(rows[:, None, :, None] & columns[:, None, None, :], bias, 0)
    return jnp.broadcast_to(bias, (bias.shape[0], heads, queries, keys))
