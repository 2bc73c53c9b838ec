"""Brings arrays into the shapes that the operators take. Arrays that have them already need no operation."""

import math
from typing import Any

import jax
import jax.numpy as jnp


def one_batch_axis(tree: Any, batch: tuple[int, ...]) -> Any:
    """Merges the batch axes of each array. They stay broadcast only where all of them are."""

    def merge(array: jax.Array) -> jax.Array:
        rest = array.shape[len(batch) :]
        if math.prod(array.shape[: len(batch)]) == 1:
            return array.reshape(1, *rest)
        return jnp.broadcast_to(array, (*batch, *rest)).reshape(-1, *rest)

    return jax.tree.map(merge, tree)


def with_batch_axes(tree: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), tree)


def widen(array: jax.Array, size: int, fill: int = 0) -> jax.Array:
    """Pads each head to a size."""
    missing = size - array.shape[-1]
    return jnp.pad(array, [(0, 0), (0, 0), (0, 0), (0, missing)], constant_values=fill) if missing else array
