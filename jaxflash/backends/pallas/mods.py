"""Evaluates `score_mod` and `mask_mod` inside a kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.core import expressions
from jaxflash.core.expressions import Expression


def evaluate(expression: Expression, captured: Sequence[Any], place: Sequence[Any], **inputs: Any) -> list[jax.Array]:
    """Its results for the batch coordinates and the head in `place`. `captured` are refs of whole arrays."""

    def lookup(array: int, index: jax.Array) -> jax.Array:
        ref = captured[array]
        leading = [np.int32(0) if size == 1 else at for at, size in zip(place, ref.shape[:-1], strict=True)]
        return ref[(*leading, jnp.clip(index, np.int32(0), np.int32(ref.shape[-1] - 1)))]

    return expressions.evaluate(expression, lookup, replacements=_NOT_IN_TRITON, **inputs)


def _round(x: jax.Array) -> jax.Array:
    below = jnp.floor(x)
    is_odd = below != 2 * jnp.floor(below / 2)
    return jnp.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


def _erf(x: jax.Array) -> jax.Array:
    """Its series near zero, and beyond that formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""

    def polynomial(x: jax.Array, *coefficients: float) -> Any:
        return coefficients[0] + x * polynomial(x, *coefficients[1:]) if len(coefficients) > 1 else coefficients[0]

    series = x * polynomial(-x * x, *(2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(6)))
    t = 1 / (1 + 0.3275911 * jnp.abs(x))
    tail = t * polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429) * jnp.exp(-x * x)
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.where(x < 0, tail - 1, 1 - tail))


_NOT_IN_TRITON = {"round": _round, "erf": _erf, "stop_gradient": lambda x: x}
