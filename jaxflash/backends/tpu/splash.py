"""Calls splash attention's three kernels on one batch entry.

Its public function cannot give L together with gradients, nor take the O and L of a longer row, as ring attention
needs. So this calls the private functions beneath it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
    DEFAULT_MASK_VALUE,
    BlockSizes,
    QKVLayout,
    _splash_attention_bwd_dkv,
    _splash_attention_bwd_dq,
    _splash_attention_forward,
)

from jaxflash.backends.tpu.blocks import LANES, Visibility
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec


class _Entry:
    """The arrays in splash's form: `[heads, tokens, size]`, padded with zeros, and the query already scaled."""

    def __init__(self, spec: Spec, operands: Operands) -> None:
        self.visibility = visibility = Visibility(spec, operands)
        # TPUs have no float16 products.
        self.dtype = jnp.bfloat16 if operands.query.dtype == jnp.bfloat16 else jnp.float32
        self.precision = "default" if self.dtype == jnp.bfloat16 else "highest"
        self.scale = spec.scale if operands.scale is None else spec.scale * operands.scale[:, None]
        self.query = self.pack(operands.query.astype(jnp.float32) * self.scale, visibility.live_queries)
        self.key, self.value = (self.pack(array, visibility.live_keys) for array in (operands.key, operands.value))
        self.options: dict[str, Any] = {
            "is_mqa": False,
            "mask_value": DEFAULT_MASK_VALUE,
            "mask_function": visibility.in_window if visibility.has_window else None,
            "attn_logits_soft_cap": spec.softcap,
            "interpret": spec.platform != "tpu",
        }

    def pack(self, array: jax.Array, is_live: jax.Array) -> jax.Array:
        """Tokens that are not live may hold NaN, which a zero weight would not cancel."""
        tokens, _, size = array.shape
        padded = jnp.pad(array.astype(self.dtype), ((0, is_live.size - tokens), (0, 0), (0, -size % LANES)))
        return jnp.where(is_live[:, None, None], padded, 0).swapaxes(0, 1)

    def pack_rows(self, array: jax.Array) -> jax.Array:
        """One number for each query and head."""
        is_live = self.visibility.live_queries
        return jnp.where(is_live, jnp.pad(array.T, ((0, 0), (0, is_live.size - len(array)))), 0)


def _unpack(array: jax.Array, tokens: int, size: int) -> jax.Array:
    return array.swapaxes(0, 1)[:tokens, :, :size]


def forward(spec: Spec, operands: Operands) -> Outputs:
    entry, queries = _Entry(spec, operands), len(operands.query)
    visibility = entry.visibility
    with jax.default_matmul_precision(entry.precision), jax.enable_x64(False):
        out, (lse,) = _splash_attention_forward(
            visibility.keys_of_queries(),
            entry.query,
            entry.key,
            entry.value,
            visibility.ids,
            operands.sinks,
            block_sizes=BlockSizes(visibility.blocks.queries.size, visibility.blocks.keys.size),
            residual_checkpoint_name=None,
            save_residuals=True,
            **entry.options,
        )
    out, lse = _unpack(out, queries, operands.value.shape[-1]), lse.T[:queries]
    # Splash hides a pair with a finite score, so a row that sees nothing holds a mean of values, or NaN.
    is_empty = lse <= DEFAULT_MASK_VALUE / 2
    out = jnp.where(is_empty[..., None], 0, out).astype(operands.query.dtype)
    return Outputs(out, jnp.where(is_empty, -jnp.inf, lse), jnp.zeros_like(lse))


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents) -> Gradients:
    """Every gradient. XLA drops the kernels of those that nobody reads."""
    assert outputs.lse is not None and outputs.row_max is not None
    entry, queries, keys = _Entry(spec, operands), len(operands.query), len(operands.key)
    visibility, is_empty = entry.visibility, outputs.lse == -jnp.inf
    is_live = visibility.live_queries[:queries, None, None]
    d_out = jnp.where(is_empty[..., None], 0, cotangents.out)
    lse = jnp.where(is_empty, 0, outputs.row_max + outputs.lse)
    delta = _delta(operands, outputs, cotangents)

    arrays: Any = (entry.query, entry.key, entry.value, visibility.ids, None)
    arrays += (entry.pack_rows(lse), entry.pack(d_out, visibility.live_queries), entry.pack_rows(delta))
    options: dict[str, Any] = dict.fromkeys(("q_layout", "k_layout", "v_layout"), QKVLayout.HEAD_DIM_MINOR)
    options |= entry.options | {"bq": visibility.blocks.queries.size, "bkv": visibility.blocks.keys.size}
    with jax.default_matmul_precision(entry.precision), jax.enable_x64(False):
        d_scaled = _splash_attention_bwd_dq(*arrays, mask_info=visibility.keys_of_queries(), **options)
        _, d_key, d_value = _splash_attention_bwd_dkv(
            *arrays,
            mask_info=visibility.queries_of_keys(),
            bkv_compute=options["bkv"],
            use_fused_bwd_kernel=False,
            **options,
        )
    d_scaled = _unpack(d_scaled, queries, operands.query.shape[-1]).astype(jnp.float32)
    return Gradients(
        query=d_scaled * entry.scale,
        key=_unpack(d_key, keys, operands.key.shape[-1]),
        value=_unpack(d_value, keys, operands.value.shape[-1]),
        sinks=None if operands.sinks is None else -(jnp.exp(operands.sinks - lse) * delta).sum(0),
        scale=spec.scale * (d_scaled * jnp.where(is_live, operands.query, 0)).sum((0, 2)),
    )


def _delta(operands: Operands, outputs: Outputs, cotangents: Cotangents) -> jax.Array:
    """`rowsum(dO * O) - dL`. The cotangents of padding and of empty rows may hold anything."""
    delta = (cotangents.out.astype(jnp.float32) * outputs.out).sum(-1)
    if operands.query_lengths is not None:
        delta = jnp.where(jnp.arange(len(delta))[:, None] < operands.query_lengths, delta, 0)
    return jnp.where(outputs.lse == -jnp.inf, 0, delta if cotangents.lse is None else delta - cotangents.lse)
