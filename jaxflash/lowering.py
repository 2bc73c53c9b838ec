"""Lowers a primitive: picks the backend for the platform, and emits its call."""

import dataclasses
import warnings
from typing import Any

import jax
from jax.interpreters import mlir

from jaxflash import dispatch
from jaxflash.passes import Pass


def lower(context: mlir.LoweringRuleContext, *values: Any, call: Pass, tree: Any, platform: str | None = None) -> Any:
    platform = platform or " and ".join(context.platforms or context.module_context.platforms)
    call = call._replace(spec=dataclasses.replace(call.spec, platform=platform))
    types = tree.unflatten(context.avals_in)
    shapes = jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape, aval.dtype), types[0])
    choice = dispatch.choose(call.spec, shapes, call.wanted)
    if choice.is_fallback:
        message = f"jaxflash falls back to the reference, which takes quadratic memory, because {choice.reason}"
        warnings.warn(message, dispatch.FallbackWarning, stacklevel=1)

    def emit(*leaves: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(call.run(choice.backend, *tree.unflatten(leaves)))
        return [result.astype(aval.dtype) for result, aval in zip(results, context.avals_out, strict=True)]

    return mlir.lower_fun(emit)(context, *values)
