"""Multi-head attention for Flax NNX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer, Shape

from jaxflash.flax.attention_fn import dot_product_attention
from jaxflash.flax.cache import Cache
from jaxflash.flax.layer import PositionEncoding, attend, key_and_value_inputs


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` on jaxflash's kernels, with its arguments and parameter names.

    Args:
        use_sinks: Adds the parameter `sinks`, one learned logit per head.
        sinks_init: Its initializer.
        position_encoding: Applied to queries and keys before the cache, as `f(x, positions)` with x
            `[..., T, heads, D]` and integer positions that broadcast to `[..., T]`. Rotary embeddings go here.
        scale, is_causal, local_window_size, align, softcap, alibi_slopes, score_mod, mask_mod, implementation,
        reproducible, forward_mode:
            As in `jaxflash.attention`.
    """

    def __init__(
        self,
        *args: Any,
        rngs: nnx.Rngs,
        attention_fn: Callable[..., jax.Array] = dot_product_attention,
        use_sinks: bool = False,
        sinks_init: Initializer = jax.nn.initializers.zeros,
        position_encoding: PositionEncoding | None = None,
        scale: float | None = None,
        is_causal: bool = False,
        local_window_size: int | tuple[int | None, int | None] | None = None,
        align: str | None = None,
        softcap: float | None = None,
        alibi_slopes: Sequence[float] | None = None,
        score_mod: Callable[..., jax.Array] | None = None,
        mask_mod: Callable[..., jax.Array] | None = None,
        implementation: str | None = None,
        reproducible: bool = False,
        forward_mode: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, rngs=rngs, attention_fn=attention_fn, **kwargs)
        self.sinks = nnx.Param(sinks_init(rngs.params(), (self.num_heads,), self.param_dtype)) if use_sinks else None
        self.position_encoding = position_encoding
        self.scale = scale
        self.is_causal = is_causal
        self.local_window_size = local_window_size
        self.align = align
        self.softcap = softcap
        # A tuple is static, so the slopes stay out of checkpoints and gradients.
        self.alibi_slopes = None if alibi_slopes is None else tuple(map(float, alibi_slopes))
        self.score_mod = score_mod
        self.mask_mod = mask_mod
        self.implementation = implementation
        self.reproducible = reproducible
        self.forward_mode = forward_mode

    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        """Maps `[..., T, in_features]` to `[..., T, out_features]`.

        `options` are those of `jaxflash.attention`, such as `mask`, `bias`, `segment_ids` and the lengths; they
        override the constructor's. With `decode=True` the T tokens join the cache and attend causally to it.
        `input_positions` `[..., T]` go to `position_encoding`, and by default count on from the cache's index.
        """
        inputs_k, inputs_v = key_and_value_inputs(inputs_q, inputs_k, inputs_v)
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(f"inputs_q has {inputs_q.shape[-1]} features, expected in_features={self.in_features}")
        query = self.query(inputs_q, out_sharding=qkv_sharding)
        key = self.key(inputs_k, out_sharding=qkv_sharding)
        value = self.value(inputs_v, out_sharding=qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        if self.sinks is not None:
            options = {"sinks": self.sinks[...]} | options

        variables = self._cache_variables() if (self.decode if decode is None else decode) else []
        heads, cache = attend(
            self,
            query,
            key,
            value,
            cache=Cache(*(variable[...] for variable in variables)) if variables else None,
            positions=input_positions,
            dropout_rng=self._dropout_rng(deterministic, rngs),
            sow_weights=sow_weights,
            options=options,
        )
        for variable, array in zip(variables, cache or (), strict=True):
            variable.set_value(array)
        return self.out(heads, out_sharding=out_sharding)

    def init_cache(self, input_shape: Shape, dtype: Dtype | None = None) -> None:
        """Makes an empty cache for inputs of `[..., capacity, in_features]`, by default in the module's dtype."""
        super().init_cache(input_shape, dtype or self.dtype or jnp.float32)

    def _cache_variables(self) -> list[nnx.Cache]:
        if self.cached_key is None or self.cached_value is None or self.cache_index is None:
            raise ValueError("decode=True needs a cache: call init_cache first")
        return [self.cached_key, self.cached_value, self.cache_index]

    def _dropout_rng(self, deterministic: bool | None, rngs: nnx.Rngs | nnx.RngStream | None) -> jax.Array | None:
        if self.dropout_rate == 0:
            return None
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError("dropout needs `deterministic`: give it to the constructor or the call")
        if deterministic:
            return None
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("dropout needs `rngs` in the call, because the module was made with keep_rngs=False")
        return stream()
