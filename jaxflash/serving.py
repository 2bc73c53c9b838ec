"""What a serving engine calls in each step: write the new tokens into their pages, then attend to those."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxflash import quantizing
from jaxflash.api import Layout, Window
from jaxflash.arguments import canonical, drafts, functions, paged, parsing
from jaxflash.arguments.drafts import Draft
from jaxflash.arguments.options import Options
from jaxflash.arguments.paged import Paging, Storage
from jaxflash.arguments.parsing import Arrays
from jaxflash.transforms import autodiff, pool_writing


def ragged_paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    cu_seqlens_q: ArrayLike,
    *,
    num_seqs: ArrayLike | None = None,
    layout: Layout = "NHD",
    layer: ArrayLike | None = None,
    value_size: int | None = None,
    query_scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    draft_mask: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    batch_invariant: bool = False,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    local_window_size: Window = None,
    implementation: str | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    sinks: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Any:
    """Attention over a paged KV cache for sequences with any number of new tokens each. Forward only.

    A sequence's new tokens are its last ones, and are already in the cache. Tokens that no sequence owns give zeros.
    The other arguments are those of `paged_attention`.

    Args:
        query: `[tokens, N, D]`: the new tokens of all sequences, end to end.
        page_table: ints `[sequences, M]`.
        key_value_seq_lengths: ints `[sequences]`, which count the new tokens too.
        cu_seqlens_q: ints `[sequences + 1]`. Sequence s has the tokens from entry s up to entry s + 1.
        num_seqs: how many sequences there are, which may be traced. What is said of later ones may be anything.
        draft_mask: bools `[tokens, W]`, whose column c is the c-th new token of the row's sequence. It replaces
            causality among the new tokens of each sequence that has at most W. Older keys stay visible.
        query_positions: ints `[tokens]`: the positions of the new tokens, as queries and as keys, for the window,
            ALiBi and the two functions. That of a node in a tree is the number of older keys plus its depth.

    Returns:
        `out` `[tokens, N, Dv]`, or `(out, L)` with L float32 `[tokens, N]`.
    """
    options, arrays = parsing.parse(
        query,
        *paged.pools(key_pages, value_pages),
        key_value_seq_lengths=parsing.indices("key_value_seq_lengths", key_value_seq_lengths),
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
        batch_invariant=batch_invariant,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        sinks=sinks,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        precision=precision,
    )
    where = paged.ragged_paging(page_table, layer, cu_seqlens_q, num_seqs)
    kept = paged.storage(layout, value_size, value_pages)
    return _ragged_paged_attention(options, kept, arrays, where, drafts.parse(draft_mask, query_positions))


def append_pages(
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    key: ArrayLike,
    value: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    cu_seqlens_q: ArrayLike,
    *,
    num_seqs: ArrayLike | None = None,
    layout: Layout = "NHD",
    layer: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> tuple[Any, ...]:
    """Writes a step's new keys and values into their pages: in place, inside a `jax.jit` that is donated the pools.

    The other arguments are those of `ragged_paged_attention`. A token is dropped if no sequence owns it, or if its page
    or the layer is outside the pool.

    Args:
        key: `[tokens, K, D]`, which is rounded to the dtype of the pool.
        value: `[tokens, K, Dv]`, or None where the values are the first columns of the keys.
        key_scale: for an 8-bit pool. One number or `[K]` is divided by. One for each row of the pool is filled in.
        value_scale: the same for values.

    Returns:
        `(key_pages, value_pages)`. If a scale is one for each row, `key_scale` and `value_scale` follow.
    """
    new_keys = parsing.array("key", key)
    new_values = None if value is None else parsing.array("value", value)
    arrays = Arrays(
        new_keys,
        *paged.pools(key_pages, value_pages),
        key_value_seq_lengths=parsing.indices("key_value_seq_lengths", key_value_seq_lengths),
        key_scale=None if key_scale is None else parsing.array("key_scale", key_scale),
        value_scale=None if value_scale is None else parsing.array("value_scale", value_scale),
    )
    kept = paged.storage(layout, None, value_pages)
    return _append_pages(kept, arrays, new_values, paged.ragged_paging(page_table, layer, cu_seqlens_q, num_seqs))


@functions.jit_without_functions(1)
def _ragged_paged_attention(options: Options, kept: Storage, arrays: Arrays, where: Paging, draft: Draft) -> Any:
    spec, operands = paged.ragged(options, kept, arrays, where, draft)
    return autodiff.attend(spec, operands).for_caller(arrays.query)


@functools.partial(jax.jit, static_argnums=0)
def _append_pages(kept: Storage, arrays: Arrays, values: jax.Array | None, where: Paging) -> tuple[Any, ...]:
    """`arrays.query` holds the new keys."""
    new = {"key": arrays.query} | ({} if values is None else {"value": values})
    kept, pool = paged.check_new_tokens(kept, arrays, new, where.layer)
    scales = paged.check_scales(pool, kept, arrays)
    batch = paged.sequences(pool, arrays.query.shape[0], arrays.key_value_seq_lengths, where)
    positions = jnp.arange(len(batch.ids), dtype=jnp.int32) + batch.offsets
    is_owned = (positions >= 0) & (batch.lengths > 0)
    table = jnp.pad(canonical.int32(where.page_table), (0, 1))  # so that an empty one can be indexed too
    pages = table.at[batch.ids, positions // pool.page_size].get(mode="clip")
    places = pool_writing.Places(paged.layer_of(where), jnp.where(is_owned, pages, -1), positions % pool.page_size)

    stored, row_scales = {}, {}
    for name, tokens in new.items():
        if name not in scales:
            stored[name] = tokens
        elif scales[name].ndim > 1:
            stored[name], row_scales[name] = quantizing.quantize(tokens, arrays.key.dtype, "token")
        else:
            stored[name] = quantizing.store(tokens, arrays.key.dtype, scales[name])

    def written(old: Any, name: str, tokens: dict[str, jax.Array]) -> Any:
        if old is None or name not in tokens:
            return old
        return pool_writing.write(pool, old, list(tokens.values()) if kept.is_one_pool else [tokens[name]], places)

    pools = written(arrays.key, "key", stored), written(None if kept.is_one_pool else arrays.value, "value", stored)
    if not row_scales:
        return pools
    return *pools, written(arrays.key_scale, "key", row_scales), written(arrays.value_scale, "value", row_scales)
