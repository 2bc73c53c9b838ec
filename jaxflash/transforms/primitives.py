"""The primitives' rules for types, vmap and pruning. Those for derivatives are in `directions`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import batching, mlir, partial_eval

from jaxflash.backends import dispatch
from jaxflash.backends.reference.derivatives import moved_by
from jaxflash.core import checks, jax_internals, paging
from jaxflash.core.spec import (
    MAX_TOKENS,
    OPERANDS,
    OUTPUTS,
    Cotangents,
    Gradients,
    Operands,
    Outputs,
    Spec,
    Wanted,
    saved_part,
)
from jaxflash.transforms import debugging, directions, lowering
from jaxflash.transforms.passes import PRIMITIVES, Pass


def forward(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> Outputs:
    """The forward pass. A forced implementation refuses it if it could not go on to give the `wanted` gradients."""
    return Pass(spec, wanted if spec.implementation else None).bind(operands)


def backward(spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted) -> Gradients:
    """The backward pass, whose gradients have the types of their operands."""
    if not any(wanted):
        return Gradients()
    spec, outputs = saved_part(spec, outputs)
    return Pass(spec, wanted, is_backward=True).bind(operands, outputs, cotangents)


def register_platform(platform: str) -> None:
    """Gives a platform a lowering of its own. A plugin calls this once JAX knows its platform."""
    for primitive in PRIMITIVES:
        mlir.register_lowering(primitive, functools.partial(lowering.lower, platform=platform), platform=platform)


def _evaluate(*leaves: jax.Array, call: Pass, tree: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        results = debugging.checked(call.primitive.name, lambda: _compiled(*leaves, call=call, tree=tree))
    return jax.tree.leaves(results)


@functools.partial(jax.jit, static_argnames=("call", "tree"))
def _compiled(*leaves: jax.Array, call: Pass, tree: Any) -> Any:
    return call.bind(*tree.unflatten(leaves))


def _types(*leaves: Any, call: Pass, tree: Any) -> list[Any]:
    operands = tree.unflatten(leaves)[0]
    # vmap can take a call beyond the limits.
    checks.limits("query", operands.query.shape)
    checks.limits("key", operands.key.shape)
    return jax.tree.leaves(call.result_types(operands))


def _vmap(axis: Any, leaves: Sequence[jax.Array], dims: Sequence[int | None], *, call: Pass, tree: Any) -> Any:
    """Adds a leading batch axis."""
    if all(dim is None for dim in dims):
        results = call.primitive.bind(*leaves, call=call, tree=tree)
        return results, [None] * len(results)

    def spread(array: jax.Array) -> jax.Array:
        if array.shape[0] == axis.size:
            return array
        return batching.broadcast(array[0], axis.size, 0, axis.explicit_mesh_axis)

    def spread_like(array: jax.Array, other: jax.Array) -> jax.Array:
        return array if other.shape[0] == 1 else spread(array)

    leading = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims, strict=True)]
    operands, *others = tree.unflatten(leading)
    saved = [argument for argument in others if not isinstance(argument, Gradients)]
    steps = others[len(saved) :]
    if operands.page_table is not None:
        spec, operands = _join_pools(call.spec, operands, spread)
        call = call._replace(spec=spec)
    shared = [name for name, row in OPERANDS.items() if row.broadcasts]
    shared += paging.POOLED * (operands.page_table is not None)
    kept = {name: getattr(operands, name) for name in shared}
    operands, *saved = jax.tree.map(spread, (operands._replace(**dict.fromkeys(shared)), *saved))
    operands = operands._replace(**kept)
    if call.is_backward and call.wanted is not None:
        # Each entry needs a gradient of its own, even of what the entries share.
        operands = operands.replacing(jax.tree.map(spread, call.wanted.select(operands)))
    # A direction has the shapes of the operands that it moves.
    for step in steps:
        operands = operands.replacing(jax.tree.map(spread_like, moved_by(step, operands), step))
    steps = [jax.tree.map(spread_like, step, moved_by(step, operands)) for step in steps]
    results = jax.tree.leaves(call.bind(operands, *saved, *steps))
    return results, [0] * len(results)


def _join_pools(spec: Spec, operands: Operands, spread: Any) -> tuple[Spec, Operands]:
    """Makes one pool out of those that vmap maps over: of more pages if it is plain, and otherwise of more layers."""
    pools = {name: getattr(operands, name) for name in paging.POOLED}
    if all(array.shape[0] == 1 for array in jax.tree.leaves(pools)):
        return spec, operands
    pool, pools = paging.pool_of(spec, operands), jax.tree.map(spread, pools)
    count, layers = pools["key"].shape[0], pool.layers(operands.key) if pool.pages else 1
    checks.at_most("key_pages", count * layers * pool.step("layer"), MAX_TOKENS, "tokens")

    def join(array: jax.Array) -> jax.Array:
        return jnp.expand_dims(jax.lax.collapse(array, 0, -2), range(array.ndim - 3))

    def own(indices: Any, size: int) -> jax.Array:
        indices = spread(indices)
        return jnp.clip(indices, 0, size - 1) + size * jax.lax.broadcasted_iota(jnp.int32, indices.shape, 0)

    operands = operands._replace(**jax.tree.map(join, pools))
    if spec.pool is None:
        return spec, operands._replace(page_table=own(operands.page_table, pool.pages))
    layer = jnp.zeros(operands.query.shape[:-3], jnp.int32) if operands.layer is None else operands.layer
    return dataclasses.replace(spec, pool=pool._replace(is_layered=True)), operands._replace(layer=own(layer, layers))


def _prune(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Stops asking the kernel for results that nothing reads."""
    equation = others[-1]  # JAX 0.12 passes one more argument before it
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    if call.is_tangent:
        return [True] * len(equation.invars), equation
    if call.is_backward:
        remaining = iter(used)
        call = call._replace(wanted=Wanted.where(lambda is_wanted: is_wanted and next(remaining), call.wanted))
        stays = used
    else:
        operands = equation.params["tree"].unflatten(variable.aval for variable in equation.invars)[0]
        flags = [OUTPUTS[name].asked_by for name in Outputs.names(call.spec, operands)]
        read = {None, *(flag for flag, is_used in zip(flags, used, strict=True) if is_used)}
        unread: dict[str, Any] = {flag: False for flag in flags if flag is not None and flag not in read}
        spec, stays = dataclasses.replace(call.spec, **unread), [flag in read for flag in flags]
        call = Pass(spec, call.wanted if spec.residuals else None)
    kept = list(itertools.compress(equation.outvars, stays))
    return [True] * len(equation.invars), equation.replace(outvars=kept, params={**equation.params, "call": call})


directions.register_rules()
for _primitive in PRIMITIVES:
    _primitive.multiple_results = True
    _primitive.def_impl(_evaluate)
    _primitive.def_abstract_eval(_types)
    batching.fancy_primitive_batchers[_primitive] = _vmap
    partial_eval.dce_rules[_primitive] = _prune
    mlir.register_lowering(_primitive, lowering.lower)
    jax_internals.primitives_that_need_devices.add(_primitive)
    if jax_internals.check_for_nan is not None:
        jax_internals.checkify_rules[_primitive] = functools.partial(jax_internals.check_for_nan, _primitive)
for _platform in dispatch.DEFAULTS.keys() - {dispatch.ASCEND_PLATFORM}:
    register_platform(_platform)
