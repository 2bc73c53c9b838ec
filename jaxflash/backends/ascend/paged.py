"""A paged cache: read in place by aclnnFusedInferAttentionScoreV2, or gathered for the other operators.

Operands here have one batch axis. Paged calls are aligned bottom-right, as the operator's sparse modes are.
"""

import math

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import operators, pairs, runtime, visibility
from jaxflash.backends.ascend.operators import PagedArrays, Scalars
from jaxflash.backends.ascend.rows import Rows
from jaxflash.core.spec import Operands, Outputs, Spec

_LARGEST_BLOCK = 512


def is_read_in_place(spec: Spec, operands: Operands) -> bool:
    """Whether the call is paged, and within the operator's limits."""
    if operands.page_table is None or spec.page_size is None:
        return False
    (batch, queries, heads, head_size), (_, pool_tokens, kv_heads, value_size) = (
        operands.query.shape,
        operands.value.shape,
    )
    return (
        runtime.has(operators.FUSED_INFER)
        and operands.query.dtype != jnp.float32
        and all(array is None for array in (operands.scale, operands.alibi_slopes))
        and not visibility.is_irregular(operands)
        and head_size == value_size
        and head_size % 16 == 0
        and batch <= 65536
        and heads <= min(256, 64 * kv_heads)
        and kv_heads * head_size <= 65535
        and spec.page_size % (16 if queries == 1 else 128) == 0
        and operands.page_table.shape[1] * spec.page_size <= pool_tokens
    )


def gathered(spec: Spec, operands: Operands) -> Operands:
    """The same operands with a dense cache."""
    if operands.page_table is None or spec.page_size is None:
        return operands

    def gather(pool: jax.Array) -> jax.Array:
        pages = pool.reshape(-1, spec.page_size, *pool.shape[2:])
        tokens = jax.lax.collapse(jnp.take(pages, operands.page_table, 0, mode="clip"), 1, 3)
        if spec.left is None:
            return tokens
        # Pages behind the window may have been freed, and may hold NaN.
        first = visibility.positions(spec, operands, jnp.zeros(1, jnp.int32)) - spec.left
        return jnp.where((jnp.arange(tokens.shape[1]) >= first)[..., None, None], tokens, 0)

    return operands._replace(key=gather(operands.key), value=gather(operands.value), page_table=None)


def forward(spec: Spec, operands: Operands) -> Outputs:
    assert operands.page_table is not None and operands.key_lengths is not None and spec.page_size is not None
    (batch, queries, heads, _), (_, pool_tokens, kv_heads, _) = operands.query.shape, operands.key.shape
    keys = operands.page_table.shape[1] * spec.page_size
    query_lengths = visibility.clamped(operands.query_lengths, batch, queries)
    key_lengths = visibility.clamped(operands.key_lengths, batch, keys)

    # A larger page is several of the operator's blocks. It does not check their numbers.
    block = spec.page_size if spec.page_size <= _LARGEST_BLOCK else math.gcd(spec.page_size, _LARGEST_BLOCK)
    parts = spec.page_size // block
    table = jnp.clip(operands.page_table, 0, pool_tokens // spec.page_size - 1)
    table = (table[..., None] * parts + jnp.arange(parts, dtype=jnp.int32)).reshape(batch, -1)

    mask = None
    if spec.left is not None:
        # The table starts again at the window, since pages behind that may have been freed.
        first = jnp.maximum(key_lengths - query_lengths - spec.left, 0)
        table = jnp.take_along_axis(table, first[:, None] // block + jnp.arange(table.shape[1]), 1, mode="clip")
        key_lengths -= first // block * block
        if queries == 1:  # its kernel knows no sparse mode
            mask = jnp.arange(keys) < (first % block)[:, None, None, None]
    sparsity = visibility.band(spec, queries, keys) if queries > 1 and visibility.has_window(spec) else {}

    scalars = Scalars(heads, float(spec.scale), kv_heads, inner_precise=operators.ALLOW_EMPTY_ROWS, **sparsity)
    pools = (array.reshape(pool_tokens // block, block, -1) for array in (operands.key, operands.value))
    query = visibility.without_padding(operands.query, operands.query_lengths)
    out, lse = operators.fused_infer(scalars, PagedArrays(query, *pools, mask, query_lengths, key_lengths, table))

    dense_keys = jax.ShapeDtypeStruct((batch, keys, *operands.key.shape[2:]), operands.key.dtype)
    sees = pairs.rows_with_keys(spec, operands._replace(key=dense_keys), jnp.arange(queries))
    rows = Rows(out, lse[..., 0].mT, jnp.ones(out.shape[:-1], jnp.float32)).only_where(sees)
    return (rows if operands.sinks is None else rows.with_sinks(operands.sinks)).outputs(spec, operands)
