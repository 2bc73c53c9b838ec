"""Interval arithmetic, which tells from a tile's corners whether a mask may show or hide any pair in it.

Each node of the mask gets two nodes that bound it over the tile. So the answer is one more expression, and a backend
needs nothing new to evaluate it. It errs only towards "may".
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jaxflash.core.expressions import nodes
from jaxflash.core.expressions.nodes import INT_MAX, INT_MIN, Node, apply, constant, select

_TILE = 256  # the longest side of a tile whose lookups are bounded
_SAMPLES_OF_AXIS = 9
_SAMPLES = 36
_UNKNOWN_SPREAD = 3  # a guess at how far an index that is itself looked up moves within a tile
_SLACK = 2.0**-18  # covers fused products, and functions that are monotonic only up to their rounding
_INCREASING = ("floor", "round", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "to_float", "stop_gradient")
_FALSE, _TRUE = constant(False, "bool"), constant(True, "bool")


class Tables(Protocol):
    """Captures what bounds the lookups in an array. Arrays go by their numbers."""

    def summarise(self, array: int, shape: Sequence[int], cells: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest element in each cell of a table."""

    def sequence_ids(self, array: int) -> int | None:
        """If the array has an element for each token that only changes between packed sequences, their rising ids."""


class _Interval(NamedTuple):
    """Of a bool, `low` says that it must be true, and `high` that it may be."""

    low: Node
    high: Node
    is_wild: Node = _FALSE  # whether a float may be infinite or NaN, which voids its bounds


def tile_bounds(mask: Node, tables: Tables) -> tuple[Node, Node]:
    """The results of `MaskMod.bounds`."""
    intervals = {
        nodes.ROW: _Interval(nodes.ROW, nodes.LAST_ROW),
        nodes.COLUMN: _Interval(nodes.COLUMN, nodes.LAST_COLUMN),
    }
    spreads = {nodes.ROW: _TILE - 1, nodes.COLUMN: _TILE - 1}
    for node in nodes.in_order([mask]):
        if node in intervals:
            continue
        operands = [intervals[one] for one in node.operands]
        spreads[node] = _spread(node, [spreads[one] for one in node.operands])
        is_fixed = all(low is high and is_wild is _FALSE for low, high, is_wild in operands)
        if is_fixed and (node.type != "float" or node.name in ("constant", "lookup")):
            interval = _Interval(node, node)
        elif node.name == "lookup" and (ids := tables.sequence_ids(node.value)) is not None:
            interval, spreads[node] = _of_sequence(node, operands[0], ids), 0
        elif node.name == "lookup":
            axes = [
                (size, intervals.get(index, _Interval(index, index)), spreads.get(index, 0))
                for size, index in node.axes
            ]
            interval = _of_lookup(node, axes, tables)
        else:
            interval = _of_operation(node, operands)
        intervals[node] = _with_slack(node, interval, operands) if node.type == "float" else interval
    return intervals[mask].high, ~intervals[mask].low


