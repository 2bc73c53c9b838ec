"""The piece of a call that each device runs, once it is known which mesh axes split the batch and the heads."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.core.spec import HEAD_AXES, Gradients, map_fields, wide_dtype

Axes = tuple[Any, ...]  # names of mesh axes, major first


class Partition(NamedTuple):
    """An array is split as far as its sizes allow. Devices that then hold the same piece add up its gradient."""

    mesh: Any
    batch: tuple[Axes, ...]  # for each batch axis
    heads: Axes

    @classmethod
    def following(cls, mesh: Any, shape: Sequence[int], spec: jax.P) -> "Partition":
        """Splits like this array `[*B, tokens, heads, size]`, but for its tokens, its size and any uneven split."""
        *batch, _, heads, _ = (_dividing(mesh, _axes(spec, axis), size) for axis, size in enumerate(shape))
        return cls(mesh, tuple(batch), heads)

    @property
    def shards(self) -> int:
        return math.prod(_size(self.mesh, axes) for axes in (*self.batch, self.heads))

    def argument_specs(self, arguments: Any) -> Any:
        return map_fields(lambda name, array: self._spec(name, array.shape), arguments)

    def result_specs(self, results: Any, asked: Any) -> Any:
        """A gradient is split no further than `asked`, since it would only be gathered again."""
        if not isinstance(results, Gradients):
            return self.argument_specs(results)
        return map_fields(
            lambda name, x, spec: self._spec(name, x.shape, None if name == "query" else spec), results, asked
        )

    def local(
        self, function: Callable[..., Any], arguments: Any, results: Any, result_specs: Any
    ) -> Callable[..., Any]:
        """`function` on one device's pieces of the arguments, giving its pieces of the results."""

        def run(*pieces: Any) -> Any:
            outputs = function(*map_fields(self._select, pieces, arguments))
            return map_fields(self._collect, outputs, results, result_specs)

        return run

    def _wishes(self, name: str, rank: int) -> dict[int, Axes]:
        """The mesh axes that would split each axis of an array, were it large enough."""
        wishes = dict(enumerate(self.batch))
        if name in HEAD_AXES:
            wishes[rank + HEAD_AXES[name]] = self.heads
        return wishes

    def _spec(self, name: str, shape: Sequence[int], limit: jax.P | None = None) -> jax.P:
        splits: list[Axes] = [()] * len(shape)
        for axis, wish in self._wishes(name, len(shape)).items():
            splits[axis] = _dividing(self.mesh, wish, shape[axis])
            while limit is not None and splits[axis] != _axes(limit, axis)[: len(splits[axis])]:
                splits[axis] = splits[axis][:-1]
        return jax.P(*(axes or None for axes in splits))

    def _shared(self, name: str, shape: Sequence[int], spec: jax.P) -> list[tuple[int, int, Axes]]:
        """Each axis whose piece several devices hold: its index, the piece's size, and those devices' mesh axes."""
        splits = ((axis, _axes(spec, axis), wish) for axis, wish in self._wishes(name, len(shape)).items())
        return [
            (axis, shape[axis] // _size(self.mesh, split), wish[len(split) :])
            for axis, split, wish in splits
            if wish != split
        ]

    def _entries(self, size: int, sharers: Axes) -> jax.Array:
        """Which of a piece's entries this device needs. With 6 KV heads and 4 devices, the second gets 1, 2 and 2."""
        devices = _size(self.mesh, sharers)
        common = math.gcd(size, devices)
        count = size // common
        return (jax.lax.axis_index(sharers) * count + jnp.arange(count, dtype=jnp.int32)) // (devices // common)

    def _select(self, name: str, piece: jax.Array, whole: Any) -> jax.Array:
        for axis, size, sharers in self._shared(name, whole.shape, self._spec(name, whole.shape)):
            if size > 1:
                piece = jnp.take(piece, self._entries(size, sharers), axis, mode="clip")
        return piece

    def _collect(self, name: str, result: jax.Array, whole: Any, spec: jax.P) -> jax.Array:
        shared = self._shared(name, whole.shape, spec)
        if not shared:
            return result.astype(whole.dtype)
        result = result.astype(wide_dtype(result.dtype))
        for axis, size, sharers in shared:
            if size > 1:
                result = _place(result, self._entries(size, sharers), axis, size, size % _size(self.mesh, sharers) == 0)
        return jax.lax.psum(result, tuple(axis for *_, sharers in shared for axis in sharers)).astype(whole.dtype)


def _place(array: jax.Array, entries: jax.Array, axis: int, size: int, is_slice: bool) -> jax.Array:
    """Undoes `jnp.take`, adding up repeated entries. A scatter would add them in no fixed order."""
    if is_slice:
        zeros = jnp.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
        return jax.lax.dynamic_update_slice_in_dim(zeros, array, entries[0], axis)
    belongs = jax.nn.one_hot(entries, size, dtype=bool).reshape(*(1,) * axis, -1, size, *(1,) * (array.ndim - axis - 1))
    return jnp.where(belongs, jnp.expand_dims(array, axis + 1), 0).sum(axis)


def _axes(spec: jax.P, axis: int) -> Axes:
    entry = spec[axis] if axis < len(spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _size(mesh: Any, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _dividing(mesh: Any, axes: Axes, size: int) -> Axes:
    """The longest run of the first axes that splits `size` evenly."""
    while size % _size(mesh, axes):
        axes = axes[:-1]
    return axes
