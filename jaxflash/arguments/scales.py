"""Checks the scales of 8-bit arrays, and sorts each into one for each head or one for each row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.arguments.parsing import Arrays
from jaxflash.core import checks
from jaxflash.core.checks import Shape

FORWARD_ONLY = "attention over 8-bit keys and values is forward only: it cannot be differentiated"


def check(arrays: Arrays) -> None:
    for side in ("query", "key", "value"):
        scale, dtype = getattr(arrays, f"{side}_scale"), getattr(arrays, side).dtype
        if scale is not None and dtype not in checks.EIGHT_BITS:
            raise TypeError(f"{side}_scale goes with an 8-bit {side} only, but that is {dtype}")
        if scale is not None:
            checks.dtype(f"{side}_scale", scale, "a float", "an integer")


def given(arrays: Arrays, sides: tuple[str, ...] = ("key", "value")) -> dict[str, jax.Array]:
    """The float32 scales, which default to 1, of those sides that have 8 bits."""
    found = {side: getattr(arrays, f"{side}_scale") for side in sides}
    return {
        side: jnp.asarray(1 if scale is None else scale, jnp.float32)
        for side, scale in found.items()
        if getattr(arrays, side).dtype in checks.EIGHT_BITS
    }


def of_query(arrays: Arrays) -> dict[str, Any]:
    return dense(arrays, ("query",))


def dense(arrays: Arrays, sides: tuple[str, ...] = ("key", "value")) -> dict[str, Any]:
    """The operands for arrays `[..., tokens, heads, size]`."""
    operands = {}
    for side, scale in given(arrays, sides).items():
        rows = getattr(arrays, side).shape[:-1]
        checks.broadcasts(f"{side}_scale", scale, rows, "[..., tokens, heads]")
        scale = jnp.expand_dims(scale, range(len(rows) - scale.ndim))
        if scale.shape[-2] == 1:
            operands[f"{side}_head_scales"] = jnp.broadcast_to(scale[..., 0, :], (*rows[:-2], rows[-1]))
        else:
            operands[f"{side}_row_scales"] = jnp.broadcast_to(scale, rows)[..., None]
    return operands


def pooled(scales: dict[str, jax.Array], heads: Shape, merge: Callable[[jax.Array], jax.Array]) -> dict[str, Any]:
    """The operands for a pool, from checked scales. `heads` is `[..., K]`, and `merge` reshapes a pool."""
    operands = {}
    for side, scale in scales.items():
        if scale.ndim > 1:
            operands[f"{side}_row_scales"] = merge(scale[..., None])
        else:
            operands[f"{side}_head_scales"] = jnp.broadcast_to(scale, heads)
    return operands
