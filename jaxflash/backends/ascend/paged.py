"""A paged cache: read in place by aclnnFusedInferAttentionScoreV2, or gathered for the other operators.

Operands here have one batch axis. Paged calls are aligned bottom-right, as the operator's sparse modes are.
"""

import math

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import operators, pairs, runtime, visibility
from jaxflash.backends.ascend.constraints import ConstraintError, require, require_function
from jaxflash.backends.ascend.operators import PagedArrays, Scalars
from jaxflash.backends.ascend.rows import Rows
from jaxflash.backends.ascend.runtime import Product
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Outputs, Spec, window_sides

MAX_BATCH = 65536
PREFILL_PAGE_STEP = 128  # what divides the page size, if an entry has several queries
_DECODING_PAGE_STEP = 16
_LARGEST_BLOCK = 512


def check(spec: Spec, operands: Operands, queries: int) -> None:
    """Raises `ConstraintError` unless the operator reads these pages in place, for so many queries in an entry."""
    assert spec.page_size is not None
    (_, _, heads, head_size), (_, pool_tokens, kv_heads, value_size) = operands.query.shape, operands.value.shape
    require(runtime.product(runtime.chip()) is Product.A2_OR_A3, "it runs on Atlas A2 and Atlas A3", runtime.chip())
    require_function(operators.FUSED_INFER)
    require(operands.query.dtype != jnp.float32, "query must be bfloat16 or float16", operands.query.dtype)
    require(operands.scale is None, "it takes only a static, positive scale", "another")
    require(operands.alibi_slopes is None, "it takes no alibi_slopes", "some")
    require(not visibility.has_traced_window(operands), "local_window_size must be static", "a traced one")
    require(not spec.wants_max_logit, "it does not give the largest score", "return_max_logit")
    sizes = f"{head_size} and {value_size}"
    require(head_size == value_size and head_size % 16 == 0, "the head sizes must be one multiple of 16", sizes)
    require(heads <= min(256, 64 * kv_heads), "there may be 256 heads, and 64 for each KV head", f"{heads}/{kv_heads}")
    require(kv_heads * head_size <= 65535, "KV heads x head size may be at most 65535", kv_heads * head_size)
    step = _DECODING_PAGE_STEP if queries == 1 else PREFILL_PAGE_STEP
    require(spec.page_size % step == 0, f"the page size must be a multiple of {step}", spec.page_size)
    keys = paging.capacity(spec, operands)
    require(keys <= pool_tokens, f"a row of page_table may hold no more than the pool's {pool_tokens} tokens", keys)


def is_read_in_place(spec: Spec, operands: Operands) -> bool:
    """Whether the call is paged, and within the operator's limits."""
    batch, queries, _, _ = operands.query.shape
    if operands.page_table is None or batch > MAX_BATCH:
        return False
    try:
        check(spec, operands, queries)
    except ConstraintError:
        return False
    return True


def gathered(spec: Spec, operands: Operands) -> Operands:
    """The same operands with a dense cache."""
    table = operands.page_table
    if table is None or spec.page_size is None:
        return operands

    def gather(pool: jax.Array) -> jax.Array:
        pages = pool.reshape(-1, spec.page_size, *pool.shape[2:])
        tokens = jax.lax.collapse(jnp.take(pages, table, 0, mode="clip"), 1, 3)
        if spec.left is None:
            return tokens
        # Pages behind the window may have been freed, and may hold NaN.
        first = visibility.positions(spec, operands, jnp.zeros(1, jnp.int32)) - window_sides(spec, operands, 1)[0]
        return jnp.where((jnp.arange(tokens.shape[1]) >= first)[..., None, None], tokens, 0)

    return operands._replace(key=gather(operands.key), value=gather(operands.value), page_table=None)


def forward(spec: Spec, operands: Operands) -> Outputs:
    (batch, queries, _, _), keys = operands.query.shape, paging.capacity(spec, operands)
    query_lengths = visibility.clamped(operands.query_lengths, batch, queries)
    key_lengths = visibility.clamped(operands.key_lengths, batch, keys)
    first = jnp.maximum(key_lengths - query_lengths - (spec.left or 0), 0)
    rows = read(spec, operands._replace(query_lengths=query_lengths, key_lengths=key_lengths), first)

    dense_keys = jax.ShapeDtypeStruct((batch, keys, *operands.key.shape[2:]), operands.key.dtype)
    rows = rows.only_where(pairs.rows_with_keys(spec, operands._replace(key=dense_keys), jnp.arange(queries)))
    return (rows if operands.sinks is None else rows.with_sinks(operands.sinks)).outputs(spec, operands)


def read(spec: Spec, operands: Operands, first: jax.Array) -> Rows:
    """One call of the operator, for lengths within bounds. Rows that see no key hold anything.

    If the window has a left side, `first` is the earliest key that each entry sees.
    """
    assert operands.page_table is not None and spec.page_size is not None
    assert operands.query_lengths is not None and operands.key_lengths is not None
    (batch, queries, heads, _), (_, pool_tokens, kv_heads, _) = operands.query.shape, operands.key.shape
    keys, key_lengths = paging.capacity(spec, operands), operands.key_lengths

    # A larger page is several of the operator's blocks. It does not check their numbers.
    block = spec.page_size if spec.page_size <= _LARGEST_BLOCK else math.gcd(spec.page_size, _LARGEST_BLOCK)
    parts = spec.page_size // block
    table = jnp.clip(operands.page_table, 0, pool_tokens // spec.page_size - 1)
    table = (table[..., None] * parts + jnp.arange(parts, dtype=jnp.int32)).reshape(batch, -1)

    mask = None
    if spec.left is not None:
        # The table starts again at the window, since pages behind that may have been freed.
        table = jnp.take_along_axis(table, first[:, None] // block + jnp.arange(table.shape[1]), 1, mode="clip")
        key_lengths -= first // block * block
        if queries == 1:  # its kernel knows no sparse mode
            mask = jnp.arange(keys) < (first % block)[:, None, None, None]
    sparsity = visibility.band(spec, queries, keys) if queries > 1 and visibility.has_window(spec) else {}

    scalars = Scalars(heads, float(spec.scale), kv_heads, inner_precise=operators.ALLOW_EMPTY_ROWS, **sparsity)
    key, value = (array.reshape(pool_tokens // block, block, -1) for array in (operands.key, operands.value))
    query = visibility.without_padding(operands.query, operands.query_lengths)
    arrays = PagedArrays(query, key, value, mask, operands.query_lengths, key_lengths, table)
    out, lse = operators.fused_infer(scalars, arrays)
    return Rows(out, lse[..., 0].mT, jnp.ones(out.shape[:-1], jnp.float32))
