"""Makes `table[i][j]` read as `table[i, j]` does. Otherwise each token could store a row `table[i]` of its own."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.arguments.functions import graph
from jaxflash.arguments.functions.graph import TOKENS, Value
from jaxflash.arguments.functions.hoisting import Frame
from jaxflash.core.expressions.nodes import in_order

_SLICES = ("slice", "dynamic_slice")


def without_rows(result: Value, frame: Frame) -> Value:
    """The same function, in which each single element is read from the array that its row came from."""
    rewritten: dict[Value, Value] = {}
    for value in in_order([result]):
        operands = tuple(rewritten[operand] for operand in value.operands)
        one = dataclasses.replace(value, operands=operands) if operands else value
        is_element = one.name in _SLICES and math.prod(one.shape) == 1
        rewritten[value] = _direct(one, frame) if is_element else one
    return rewritten[result]


def _direct(lookup: Value, frame: Frame) -> Value:
    table, starts = lookup.operands[0], _starts(lookup)
    while table.depends and (picks := _picks(table)):
        whole, remaining = table.operands[0].operands[0], iter(starts)
        if frame.side(whole) is None:  # it is made in the kernel, which cannot look up in it
            break
        table, starts = whole, [pick or next(remaining) for pick in picks]
    # In a packed call, `batch` too changes with the token.
    if frame.sequences and "batch" in table.depends and not table.depends & {"score", *TOKENS}:
        table, starts = graph.of_each_sequence(table, frame.sequences), [graph.ARGUMENTS["batch"], *starts]
    if table is lookup.operands[0]:
        return lookup

    def read(array: jax.Array, *indices: jax.Array) -> jax.Array:
        inside = (jnp.clip(index, 0, size - 1) for index, size in zip(indices, array.shape, strict=True))
        return array[tuple(jnp.asarray(index, jnp.int32) for index in inside)].reshape(lookup.shape)

    return dataclasses.replace(lookup, name="dynamic_slice", operands=(table, *starts), function=read)


def _picks(row: Value) -> Sequence[Value | None]:
    """If `row` is an array at one index of some axes and all of the others: that index, or None, for each axis."""
    if row.name != "squeeze" or row.operands[0].name not in _SLICES:
        return ()
    (sliced,) = row.operands
    assert row.equation is not None
    picked = row.equation.params["dimensions"]
    if row.shape != tuple(size for axis, size in enumerate(sliced.operands[0].shape) if axis not in picked):
        return ()
    return [start if axis in picked else None for axis, start in enumerate(_starts(sliced))]


def _starts(sliced: Value) -> Sequence[Value]:
    if sliced.name == "dynamic_slice":
        return sliced.operands[1:]
    assert sliced.equation is not None
    return [graph.literal(np.int32(start)) for start in sliced.equation.params["start_indices"]]
