"""`jaxflash.attention` behind the signature that Flax's modules call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen import dtypes
from flax.typing import Dtype, PrecisionLike

from jaxflash.api import attention
from jaxflash.arguments import parsing


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Dtype | None = None,
    precision: PrecisionLike = None,
    module: object = None,
    *,
    is_causal: bool = False,
    # Linen silently drops every argument that is not named here, so those that must raise are named too.
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    input_positions: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for Flax's own Linen and NNX modules.

    Args:
        query: `[..., T, N, D]`.
        key: `[..., S, K, D]`, where K divides N.
        value: `[..., S, K, Dv]`.
        bias: Added to the scores; broadcasts to `[..., N, T, S]`.
        mask: Broadcasts to `[..., N, T, S]`. Any dtype; zero hides a key.
        broadcast_dropout: Whether all batch entries and heads share one dropout pattern.
        dropout_rng: The key for dropout.
        dropout_rate: The share of attention weights to drop.
        deterministic: Turns dropout off.
        dtype: What query, key and value are cast to; by default their common type.
        precision: As in `jaxflash.attention`.
        module: Must be None: the attention weights are never stored, so they cannot be sown.
        is_causal: Hides later keys. In a decode step (one query, many keys, a mask) the mask already does.
        force_fp32_for_softmax: The softmax is in float32 either way.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        input_positions: Must be None: this function applies no position encoding.
        **options: Any other option of `jaxflash.attention`, usually bound with `functools.partial`.

    Returns:
        `[..., T, N, Dv]`.
    """
    if module is not None:
        raise ValueError("sow_weights=True needs the attention weights, which jaxflash never stores")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise ValueError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None: both products are inside the kernel"
        )
    if input_positions is not None:
        raise ValueError(
            "input_positions was given, but this attention_fn applies no position encoding; "
            "use jaxflash.flax's MultiHeadAttention with position_encoding"
        )

    query, key, value = dtypes.promote_dtype(query, key, value, dtype=dtype)
    if mask is not None:
        mask = jnp.asarray(mask).astype(bool)
        if _is_decode_step(query, key, options):
            is_causal = False
            _refuse_options_that_need_a_position(options)
    if not deterministic and dropout_rate != 0:
        if broadcast_dropout and dropout_rng is not None:
            # An array of one key broadcasts to every batch entry and head.
            dropout_rng = parsing.array("dropout_rng", dropout_rng)[None]
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    return attention(query, key, value, bias, mask, is_causal=is_causal, precision=precision, **options)


def _is_decode_step(query: jax.Array, key: jax.Array, options: dict[str, Any]) -> bool:
    """Whether a masked call is how Flax decodes: one query against the whole cache, with no word of its position."""
    has_position = "query_offset" in options or "align" in options
    return min(query.ndim, key.ndim) >= 3 and query.shape[-3] == 1 < key.shape[-3] and not has_position


def _refuse_options_that_need_a_position(options: dict[str, Any]) -> None:
    for name in ("local_window_size", "alibi_slopes", "score_mod", "mask_mod"):
        if options.get(name) is not None:
            raise ValueError(
                f"{name} needs the query's position, which Flax's own decode step does not pass on; "
                "use jaxflash.flax's MultiHeadAttention, or give query_offset"
            )
