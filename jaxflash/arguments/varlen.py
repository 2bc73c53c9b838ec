"""Reduces packed sequences to segment ids, lengths and an offset for each query."""

import jax
import jax.numpy as jnp

from jaxflash.arguments import canonical, functions
from jaxflash.arguments.options import Options
from jaxflash.arguments.parsing import Arrays
from jaxflash.core import checks
from jaxflash.core.spec import Operands, Spec

# Up to here, comparing each token with every boundary is one small fused kernel. Beyond, it pays to bisect.
_FEW_BOUNDARIES = 129


def packed(
    options: Options, arrays: Arrays, cu_seqlens_q: jax.Array, cu_seqlens_k: jax.Array | None
) -> tuple[Spec, Operands]:
    """A call of `attention_varlen`, as a batch of one."""
    for name in ("query", "key", "value"):
        checks.rank(name, getattr(arrays, name), 3, "[tokens, heads, head size]")
    spec, call = canonical.dense(options.without_functions()._replace(bottom_right=False), arrays)
    queries, keys = arrays.query.shape[0], arrays.key.shape[0]

    query_bounds = key_bounds = safe_boundaries("cu_seqlens_q", cu_seqlens_q, queries)
    query_ids = key_ids = sequence_ids(query_bounds, queries)
    offsets = None
    if cu_seqlens_k is not None:
        checks.shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, "that of cu_seqlens_q")
        key_bounds = safe_boundaries("cu_seqlens_k", cu_seqlens_k, keys)
        key_ids = sequence_ids(key_bounds, keys)
        if canonical.uses_positions(spec, call):
            # A sequence's queries line up with its keys at its first boundary, or at its last.
            boundary = query_ids + 1 if options.bottom_right else query_ids
            offsets = jnp.take(key_bounds - query_bounds, boundary, mode="clip")[None]
    elif queries != keys:
        raise ValueError(f"cu_seqlens_k must be given for {queries} queries and {keys} keys, but got None")
    call = call._replace(
        query_lengths=query_bounds[-1:],
        key_lengths=key_bounds[-1:],
        offsets=offsets,
        query_segments=query_ids[None],
        key_segments=key_ids[None],
    )
    if not options.has_functions:
        return spec, call
    query_shifts = -query_bounds[:-1] + (jnp.diff(key_bounds - query_bounds) if options.bottom_right else 0)
    count = max(query_bounds.size - 1, 1)
    sequences = [jnp.clip(ids, 0, count - 1)[None] for ids in (query_ids, key_ids)]
    shifts = [jnp.append(shift, 0)[ids] for shift, ids in zip((query_shifts, -key_bounds[:-1]), sequences, strict=True)]
    frame = functions.Frame(
        (1,), arrays.query.shape[1], queries, keys, shifts[0], shifts[1], sequences[0], sequences[1], count
    )
    return functions.attach(options, spec, call, frame)


def safe_boundaries(name: str, cu_seqlens: jax.Array, tokens: int) -> jax.Array:
    """The offsets, made to lie within the tokens and never to decrease."""
    checks.dtype(name, cu_seqlens, "an integer")
    if cu_seqlens.ndim != 1 or cu_seqlens.size == 0:
        raise ValueError(f"{name} must have the shape [sequences + 1], but got {cu_seqlens.shape}")
    return jax.lax.cummax(jnp.clip(canonical.int32(cu_seqlens), 0, tokens))


def sequence_ids(boundaries: jax.Array, tokens: int) -> jax.Array:
    """Each token's sequence: -1 before the first, and one past the last after it."""
    method = "compare_all" if boundaries.size <= _FEW_BOUNDARIES else "scan_unrolled"
    passed = jnp.searchsorted(boundaries, jnp.arange(tokens, dtype=jnp.int32), side="right", method=method)
    return passed.astype(jnp.int32) - 1
