"""The XLA FFI calling convention that the native backends share. xla_ffi/call.h is its other end."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxflash.backends.ffi import header, presentation
from jaxflash.core import paging
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted, value_size

# For each target, the digest of the headers that its handler was built from. It refuses a call that carries another.
registered_targets: dict[str, int] = {}


def load(name: str, platform: str) -> ModuleType:
    """Imports an extension module, and makes its handlers known to XLA."""
    extension = importlib.import_module(f"jaxflash.backends.{name}")
    if getattr(extension, "TABLE_DIGEST", None) != header.digest():
        raise ImportError(f"{name} was built from another table of operands; rebuild it")
    for target, handler in extension.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
        if target not in registered_targets:
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
            registered_targets[target] = extension.ABI
    return extension


def forward(target: str, spec: Spec, operands: Operands, *, scratch_bytes: int = 0, **attributes: Any) -> Outputs:
    """Calls a forward handler. It gets `scratch_bytes` for each batch entry and KV head, as one block."""
    return _call(target, spec, (operands,), Outputs.shapes(spec, operands), scratch_bytes, attributes)


def backward(
    target: str,
    spec: Spec,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
    wanted: Wanted,
    direction: Gradients | None = None,
    *,
    scratch_bytes: int = 0,
    bias_gradient_dtype: DTypeLike = jnp.float32,
    **attributes: Any,
) -> Gradients:
    """Calls a backward handler, which must write every element of each wanted gradient, or of its derivative."""
    results = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), wanted.select(operands))
    if wanted.bias:
        results = results._replace(bias=jax.ShapeDtypeStruct(results.bias.shape, bias_gradient_dtype))
    arguments = operands, outputs, cotangents, header.Tangents(*direction or ())
    return _call(target, spec, arguments, results, scratch_bytes, attributes)


def tangent(
    target: str,
    spec: Spec,
    operands: Operands,
    outputs: Outputs,
    direction: Gradients,
    *,
    scratch_bytes: int = 0,
    **attributes: Any,
) -> Outputs:
    """Calls a handler that gives the tangents of the output and of L."""
    shapes = Outputs.shapes(spec, operands)
    arguments, results = (
        (operands, outputs, header.Tangents(*direction)),
        header.Tangents(out=shapes.out, lse=shapes.lse),
    )
    tangents = _call(target, spec, arguments, results, scratch_bytes, attributes)
    return Outputs(tangents.out, tangents.lse)


def _pool_sizes(spec: Spec, operands: Operands) -> dict[str, np.int64]:
    if operands.page_table is None:
        return {}
    pool = paging.pool_of(spec, operands)
    sizes = {f"{axis}_step": pool.step(axis) for axis in ("layer", "page", "slot", "side", "head")}
    sizes |= {"layers": pool.layers(operands.key), "pages": pool.pages}
    sizes["value_row_size"] = operands.value.shape[-1] // pool.run
    return {name: np.int64(size) for name, size in sizes.items()}


def _as_stored(spec: Spec, operands: Operands) -> Operands:
    """Undoes the reshaping of pools, so that XLA drops both steps. Around an axis of size 1, either may copy."""
    if operands.page_table is None:
        return operands
    pool = paging.pool_of(spec, operands)

    def stored(name: str, array: jax.Array) -> jax.Array:
        return array.reshape(pool.stored_shape(array)[: -1 if name.endswith("scales") else None])

    pools = {name: getattr(operands, name) for name in paging.POOLED}
    return operands._replace(**{name: stored(name, array) for name, array in pools.items() if array is not None})


def _call(
    target: str,
    spec: Spec,
    arguments: tuple[Any, ...],
    results: Any,
    scratch_bytes: int,
    attributes: Mapping[str, Any],
) -> Any:
    operands = arguments[0]
    *batch, queries, heads, head_size = operands.query.shape
    kv_heads = operands.key.shape[-2]
    scratch = jax.ShapeDtypeStruct((*batch, kv_heads, scratch_bytes), jnp.uint8) if scratch_bytes else None
    attributes = dict(
        abi=np.int64(registered_targets[target]),
        arguments=np.array([slot for group in arguments for slot in header.slots(group)], np.int32),
        results=np.array(header.slots(results) + [header.SCRATCH_SLOT] * bool(scratch_bytes), np.int32),
        batch_rank=np.int64(len(batch)),
        queries=np.int64(queries),
        keys=np.int64(paging.capacity(spec, operands)),
        group=np.int64(heads // kv_heads),
        head_size=np.int64(head_size),
        value_size=np.int64(value_size(spec, operands)),
        **_pool_sizes(spec, operands),
        **header.scalars(spec),
        **attributes,
    )
    if spec.devices > 1:
        return presentation.call(target, spec.devices, arguments, results, scratch_bytes, attributes)
    arguments = (_as_stored(spec, operands), *arguments[1:])
    shapes, tree = jax.tree.flatten((results, scratch))
    return jax.tree.unflatten(tree, jax.ffi.ffi_call(target, shapes)(*jax.tree.leaves(arguments), **attributes))[0]
