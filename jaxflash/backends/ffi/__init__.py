"""The XLA FFI calling convention that the native backends share. xla_ffi/call.h is its other end."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxflash.backends.ffi import presentation
from jaxflash.core import dropout
from jaxflash.core.spec import MAX_WINDOW, Cotangents, Gradients, Operands, Outputs, Spec, Wanted

# Raised whenever this convention changes, so that a stale exported program is refused. Equal to kAbi in call.h.
ABI = 1

registered_targets: set[str] = set()


def register(handlers: Mapping[str, Any], platform: str) -> None:
    """Makes an extension module's handlers known to XLA."""
    for target, handler in handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
        if target not in registered_targets:
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
            registered_targets.add(target)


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
    *,
    scratch_bytes: int = 0,
    bias_gradient_dtype: DTypeLike = jnp.float32,
    **attributes: Any,
) -> Gradients:
    """Calls a backward handler, which must write every element of each wanted gradient."""
    results: list[Any] = []
    for name, is_wanted in wanted._asdict().items():
        operand = getattr(operands, name)
        if is_wanted:
            results.append(
                jax.ShapeDtypeStruct(operand.shape, bias_gradient_dtype if name == "bias" else operand.dtype)
            )
        else:
            results.append(None)
    return _call(target, spec, (operands, outputs, cotangents), Gradients(*results), scratch_bytes, attributes)


def _presence(slots: Sequence[Any]) -> np.int64:
    return np.int64(sum(1 << index for index, slot in enumerate(slots) if slot is not None))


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
    keys, kv_heads = operands.key.shape[-3:-1]
    scratch = jax.ShapeDtypeStruct((*batch, kv_heads, scratch_bytes), jnp.uint8) if scratch_bytes else None
    attributes = dict(
        abi=np.int64(ABI),
        arguments=_presence([slot for group in arguments for slot in group]),
        results=_presence([*results, scratch]),
        batch_rank=np.int64(len(batch)),
        queries=np.int64(queries),
        keys=np.int64(keys),
        group=np.int64(heads // kv_heads),
        head_size=np.int64(head_size),
        value_size=np.int64(operands.value.shape[-1]),
        page_size=np.int64(spec.page_size or 0),
        left=np.int64(MAX_WINDOW if spec.left is None else spec.left),
        right=np.int64(MAX_WINDOW if spec.right is None else spec.right),
        offset=np.int64(spec.offset),
        scale=np.float32(spec.scale),
        softcap=np.float32(spec.softcap or 0),
        dropout_threshold=np.int64(dropout.threshold(spec.dropout_rate)),
        keep_scale=np.float32(1 / (1 - spec.dropout_rate)),
        reproducible=np.int64(spec.reproducible),
        **attributes,
    )
    if spec.devices > 1:
        return presentation.call(target, spec.devices, arguments, results, scratch_bytes, attributes)
    shapes, tree = jax.tree.flatten((results, scratch))
    return jax.tree.unflatten(tree, jax.ffi.ffi_call(target, shapes)(*jax.tree.leaves(arguments), **attributes))[0]
