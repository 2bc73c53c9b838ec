"""Lowers a primitive: picks the backend for the platform, and a way to split its call over the devices.

| The call lies on                            | It is split by                                       |
| one device, or in a fully manual shard_map  | nothing                                              |
| explicit mesh axes                          | a shard_map that follows the query's type            |
| automatic axes, and needs no spare copies   | XLA, from `backends.ffi.presentation`                |
| automatic axes, otherwise                   | `sharding.automatic`; failing that, the presentation |
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jaxflash.backends import dispatch
from jaxflash.backends.ffi import presentation
from jaxflash.core import jax_internals, meshes
from jaxflash.core.warning import warn_caller
from jaxflash.sharding import automatic
from jaxflash.sharding.partition import Partition
from jaxflash.transforms.passes import Pass


def lower(context: mlir.LoweringRuleContext, *values: Any, call: Pass, tree: Any, platform: str | None = None) -> Any:
    types = tree.unflatten(context.avals_in)
    arguments, results = _shapes(types), _shapes(call.result_types(types[0]))
    platform = platform or " and ".join(context.platforms or context.module_context.platforms)
    spec = dataclasses.replace(call.spec, platform=platform)
    choice = call._replace(spec=spec).choose(*arguments)
    if dispatch.is_empty(arguments[0]):
        # Nothing is left to split, and XLA can crash on a shard_map of empty arrays.
        return _emit(context, values, tree, call.run_reference)
    mesh = meshes.mesh_of(types)
    if mesh.explicit_axes:
        # Binding the call again, on one device's pieces, comes back here with the mesh axes manual.
        return _emit(context, values, tree, _on_explicit_axes(call.bind, mesh, types, call.result_types(types[0])))
    if choice.is_fallback:
        message = f"jaxflash falls back to blockwise jnp, which is slow, because {choice.reason}"
        warn_caller(message, dispatch.FallbackWarning)

    is_presentable = dispatch.IMPLEMENTATIONS[choice.implementation].is_presentable
    is_opaque = not is_presentable and choice.implementation != "reference"
    devices = automatic_devices(context)
    would_copy = is_presentable and presentation.makes_copies(arguments[0], devices)
    if devices > 1 and (is_opaque or would_copy) and automatic.is_available(context):
        description = f"{call} {platform} {choice.implementation}"
        return automatic.lower(context, values, call.bind, arguments, results, description)

    spec = dataclasses.replace(spec, devices=devices)
    return _emit(context, values, tree, functools.partial(call._replace(spec=spec).run, choice.backend))


def _emit(context: mlir.LoweringRuleContext, values: Any, tree: Any, function: Callable[..., Any]) -> Any:
    def flat(*leaves: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(function(*tree.unflatten(leaves)))
        return [result.astype(aval.dtype) for result, aval in zip(results, context.avals_out, strict=True)]

    # Varying axes have done their job by now, and Pallas would ask the backend about them.
    types = jax.tree.map(lambda x: jax.core.ShapedArray(x.shape, x.dtype, sharding=x.sharding), list(context.avals_in))
    with jax_internals.check_vma(False):
        return mlir.lower_fun(flat)(context.replace(avals_in=types), *values)


def _shapes(types: Any) -> Any:
    return jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape, aval.dtype), types)


def automatic_devices(context: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may split the call over."""
    axes: Any = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def _on_explicit_axes(function: Callable[..., Any], mesh: Any, arguments: Any, results: Any) -> Callable[..., Any]:
    query = arguments[0].query
    partition = Partition.following(mesh, query.shape, query.sharding.spec)
    asked = jax.tree.map(lambda aval: aval.sharding.spec, results)
    argument_specs, result_specs = partition.argument_specs(arguments), partition.result_specs(results, asked)
    mapped = jax.shard_map(
        partition.local(function, arguments, results, result_specs),
        mesh=mesh,
        in_specs=argument_specs,
        out_specs=result_specs,
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )

    def run(*arrays: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.reshard(mapped(*jax.sharding.reshard(arrays, argument_specs)), asked)

    return run