def _of_operation(node: Node, operands: Sequence[_Interval]) -> _Interval:
    name, a, b = node.name, operands[0], operands[-1]
    if name in ("floor_div", "mod"):
        b = _Interval(apply("max", b.low, 1), apply("max", b.high, 1))
    if name == "select":
        condition, a, b = operands
        pick = functools.partial(_pick, condition)
        lower, upper = ("and", "or") if node.type == "bool" else ("min", "max")
        return _Interval(pick(a.low, b.low, lower), pick(a.high, b.high, upper))
    if name in ("lt", "le", "eq"):
        if name == "eq":
            must, may = (a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high)
        else:
            must, may = apply(name, a.high, b.low), apply(name, a.low, b.high)
        is_wild = a.is_wild | b.is_wild
        return _Interval(must & ~is_wild, may | is_wild)
    if name == "not":
        return _Interval(~a.high, ~a.low)
    if node.type == "bool" and name == "xor":
        return _Interval((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))
    if node.type == "bool" or name in ("min", "max"):
        return _Interval(apply(name, a.low, b.low), apply(name, a.high, b.high))
    if name in _INCREASING:
        return _Interval(apply(name, a.low), apply(name, a.high))
    if name in ("add", "sub", "mul", "abs", "div", "floor_div"):
        interval = _of_arithmetic(node, a, b)
        return interval if node.type == "float" else _unless(_may_wrap(node, a, b), interval, node)
    if node.type == "float":
        return _Interval(constant(0, "float"), constant(0, "float"), _TRUE)
    if name == "to_int":
        low, high = (apply(name, select(a.is_wild, 0, end).clip(INT_MIN, 2**31 - 128)) for end in a[:2])
        return _unless(a.is_wild, _Interval(low, high), node)
    if name == "mod":
        is_one_period = b.low.equals(b.high) & (a.low // b.low).equals(a.high // b.low)
        return _Interval(select(is_one_period, a.low % b.low, 0), select(is_one_period, a.high % b.low, b.high - 1))
    point = apply(name, a.low, b.low)
    return _unless((a.low < a.high) | (b.low < b.high), _Interval(point, point), node)


def _pick(condition: _Interval, if_true: Node, if_false: Node, hull: str) -> Node:
    return select(condition.low, if_true, select(condition.high, apply(hull, if_true, if_false), if_false))


def _of_arithmetic(node: Node, a: _Interval, b: _Interval) -> _Interval:
    name, last = node.name, node.operands[-1]
    if name == "add":
        return _Interval(a.low + b.low, a.high + b.high)
    if name == "sub":
        return _Interval(a.low - b.high, a.high - b.low)
    if name == "abs" or (name == "mul" and node.operands[0] is last):
        low, high = apply("max", apply("max", a.low, -a.high), 0), apply("max", -a.low, a.high)
        return _Interval(low, high) if name == "abs" else _Interval(low * low, high * high)
    is_wild = (b.low <= 0) & (b.high >= 0) if name == "div" else _FALSE
    if last.is_constant:
        low, high = (apply(name, end, last) for end in a[:2])
        return _Interval(high, low, is_wild) if last.value < 0 else _Interval(low, high, is_wild)
    corners = [apply(name, x, y) for x in a[:2] for y in b[:2]]
    return _Interval(_fold("min", corners), _fold("max", corners), is_wild)


def _may_wrap(node: Node, a: _Interval, b: _Interval) -> Node:
    low, high = nodes.exact_range(node.name, node.operands)
    if low >= INT_MIN and high <= INT_MAX:
        return _FALSE
    x, y = (_fold("max", [abs(apply("to_float", end)) for end in one[:2]]) for one in (a, b))
    return (x * y if node.name == "mul" else x + y) >= INT_MAX * (1 - _SLACK)


def _unless(is_unknown: Node, interval: _Interval, node: Node) -> _Interval:
    if node.type == "float":
        return interval._replace(is_wild=is_unknown)
    return _Interval(select(is_unknown, node.range[0], interval.low), select(is_unknown, node.range[1], interval.high))


def _with_slack(node: Node, interval: _Interval, operands: Sequence[_Interval]) -> _Interval:
    low, high, is_wild = interval
    if node.name not in ("constant", "lookup", "select", "min", "max", "abs", "floor", "round", "to_float"):
        low, high = low - (abs(low) * _SLACK + 1e-30), high + (abs(high) * _SLACK + 1e-30)
    is_finite = abs(low) + abs(high) < math.inf
    return _Interval(low, high, _fold("or", [is_wild, ~is_finite, *(one.is_wild for one in operands)]))


def _of_sequence(node: Node, tokens: _Interval, ids: int) -> _Interval:
    """Exact for tokens of one sequence, however its neighbours differ. Of others, nothing is known."""
    ((size, _),) = node.axes
    first, last = (nodes.lookup(ids, "int", [(size, token)]) for token in tokens[:2])
    element = nodes.lookup(node.value, node.type, [(size, tokens.low)], node.range)
    return _unless(first < last, _Interval(element, element), node)


def _of_lookup(node: Node, axes: Sequence[tuple[int, _Interval, int]], tables: Tables) -> _Interval:
    """Reads the few cells of the table that the indices can reach. Should they reach more, nothing is known."""
    shape = [size for size, _, _ in axes]
    cells, counts = _cells([min(spread, size - 1) if len(axes) > 1 else spread for size, _, spread in axes])
    arrays = tables.summarise(node.value, shape, cells) if max(cells, default=1) > 1 else (node.value, node.value)
    samples, is_unknown = [], _FALSE
    for (size, index, _), cell, count in zip(axes, cells, counts, strict=True):
        first, last = (apply("max", end, 0) // cell for end in index[:2])
        samples.append([(-(-size // cell), first + apply("min", last - first, step)) for step in range(count)])
        is_unknown |= last - first >= count
    low, high = (
        _fold(name, [nodes.lookup(array, node.type, at, node.range) for at in itertools.product(*samples)])
        for name, array in zip(("min", "max"), arrays, strict=True)
    )
    return _unless(is_unknown, _Interval(low, high), node)


def _cells(spreads: Sequence[int]) -> tuple[list[int], list[int]]:
    """The smallest cells, and how many of them on each axis cover indices that move this far."""
    cells = [1] * len(spreads)
    while True:
        counts = [-(-spread // cell) + 1 for spread, cell in zip(spreads, cells, strict=True)]
        most = max(counts, default=1)
        if most <= 2 or (most <= _SAMPLES_OF_AXIS and math.prod(counts) <= _SAMPLES):
            return cells, counts
        cells[counts.index(most)] *= 2


def _spread(node: Node, operands: Sequence[int]) -> int:
    """A guess at how far an int moves within a tile. A poor one makes bounds blunt, never wrong."""
    if not any(operands):
        return 0
    if node.name == "lookup":
        return _UNKNOWN_SPREAD
    last = node.operands[-1]
    if node.name == "select":
        spread = max(*operands[1:], 1)
    elif node.name in ("min", "max"):
        spread = max(operands)
    elif node.name == "mul" and node.type == "int" and last.is_constant:
        spread = operands[0] * abs(last.value)
    elif node.name == "floor_div":
        spread = -(-operands[0] // last.value) if last.is_constant else _UNKNOWN_SPREAD
    else:
        spread = sum(operands)
    return min(spread, node.range[1] - node.range[0])


def _fold(name: str, values: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(apply, name), values)
