"""Splits a call on an automatic mesh, whose shardings are known only once XLA has chosen them."""

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxflash.backends.cuda import compiler
from jaxflash.core.jax_internals import partitioning_callbacks
from jaxflash.core.spec import HEAD_AXES, map_fields
from jaxflash.sharding.partition import Partition


def is_available(context: mlir.LoweringRuleContext) -> bool:
    """It needs real devices and a call back into Python, so it serves neither `jax.export` nor `shard_map`."""
    module = context.module_context
    return (
        partitioning_callbacks is not None
        and getattr(module.axis_context, "device_assignment", None) is not None
        and not module.lowering_parameters.for_export
        and jax.config.jax_use_shardy_partitioner  # type: ignore[attr-defined]
    )


def lower(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    function: Callable[..., Any],
    arguments: Any,
    results: Any,
    description: str,
) -> Any:
    """Emits `function`, to be run on each device's pieces. `description` must tell it from any other function."""
    axis_context: Any = context.module_context.axis_context
    sizes = getattr(axis_context.abstract_mesh, "axis_sizes", None) or (axis_context.num_devices,)
    mesh = _finest_mesh(axis_context.device_assignment, sizes)

    def partition(_: Any, sharded_arguments: Any, sharded_results: Any) -> Any:
        operands = sharded_arguments[0]
        candidates = [x for x in (operands.query, operands.key, sharded_results[0]) if x is not None]
        partitions = [Partition.following(mesh, operands.query.shape, _read_spec(mesh, x)) for x in candidates]
        chosen = max(partitions, key=lambda one: one.shards)
        result_specs = chosen.result_specs(results, jax.tree.map(functools.partial(_read_spec, mesh), sharded_results))
        specs = (result_specs, chosen.argument_specs(arguments))
        shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
        return mesh, chosen.local(function, arguments, results, result_specs), *shardings

    tree = jax.tree.structure(arguments)
    partitioned = custom_partitioning(lambda *arrays: function(*arrays))
    rule, factor_sizes = _sharding_rule(arguments, results, mesh.size)
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule, **factor_sizes)
    emitted = mlir.lower_fun(lambda *leaves: jax.tree.leaves(partitioned(*jax.tree.unflatten(tree, leaves))))(
        context, *values
    )
    _name_by_content(context, emitted[0].owner, f"{description} {arguments} {sizes} {jax.config.jax_enable_x64}")  # type: ignore[attr-defined]
    return emitted


def _sharding_rule(arguments: Any, results: Any, devices: int) -> tuple[str, dict[str, Any]]:
    """Ties together the axes of equal meaning and size. Also gives the size of a factor that shapes do not show."""
    query, key = arguments[0].query.shape, arguments[0].key.shape
    # Tying a few KV heads to more query heads would split their gradient in a way that then needs a gather.
    is_grouped = 1 < key[-2] < query[-2] and key[-2] % np.gcd(query[-2], devices) == 0
    head_factors = {query[-2]: "(kv group)" if is_grouped else "heads", key[-2]: "kv"}
    counter = itertools.count()

    def factors(name: str, array: Any) -> str:
        names = [f"other{next(counter)}" for _ in array.shape]
        for axis, size in enumerate(query[:-3]):
            if array.shape[axis] == size:
                names[axis] = f"batch{axis}"
        if name in HEAD_AXES and array.shape[HEAD_AXES[name]] > 1:
            names[HEAD_AXES[name]] = head_factors[array.shape[HEAD_AXES[name]]]
        return " ".join(names)

    rule = " -> ".join(", ".join(jax.tree.leaves(map_fields(factors, tree))) for tree in (arguments, results))
    return rule, {"group": query[-2] // key[-2]} if is_grouped else {}


def _finest_mesh(devices: Sequence[Any], sizes: Sequence[int]) -> jax.sharding.Mesh:
    """The mesh with its axes cut into primes, because XLA may split an array over a part of an axis."""
    primes = []
    for size in sizes:
        for factor in range(2, size + 1):
            while size % factor == 0:
                primes.append(factor)
                size //= factor
    return jax.sharding.Mesh(np.array(devices).reshape(primes), tuple(f"part{axis}" for axis in range(len(primes))))


def _read_spec(mesh: jax.sharding.Mesh, array: jax.ShapeDtypeStruct) -> jax.P:
    """The mesh axes that split each axis of an array. A mistake here would cost a transfer, never a wrong value."""
    # Any multiple of the device count divides evenly.
    pieces = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps: list[list[tuple[int, str]]] = [[] for _ in array.shape]
    for name, neighbour in zip(mesh.axis_names, np.eye(len(mesh.axis_names), dtype=int), strict=True):
        moved = zip(pieces[mesh.devices.flat[0]], pieces[mesh.devices[tuple(neighbour)]], strict=True)
        for axis, (first, second) in enumerate(moved):
            if first != second:
                steps[axis].append((second.start - first.start, name))
                break
    return jax.P(*(tuple(name for _, name in sorted(axis, reverse=True)) or None for axis in steps))


def _name_by_content(context: mlir.LoweringRuleContext, operation: Any, description: str) -> None:
    """JAX names the callback by its address, which differs in each process and so defeats the persistent cache."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("JAXFLASH_"))
    name = hashlib.sha256(f"{_source_digest()} {settings} {description}".encode()).hexdigest()
    callback = partitioning_callbacks[operation.attributes["backend_config"].value.encode()]
    context.module_context.add_keepalive(partitioning_callbacks.setdefault(name.encode(), callback))
    # The second copy still tells calls apart where JAX is set to leave the first out of its cache key.
    operation.attributes["backend_config"] = operation.attributes["jaxflash.call"] = ir.StringAttr.get(name)


@functools.cache
def _source_digest() -> str:
    """The kernels are emitted after the cache lookup, so their source has to stand in for them.

    In an editable install, the CUDA kernels lie outside the package.
    """
    digest = hashlib.sha256()
    for path in sorted({*Path(__file__).parents[1].rglob("*"), *compiler.KERNELS.rglob("*")}):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()
