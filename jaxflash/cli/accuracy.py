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

Results = dict[str, np.ndarray]  # the output and each gradient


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


def _compile(trial: Trial, implementation: str | None, device: Any, dtype: str) -> Callable[[], Results]:
    rng = np.random.default_rng(0)
    shapes = {"query": trial.query, "key": trial.key, "value": trial.key, "d_out": trial.query}
    rounded = {name: rng.standard_normal(shape).astype(jnp.dtype(trial.dtype)) for name, shape in shapes.items()}
    inputs = {name: array.astype(jnp.dtype(dtype)) for name, array in rounded.items()}
    inputs |= {name: option for name, option in trial.options.items() if isinstance(option, np.ndarray)}

    def evaluate(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        d_out = arrays.pop("d_out")

        def attend(primals: dict[str, jax.Array]) -> jax.Array:
            return trial.function(**trial.options | arrays | primals, implementation=implementation)

        if not trial.gradients:
            return {"out": attend({})}
        out, pullback = jax.vjp(attend, {name: arrays[name] for name in trial.gradients})
        return {"out": out} | {f"d_{name}": gradient for name, gradient in pullback(d_out)[0].items()}

    with jax.default_device(device):
        compiled = jax.jit(evaluate).lower(inputs).compile()
    return lambda: jax.device_get(compiled(inputs))


def compile_trial(trial: Trial, implementation: str | None) -> Callable[[], Results]:
    """A function that runs the trial on a backend."""
    return _compile(trial, implementation, machine.device_for(implementation or ""), trial.dtype)


def expected(trial: Trial) -> Results:
    """What the float32 reference gives on the CPU."""
    return _compile(trial, "reference", jax.devices("cpu")[0], "float32")()


def errors(results: Results, exact: Results) -> dict[str, float]:
    """norm(error) / norm(result) of the output, and then of each gradient."""
    return {
        name: float(np.linalg.norm(results[name].astype(np.float32) - exact[name]) / np.linalg.norm(exact[name]))
        for name in sorted(exact, key=lambda name: name != "out")
    }
