"""Measures how far a backend's results and gradients are from the reference's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash.cli import machine

# Bounds on norm(error) / norm(result). Rounding alone gives about a quarter of those for 16 bits.
TOLERANCES = {"bfloat16": 1.2e-2, "float16": 1.5e-3, "float32": 2e-5}
_SUM_ALLOWANCE = 5  # the gradient of a sink is one long sum whose terms cancel


@dataclass(frozen=True)
class Trial:
    """A call on Gaussian inputs. Arrays among the options are traced."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    dtype: str = "bfloat16"
    options: dict[str, Any] = field(default_factory=dict)
    function: Callable[..., jax.Array] = jaxflash.attention
    gradients: tuple[str, ...] = ("query", "key", "value")

    def tolerance(self, result: str) -> float:
        return TOLERANCES[self.dtype] * (_SUM_ALLOWANCE if result == "d_sinks" else 1)


def _evaluate(trial: Trial, arrays: dict[str, np.ndarray], implementation: str | None) -> dict[str, np.ndarray]:
    def evaluate(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        d_out = arrays.pop("d_out")

        def attend(primals: dict[str, jax.Array]) -> jax.Array:
            return trial.function(**trial.options | arrays | primals, implementation=implementation)

        if not trial.gradients:
            return {"out": attend({})}
        out, pullback = jax.vjp(attend, {name: arrays[name] for name in trial.gradients})
        return {"out": out} | {f"d_{name}": gradient for name, gradient in pullback(d_out)[0].items()}

    return jax.device_get(jax.jit(evaluate)(arrays))


def errors(trial: Trial, implementation: str | None) -> dict[str, float]:
    """norm(error) / norm(result) of the output and each gradient, against the float32 reference on the CPU."""
    rng = np.random.default_rng(0)
    shapes = {"query": trial.query, "key": trial.key, "value": trial.key, "d_out": trial.query}
    rounded = {name: rng.standard_normal(shape).astype(jnp.dtype(trial.dtype)) for name, shape in shapes.items()}
    traced = {name: option for name, option in trial.options.items() if isinstance(option, np.ndarray)}
    with jax.default_device(machine.device_for(implementation or "")):
        results = _evaluate(trial, rounded | traced, implementation)
    with jax.default_device(jax.devices("cpu")[0]):
        widened = {name: array.astype(np.float32) for name, array in rounded.items()}
        expected = _evaluate(trial, widened | traced, "reference")
    return {
        name: float(np.linalg.norm(results[name].astype(np.float32) - exact) / np.linalg.norm(exact))
        for name, exact in sorted(expected.items(), key=lambda item: item[0] != "out")
    }
