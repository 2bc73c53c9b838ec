"""Traces `score_mod` and `mask_mod` into the expressions of a `Spec`, and the arrays that they read."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.arguments.functions import graph, hoisting, indexing, joining
from jaxflash.arguments.functions.hoisting import Frame, NewKeys
from jaxflash.arguments.functions.lowering import Captured, Lowering
from jaxflash.arguments.options import Options
from jaxflash.core.expressions import MaskMod, ScoreMod, intervals, nodes
from jaxflash.core.spec import MAX_TAIL, Operands, Spec, wide_dtype

__all__ = ["Frame", "NewKeys", "attach", "jit_without_functions", "with_origin"]


def jit_without_functions(*static_argnums: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for a function whose first argument is `Options`, but not around `score_mod` or `mask_mod`.

    jit would know those by their identity: it would compile for each new lambda, and keep what an old one closed over.
    The kernel's own jit knows them by their expressions.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted = jax.jit(function, static_argnums=(0, *static_argnums))

        def run(options: Options, *arguments: Any) -> Any:
            if not options.has_functions:
                return jitted(options, *arguments)
            given = (
                x if place in static_argnums else jax.tree.map(_as_array, x) for place, x in enumerate(arguments, 1)
            )
            return function(options, *given)

        return run

    return decorate


def attach(options: Options, spec: Spec, operands: Operands, frame: Frame) -> tuple[Spec, Operands]:
    """The call with the options' two functions in it."""
    if not options.has_functions:
        return spec, operands
    dtype = wide_dtype(operands.query.dtype)
    graphs = {
        name: indexing.without_rows(graph.trace(name, function, dtype), frame)
        for name, function in (("score_mod", options.score_mod), ("mask_mod", options.mask_mod))
        if function is not None
    }
    if 0 in (*frame.batch, frame.queries, frame.keys):
        return spec, operands
    for name, result in graphs.items():
        hoisting.warn_if_quadratic(name, result, frame)
    captured = Captured(frame, dtype, spec.reproducible)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        lowered = {name: Lowering(name, result, captured) for name, result in graphs.items()}
        if "score_mod" in lowered:
            spec = dataclasses.replace(spec, score_mod=_score_mod(lowered["score_mod"], operands.bias is not None))
        if "mask_mod" in lowered:
            mask = lowered["mask_mod"].node
            bounds = intervals.tile_bounds(mask, captured)
            spec = dataclasses.replace(spec, mask_mod=MaskMod(nodes.flatten([mask]), nodes.flatten(bounds)))
    moving = set(spec.score_mod.arrays if spec.score_mod else ())
    arrays = [x if number in moving else jax.lax.stop_gradient(x) for number, x in enumerate(captured.arrays)]
    if len(arrays) > MAX_TAIL:
        spec, arrays = joining.joined(spec, arrays, apart=moving | ({0} if frame.has_blocks else set()))
    if len(arrays) > MAX_TAIL:
        raise ValueError(
            f"score_mod and mask_mod may bring at most {MAX_TAIL} arrays into the kernel, but bring {len(arrays)}. "
            f"{len(moving)} of them are floats that score_mod reads, which stay apart for their gradients."
        )
    return spec, operands._replace(captured=tuple(arrays))


def with_origin(operands: Operands, first_query: Any, first_key: Any) -> Operands:
    """One block of a call whose frame `has_blocks`."""
    if not operands.captured:
        return operands
    origin, *others = operands.captured
    return operands._replace(captured=(origin + jnp.stack([first_query, first_key]).astype(jnp.int32), *others))


def _score_mod(lowering: Lowering, has_bias: bool) -> ScoreMod:
    score = lowering.node
    if has_bias:  # a key that the bias hides stays hidden
        score = nodes.select(nodes.SCORE.equals(-math.inf), -math.inf, score)
    by_score, by_lookup = lowering.derivatives()
    needed = set(nodes.in_order([score]))
    lookups = [lookup for lookup in by_lookup if lookup in needed]
    pairs = [node for lookup in lookups for node in (lookup.operands[0], by_lookup[lookup])]
    arrays = tuple(lookup.value for lookup in lookups)
    return ScoreMod(nodes.flatten([score]), nodes.flatten([score, by_score, *pairs]), arrays)


def _as_array(array: Any) -> jax.Array:
    """What jit would have made of it."""
    return array if isinstance(array, jax.Array) else jnp.asarray(array)
