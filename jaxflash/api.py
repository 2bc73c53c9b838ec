"""The public attention functions. Each sorts its arguments, and leaves the rest to a jitted function."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from jaxflash.arguments import canonical, functions, paged, parsing, varlen
from jaxflash.arguments.options import Options
from jaxflash.arguments.paged import Paging, Storage
from jaxflash.arguments.parsing import Arrays
from jaxflash.core.spec import Operands, Spec
from jaxflash.transforms import autodiff

Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None
Align = Literal["top_left", "bottom_right"]
Layout = Literal["NHD", "HND", "head_major", "interleaved", "stacked"]


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: str | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    sinks: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    align: Align = "top_left",
    query_offset: ArrayLike = 0,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    batch_invariant: bool = False,
    query_scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
) -> Any:
    """Scaled dot-product attention in linear memory: a drop-in for `jax.nn.dot_product_attention`.

    Query i sits at position `p = i + query_offset`, plus `kv_length - query_length` with `align="bottom_right"`:

        score = score_mod(softcap * tanh(scale * q.k / softcap) + bias - alibi_slope * abs(p - j), batch, head, p, j)
        L     = log(exp(sink) + sum over visible j of exp(score))
        out   = sum over visible j of dropout(exp(score - L)) * v

    A query with no visible key gives zeros. Every option combines with every other.

    Args:
        query: `[..., T, N, D]`, with any number of batch axes; bfloat16, float16 or float32.
        key: `[..., S, K, D]`. K divides N, and query head n reads KV head `n // (N // K)`.
        value: `[..., S, K, Dv]`.
        bias: floats that broadcast to `[..., N, T, S]`; -inf hides a key.
        mask: bools that broadcast to `[..., N, T, S]`; false hides a key.
        scale: a scalar, which may be traced. Defaults to `D ** -0.5`.
        is_causal: hides keys with `j > p`.
        query_seq_lengths: ints `[...]`. Later queries are padding, and may hold anything.
        key_value_seq_lengths: ints `[...]`. Later keys and values are padding, and may hold anything.
        local_window_size: `(left, right)` shows keys with `p - left <= j <= p + right`. A side may be None, and `w`
            means `(w, w)`. Each side may be a traced scalar.
        implementation: None picks by platform. "cuda", "cuda_sm80", "pallas", "cpu", "ascend", "blockwise" or
            "reference" forces one; "xla" means "reference" and "cudnn" means "cuda".
        return_residual: whether to return L too.
        return_max_logit: whether to return, last, each head's largest visible score as float32 `[..., N]`. It is -inf
            if there is none, leaves sinks out, and has no gradient.
        sinks: unscaled logits that broadcast to `[..., N]`; -inf is no sink.
        segment_ids: ints `[..., T]`, or a tuple of those and `[..., S]`. A query sees the keys with its own id,
            unless that is negative.
        align: "top_left" lines up the first query with the first key, and "bottom_right" the last with the last.
        query_offset: an int, or ints `[...]`; may be negative.
        softcap: a positive bound on scores.
        alibi_slopes: floats that broadcast to `[..., N]`. Not differentiable.
        score_mod: `f(score, batch, head, p, j)` on scalars gives the new score; -inf hides a key. It is compiled into
            the kernel, and gradients reach the arrays that it closes over. `jaxflash.scores` has ready ones.
        mask_mod: `f(batch, head, p, j)` on scalars gives a bool; false hides a key. Tiles that it hides are skipped.
            `jaxflash.masks` has ready ones.
        dropout_rate: the share of probabilities to drop, from 0 to below 1.
        dropout_rng: one key, from which each batch entry and head gets its own seed, or an array of keys that
            broadcasts to `[..., N]`.
        precision: "highest" makes float32 products on a GPU more exact. None follows `jax.default_matmul_precision`.
        reproducible: makes gradients bit-identical from run to run, as the forward pass always is.
        forward_mode: lets `jax.jvp`, `jax.linearize` and `jax.jacfwd` through. Second derivatives do not need it.
        batch_invariant: makes the bits of a row depend on its query and its visible keys alone, so that this function,
            `attention_varlen` and the paged ones agree exactly, whatever else is in the batch.
        query_scale: for a float8_e4m3fn query, beside keys and values of that dtype. The result is then bfloat16.
        key_scale: for keys in float8_e4m3fn, float8_e5m2 or int8, which make the call forward only. The true key is the
            stored one times its scale, which broadcasts to `[..., S, K]` and defaults to 1. See `quantize`.
        value_scale: the same for values, which have the dtype of the keys.
        layer: an index, which may be traced, into one more leading axis of key and value. They are read in place, and
            the call is forward only.

    Returns:
        `out` `[..., T, N, Dv]` in the dtype of query, or `(out, L)` with L float32 `[..., T, N]`.
    """
    options, arrays = parsing.parse(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        sinks=sinks,
        segment_ids=segment_ids,
        align=align,
        query_offset=query_offset,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        precision=precision,
        reproducible=reproducible,
        forward_mode=forward_mode,
        batch_invariant=batch_invariant,
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    return _attention(options, arrays, None if layer is None else parsing.indices("layer", layer))


def attention_varlen(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    implementation: str | None = None,
    return_residual: bool = False,
    return_max_logit: bool = False,
    sinks: ArrayLike | None = None,
    align: Align = "top_left",
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
    forward_mode: bool = False,
    batch_invariant: bool = False,
    query_scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> Any:
    """Attention within each of n sequences that are packed end to end. The options are those of `attention`.

    Positions count within each sequence. Sequences may be empty, and tokens after the last may hold anything.

    Args:
        query: `[T, N, D]`.
        key: `[S, K, D]`.
        value: `[S, K, Dv]`.
        cu_seqlens_q: ints `[n + 1]`, which may be traced. Sequence s has the queries from entry s up to entry s + 1.
        cu_seqlens_k: the same for keys and values. Defaults to `cu_seqlens_q`.

    Returns:
        `out` `[T, N, Dv]`, or `(out, L)` with L float32 `[T, N]`.
    """
    options, arrays = parsing.parse(
        query,
        key,
        value,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        return_max_logit=return_max_logit,
        sinks=sinks,
        align=align,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        precision=precision,
        reproducible=reproducible,
        forward_mode=forward_mode,
        batch_invariant=batch_invariant,
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    is_shared = cu_seqlens_k is None or (
        cu_seqlens_k is cu_seqlens_q and arrays.query.shape[:1] == arrays.key.shape[:1]
    )
    key_bounds = None if is_shared else parsing.indices("cu_seqlens_k", cu_seqlens_k)
    return _attention_varlen(options, arrays, parsing.indices("cu_seqlens_q", cu_seqlens_q), key_bounds)


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = True,
    query_seq_lengths: ArrayLike | None = None,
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
    batch_invariant: bool = False,
    query_scale: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    layout: Layout = "NHD",
    layer: ArrayLike | None = None,
    value_size: int | None = None,
) -> Any:
    """Attention over a paged KV cache, aligned bottom-right and forward only. The options are those of `attention`.

    Unused table entries and pages may hold anything.

    Args:
        query: `[B, T, N, D]`.
        key_pages: `[P, page_size, K, D]`, or as `layout` says.
        value_pages: the same with `Dv`, or None where the values lie in `key_pages`.
        page_table: ints `[B, M]`. Key j of entry b lies in page `page_table[b, j // page_size]`.
        key_value_seq_lengths: ints `[B]`: how many keys each entry has, those of the queries included.
        key_scale: for an 8-bit pool: one number, `[K]`, or the shape of the pool without its last axis.
        value_scale: the same for values. Where one pool holds both, a scale of the last form is `key_scale` alone.
        layout: "NHD", "HND" `[P, K, page_size, D]` or "head_major" `[K, P, page_size, D]`. Or one pool for keys and
            values: "interleaved" `[P, page_size, 2K, D]`, where they alternate, or "stacked" `[P, 2, page_size, K, D]`.
        layer: an index, which may be traced, into one more leading axis of the pools and of scales in their shape.
        value_size: makes the values the first columns of the keys, as in multi-head latent attention.

    Returns:
        `out` `[B, T, N, Dv]`, or `(out, L)` with L float32 `[B, T, N]`.
    """
    options, arrays = parsing.parse(
        query,
        *paged.pools(key_pages, value_pages),
        key_value_seq_lengths=parsing.indices("key_value_seq_lengths", key_value_seq_lengths),
        align="bottom_right",
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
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
        batch_invariant=batch_invariant,
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    kept = paged.storage(layout, value_size, value_pages)
    return _paged_attention(options, kept, arrays, paged.paging(page_table, layer))


@functions.jit_without_functions()
def _attention(options: Options, arrays: Arrays, layer: jax.Array | None) -> Any:
    call = canonical.dense(options, arrays) if layer is None else paged.layered(options, arrays, layer)
    return _attend(arrays.query, *call)


@functions.jit_without_functions()
def _attention_varlen(options: Options, arrays: Arrays, cu_seqlens_q: jax.Array, cu_seqlens_k: jax.Array | None) -> Any:
    return _attend(arrays.query, *varlen.packed(options, arrays, cu_seqlens_q, cu_seqlens_k))


@functions.jit_without_functions(1)
def _paged_attention(options: Options, kept: Storage, arrays: Arrays, where: Paging) -> Any:
    return _attend(arrays.query, *paged.batched(options, kept, arrays, where))


def _attend(query: jax.Array, spec: Spec, call: Operands) -> Any:
    return autodiff.attend(spec, call).for_caller(query)
