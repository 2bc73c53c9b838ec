"""The TPU backend, over JAX's own splash attention kernels. Off a TPU they are interpreted."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.backends import blockwise
from jaxflash.backends.protocol import BASICS
from jaxflash.backends.tpu import blocks, splash
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

SERVES = (BASICS - {"bias", "mask"}) | {"softcap"}

# Splash pads the queries to 128 and wants a transposed copy of the keys, neither of which pays for so few queries.
_FEW_QUERIES = 16
# Splash takes a query that was rounded after scaling, and L as one float32. Both errors grow with L.
_LARGEST_L = 128


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    return None


def kernel(spec: Spec, operands: Operands) -> str:
    # XLA cannot split a Pallas kernel over devices by itself.
    suits = spec.devices == 1 and operands.query.shape[-3] > _FEW_QUERIES and blocks.Blocks.of(spec, operands).fit
    return "splash" if suits else "blockwise"


def forward(spec: Spec, operands: Operands) -> Outputs:
    if kernel(spec, operands) == "blockwise":
        return blockwise.forward(spec, operands)
    outputs = _for_each_entry(splash.forward, spec, operands)
    with_l = dataclasses.replace(spec, residuals=True)
    return jax.lax.cond(_is_huge(outputs), lambda: blockwise.forward(with_l, operands), lambda: outputs)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    def by_blocks() -> Gradients:
        return like_operands(blockwise.backward(spec, operands, outputs, cotangents, wanted))

    def by_splash() -> Gradients:
        return like_operands(_for_each_entry(splash.backward, spec, operands, outputs, cotangents))

    def like_operands(gradients: Gradients) -> Gradients:
        return jax.tree.map(lambda one, like: one.astype(like.dtype), wanted.select(gradients), wanted.select(operands))

    if kernel(spec, operands) == "blockwise":
        return by_blocks()
    return jax.lax.cond(_is_huge(outputs), by_blocks, by_splash)


def _is_huge(outputs: Outputs) -> jax.Array:
    assert outputs.lse is not None and outputs.row_max is not None
    return ((outputs.lse != -jnp.inf) & ~(jnp.abs(outputs.row_max + outputs.lse) <= _LARGEST_L)).any()


def _for_each_entry(function: Any, spec: Spec, *arrays: Any) -> Any:
    """Splash takes one batch entry at a time."""
    batch = arrays[0].query.shape[:-3]
    flat = jax.tree.map(lambda array: jax.lax.collapse(array, 0, len(batch)), arrays)
    mapped = jax.vmap(lambda entry: function(spec, *entry))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and mesh.auto_axes:
        # These axes have one device each, but Pallas wants every axis of the mesh to be manual, or none.
        whole = jax.P()
        mapped = jax.shard_map(mapped, in_specs=whole, out_specs=whole, axis_names=set(mesh.auto_axes), check_vma=False)
    return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), mapped(flat))
