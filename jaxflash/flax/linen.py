"""Multi-head attention for Flax Linen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Initializer

from jaxflash.flax.attention_fn import dot_product_attention
from jaxflash.flax.cache import Cache
from jaxflash.flax.layer import PositionEncoding, attend, key_and_value_inputs

_CACHE_NAMES = ("cached_key", "cached_value", "cache_index")


class MultiHeadAttention(linen.MultiHeadDotProductAttention):
    """`flax.linen.MultiHeadAttention` on jaxflash's kernels, with its arguments and parameter names.

    Attributes:
        num_kv_heads: How many key and value heads the query heads share; by default `num_heads`.
        use_sinks: Adds the parameter `sinks`, one learned logit per head.
        sinks_init: Its initializer.
        position_encoding: Applied to queries and keys before the cache, as `f(x, positions)` with x
            `[..., T, heads, D]` and integer positions that broadcast to `[..., T]`. Rotary embeddings go here.
        scale, is_causal, local_window_size, align, softcap, alibi_slopes, score_mod, mask_mod, implementation,
        reproducible, forward_mode:
            As in `jaxflash.attention`.
    """

    attention_fn: Callable[..., jax.Array] = dot_product_attention
    num_kv_heads: int | None = None
    use_sinks: bool = False
    sinks_init: Initializer = jax.nn.initializers.zeros
    position_encoding: PositionEncoding | None = None
    scale: float | None = None
    is_causal: bool = False
    local_window_size: int | tuple[int | None, int | None] | None = None
    align: str | None = None
    softcap: float | None = None
    alibi_slopes: Sequence[float] | None = None
    implementation: str | None = None
    reproducible: bool = False
    score_mod: Callable[..., jax.Array] | None = None
    mask_mod: Callable[..., jax.Array] | None = None
    forward_mode: bool = False

    @linen.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        input_positions: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        """Maps `[..., T, features]` to `[..., T, out_features]`.

        `options` are those of `jaxflash.attention`, such as `mask`, `bias`, `segment_ids` and the lengths; they
        override the constructor's. With `decode=True`, `init` makes a cache as long as its input; later calls add
        their T tokens to it and attend causally. `input_positions` `[..., T]` go to `position_encoding`, and by
        default count on from the cache's index.
        """
        if self.qk_attn_weights_einsum_cls or self.attn_weights_value_einsum_cls:
            raise ValueError(
                "qk_attn_weights_einsum_cls and attn_weights_value_einsum_cls must be None: "
                "both products are inside the kernel"
            )
        query, key, value = self._project(inputs_q, *key_and_value_inputs(inputs_q, inputs_k, inputs_v))
        if self.use_sinks:
            options = {"sinks": self.param("sinks", self.sinks_init, (self.num_heads,), self.param_dtype)} | options

        if self.dropout_rate == 0 or linen.merge_param("deterministic", self.deterministic, deterministic):
            dropout_rng = None
        elif dropout_rng is None:
            dropout_rng = self.make_rng("dropout")

        has_cache = self.decode and self.has_variable("cache", "cached_key")
        heads, cache = attend(
            self,
            query,
            key,
            value,
            cache=Cache(*(self.get_variable("cache", name) for name in _CACHE_NAMES)) if has_cache else None,
            positions=input_positions,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
            options=options,
        )
        if self.decode:
            cache = cache or Cache(jnp.zeros_like(key), jnp.zeros_like(value), jnp.zeros((), jnp.int32))
            for name, array in zip(_CACHE_NAMES, cache, strict=True):
                self.put_variable("cache", name, array)

        return self._dense(
            name="out",
            features=self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
        )(heads)

    @linen.nowrap
    def _project(
        self, inputs_q: jax.Array, inputs_k: jax.Array, inputs_v: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        features = self.qkv_features or inputs_q.shape[-1]
        kv_heads = self.num_heads if self.num_kv_heads is None else self.num_kv_heads
        if features % self.num_heads:
            raise ValueError(f"num_heads ({self.num_heads}) must divide qkv_features ({features})")
        if kv_heads < 1 or self.num_heads % kv_heads:
            raise ValueError(f"num_kv_heads ({kv_heads}) must divide num_heads ({self.num_heads})")
        head_size = features // self.num_heads
        dense = functools.partial(
            self._dense,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        query = dense(name="query", features=(self.num_heads, head_size))(inputs_q)
        key = dense(name="key", features=(kv_heads, head_size))(inputs_k)
        value = dense(name="value", features=(kv_heads, head_size))(inputs_v)
        if self.normalize_qk:
            norm = functools.partial(linen.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype)
            query, key = norm(name="query_ln")(query), norm(name="key_ln")(key)
        return query, key, value

    @linen.nowrap
    def _dense(self, **arguments: Any) -> linen.DenseGeneral:
        return linen.DenseGeneral(
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            **arguments,
        )
