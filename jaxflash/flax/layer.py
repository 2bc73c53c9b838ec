"""What the NNX and Linen modules do between their input and output projections.

`layer` is either module: they name their attributes alike.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.flax.cache import Cache, check_decode_options

# Takes queries or keys `[..., T, heads, D]` and their integer positions, which broadcast to `[..., T]`.
PositionEncoding = Callable[[jax.Array, jax.Array], jax.Array]

_CONSTRUCTOR_OPTIONS = (
    "scale",
    "is_causal",
    "local_window_size",
    "align",
    "softcap",
    "alibi_slopes",
    "score_mod",
    "mask_mod",
    "implementation",
    "reproducible",
    "forward_mode",
)


def key_and_value_inputs(
    inputs_q: jax.Array, inputs_k: jax.Array | None, inputs_v: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Keys default to the queries' input, and values to the keys'."""
    if inputs_k is None:
        if inputs_v is not None:
            raise ValueError("inputs_v was given without inputs_k; pass one input for both as inputs_k")
        inputs_k = inputs_q
    return inputs_k, inputs_k if inputs_v is None else inputs_v


def attend(
    layer: Any,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    cache: Cache | None,
    positions: jax.Array | None,
    dropout_rng: jax.Array | None,
    sow_weights: bool,
    options: dict[str, Any],
) -> tuple[jax.Array, Cache | None]:
    """The heads' outputs `[..., T, N, D]` and the updated cache. A call's `options` override the constructor's."""
    for name in ("return_residual", "return_max_logit"):
        if options.get(name):
            raise ValueError(f"{name} is not an option of the modules, which return one array")
    for name in ("dropout_rate", "dropout_rng", "broadcast_dropout"):
        if name in options:
            raise ValueError(f"{name} cannot be given in a call: dropout follows the module's arguments and its rngs")
    options = {"precision": layer.precision} | _merge_options(layer, options)
    options |= {
        "dropout_rng": dropout_rng,
        "dropout_rate": layer.dropout_rate,
        "broadcast_dropout": layer.broadcast_dropout,
        "deterministic": dropout_rng is None,
        "module": layer if sow_weights else None,
    }

    if layer.position_encoding is not None:
        if positions is None:
            start = 0 if cache is None else cache.index[..., None]
            query_positions, key_positions = (start + jnp.arange(x.shape[-3]) for x in (query, key))
        else:
            query_positions = key_positions = positions
        query, key = layer.position_encoding(query, query_positions), layer.position_encoding(key, key_positions)
    elif positions is not None:
        options["input_positions"] = positions

    if cache is None:
        return layer.attention_fn(query, key, value, dtype=layer.dtype, **options), None
    return _decode(layer.attention_fn, query, key, value, cache, options)


def _merge_options(layer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what is unset, so that an `attention_fn` only has to know the options in use."""
    options = {name: getattr(layer, name) for name in _CONSTRUCTOR_OPTIONS} | given
    if options["alibi_slopes"] is not None:
        options["alibi_slopes"] = jnp.asarray(options["alibi_slopes"], float)
    return {name: option for name, option in options.items() if option is not None and option is not False}


def _decode(
    attention_fn: Callable[..., jax.Array],
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    cache: Cache,
    options: dict[str, Any],
) -> tuple[jax.Array, Cache]:
    batch, tokens = query.shape[:-3], query.shape[-3]
    if key.shape[-3] != tokens:
        raise ValueError(f"with decode=True each query brings one key, got {tokens} queries and {key.shape[-3]} keys")
    check_decode_options(options, batch)
    lengths = options.get("query_seq_lengths")
    updated = cache.append(key, value, None if lengths is None else jnp.asarray(lengths))
    options = options | {
        "is_causal": True,
        "align": "top_left",
        "query_offset": jnp.broadcast_to(cache.index, batch),
        "key_value_seq_lengths": jnp.broadcast_to(updated.index, batch),
    }
    # The query takes the cache's dtype: the reverse would read every slot.
    out = attention_fn(query, updated.key, updated.value, dtype=updated.key.dtype, **options)
    # Under jit a full cache cannot raise, and must not pass for an answer.
    out = jnp.where(cache.overflows(tokens)[..., None, None, None], jnp.nan, out)
    return out.astype(query.dtype), updated
