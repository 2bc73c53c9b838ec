"""Tells which kernel a call gets, without compiling or running it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxflash.api import attention
from jaxflash.backends import dispatch
from jaxflash.transforms.passes import forward_p


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns."""

    implementation: str
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.implementation} (kernel {self.kernel}), because {self.reason}"


def explain(*arguments: Any, **options: Any) -> Explanation:
    """The implementation and the forward kernel that a call would use under `jit`, and why.

    It takes the arguments of `attention`, or another attention function and then its arguments, as in
    `explain(paged_attention, query, ...)`. Any array may be a `jax.ShapeDtypeStruct`. The platform is that of `query`,
    or the default one if it lies on no device. Raises what the function would raise.
    """
    function, *positional = arguments if arguments and callable(arguments[0]) else (attention, *arguments)
    leaves, tree = jax.tree.flatten((positional, options))
    shapes = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def call(traced: dict[int, jax.Array]) -> Any:
        positional, options = jax.tree.unflatten(tree, [traced.get(at, leaf) for at, leaf in enumerate(leaves)])
        return function(*positional, **options)

    equation = next(_kernel_calls(jax.make_jaxpr(call)(shapes).jaxpr), None)
    if equation is None:
        if options.get("implementation") is None:
            raise ValueError(f"explain needs one of jaxflash's attention functions, but {function!r} calls no kernel")
        return Explanation("reference", "jnp", "it was asked for")
    types = (jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.invars)  # type: ignore[attr-defined]
    (operands,) = equation.params["tree"].unflatten(types)
    platform = _platform(positional[0] if positional else options.get("query"))
    spec = dataclasses.replace(equation.params["call"].spec, platform=platform)
    choice = dispatch.choose(spec, operands)
    return Explanation(choice.implementation, choice.backend.kernel(spec, operands), choice.reason)


def _kernel_calls(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is forward_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _kernel_calls(inner)


def _platform(array: Any) -> str:
    """The name that lowering uses, which tells cuda from rocm where a device only says gpu."""
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
        device = next(iter(array.devices()))
    else:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = default if isinstance(default, jax.Device) else jax.devices(default)[0]
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
