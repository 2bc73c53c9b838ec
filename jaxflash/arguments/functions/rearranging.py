"""JAX's primitives that only move elements, in NumPy. The derivative of each uses only these, and sums."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _broadcast(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, filler: np.ndarray, padding_config: Sequence[tuple[int, int, int]], **_: Any) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        size = x.shape[axis]
        index, beyond = np.divmod(np.arange(-low, size + interior * max(size - 1, 0) + high), interior + 1)
        is_element = (beyond == 0) & (index >= 0) & (index < size)
        x = np.insert(x, size, filler, axis).take(np.where(is_element, index, size), axis)
    return x


# Each takes a primitive's operands and parameters. It gives the elements of its result in order, or a list of results.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "squeeze": lambda x, **_: x,
    "reshape": lambda x, dimensions, **_: x if dimensions is None else x.transpose(dimensions),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
}
