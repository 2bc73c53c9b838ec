"""Tells which kernel a call gets, without compiling or running it."""

import dataclasses
from typing import Any

import jax

from jaxflash.arguments import canonical, parsing
from jaxflash.backends import dispatch


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns."""

    implementation: str
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.implementation} (kernel {self.kernel}), because {self.reason}"


def explain(query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **options: Any) -> Explanation:
    """The implementation and the forward kernel that `attention` would use for these arguments, and why.

    Any array may be a `jax.ShapeDtypeStruct`. The platform is that of `query`, or the default one if it lies on no
    device. Raises what `attention` would raise.
    """
    static, arrays = parsing.parse(query, key, value, bias, mask, **options)
    specs = []

    def prepare(arrays: parsing.Arrays) -> Any:
        spec, call = canonical.dense(static, arrays)
        specs.append(spec)
        return call

    shapes = jax.eval_shape(prepare, arrays)
    spec = dataclasses.replace(specs[0], platform=_platform(query))
    choice = dispatch.choose(spec, shapes)
    return Explanation(choice.implementation, choice.backend.kernel(spec, shapes), choice.reason)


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
