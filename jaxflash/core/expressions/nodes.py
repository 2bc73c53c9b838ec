"""Expressions while they are being built: graphs of nodes, which fold constants and know the range of each int."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from jaxflash.core.expressions.format import MAX_INDEX, Expression, Operation, Type

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "abs", "mod", "xor")},
    "min": min,
    "max": max,
    "floor_div": operator.floordiv,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "to_float": float,
}
_RESULT_TYPES: dict[str, Type] = {"lt": "bool", "le": "bool", "eq": "bool", "to_int": "int", "to_float": "float"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floor_div": 1, "or": 0, "xor": 0}  # as a second operand
_COMMUTATIVE = ("add", "mul", "min", "max", "eq", "and", "or", "xor")


def _binary(name: str, is_swapped: bool = False) -> Callable[[Any, Any], "Node"]:
    return lambda a, b: apply(name, b, a) if is_swapped else apply(name, a, b)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    name: str
    type: Type
    operands: tuple["Node", ...] = ()
    value: Any = None
    range: tuple[int, int] = (INT_MIN, INT_MAX)  # of an int, ends included
    axes: tuple[tuple[int, "Node"], ...] = ()  # of a lookup: the size of each axis of its table, and the index on it

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(name, True) for name in ("add", "sub", "mul", "div"))
    __floordiv__, __mod__, __lshift__, __rshift__ = map(_binary, ("floor_div", "mod", "shift_left", "shift_right"))
    __and__, __or__, __xor__, __lt__, __le__ = map(_binary, ("and", "or", "xor", "lt", "le"))
    __gt__, __ge__ = _binary("lt", True), _binary("le", True)

    def __invert__(self) -> "Node":
        return apply("not", self) if self.type == "bool" else self ^ -1

    def __neg__(self) -> "Node":
        return self * -1

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def equals(self, other: Any) -> "Node":
        return apply("eq", self, other)

    def clip(self, low: Any, high: Any) -> "Node":
        return apply("min", apply("max", self, low), high)

    @property
    def is_constant(self) -> bool:
        return self.name == "constant"


SCORE = Node("score", "float")
ROW, COLUMN, LAST_ROW, LAST_COLUMN = (
    Node(name, "int", range=(0, MAX_INDEX)) for name in ("row", "column", "last_row", "last_column")
)


def constant(value: Any, type_: Type) -> Node:
    if type_ == "int":
        value = (int(value) - INT_MIN) % 2**32 + INT_MIN
        return Node("constant", type_, value=value, range=(value, value))
    # One object for every NaN keeps equal expressions equal.
    return Node(
        "constant", type_, value=bool(value) if type_ == "bool" else float(value) if value == value else math.nan
    )


def lookup(array: int, type_: Type, axes: Sequence[tuple[int, Node]], range_: Any = (INT_MIN, INT_MAX)) -> Node:
    """An element of a captured array whose last axis holds a table with these axes. Each index is clamped."""
    axes = [(size, index) for size, index in axes if size > 1]
    if len(axes) > 1:  # every lookup clamps its flat index anyway
        axes = [(size, index.clip(0, size - 1)) for size, index in axes]
    flat = constant(0, "int")
    for size, index in axes:
        flat = flat * size + index
    return Node("lookup", type_, (flat,), array, range_, tuple(axes))


def select(condition: Node, if_true: Any, if_false: Any, type_: Type = "int") -> Node:
    """`type_` counts only where both choices are Python numbers."""
    if_true, if_false = _as_nodes((if_true, if_false), type_)
    if condition.is_constant or if_true is if_false:
        return if_true if condition.value else if_false
    hull = (min(if_true.range[0], if_false.range[0]), max(if_true.range[1], if_false.range[1]))
    return Node("select", if_true.type, (condition, if_true, if_false), range=hull)


def apply(name: str, *given: Any) -> Node:
    """An operation on nodes, or on a node and a Python number."""
    operands = _as_nodes(given, "float")
    if name in _COMMUTATIVE and operands[0].is_constant:
        operands = operands[::-1]
    first, last = operands[0], operands[-1]
    type_ = _RESULT_TYPES.get(name, first.type)
    if name in _FOLDS and all(one.is_constant and one.value == one.value for one in operands):
        return constant(_FOLDS[name](*(one.value for one in operands)), type_)
    if last.is_constant and (simpler := _with_constant(name, first, last.value)):
        return simpler
    if first is last and name in ("min", "max", "and", "or"):
        return first
    if first.type != "int" or name == "to_float":
        return Node(name, type_, operands)
    (low, high), (other_low, other_high) = first.range, last.range
    if name in ("lt", "le") and _FOLDS[name](high, other_low) == _FOLDS[name](low, other_high):
        return constant(_FOLDS[name](high, other_low), "bool")
    if (name == "min" and high <= other_low) or (name == "max" and low >= other_high) or (name == "abs" and low >= 0):
        return first
    low, high = exact_range(name, operands)
    return Node(name, type_, operands, range=(low, high) if low >= INT_MIN and high <= INT_MAX else (INT_MIN, INT_MAX))


def exact_range(name: str, operands: Sequence[Node]) -> tuple[int, int]:
    """What an operation on ints may give before it wraps around."""
    first, last = operands[0].range, operands[-1].range
    if name in ("floor_div", "mod"):
        last = max(last[0], 1), max(last[1], 1)
    if name in ("add", "sub", "mul", "min", "max", "floor_div"):
        corners = [_FOLDS[name](a, b) for a in first for b in last]
        return min(corners), max(corners)
    if name == "abs":
        return 0, max(map(abs, first))
    if name == "mod":
        return 0, last[1] - 1
    if name == "and" and max(first[0], last[0]) >= 0:
        return 0, min(high for low, high in (first, last) if low >= 0)
    return INT_MIN, INT_MAX


def _with_constant(name: str, node: Node, value: Any) -> Node | None:
    """A simpler form of an operation whose second operand is a constant. Intervals see through arithmetic, not bits."""
    if name in _NEUTRAL and value == _NEUTRAL[name]:
        return node
    if node.type == "bool" and name in ("and", "or"):
        return node if name == "and" and value else constant(value, "bool")
    if node.type != "int":
        return None
    if name == "mul" and value == 0:
        return constant(0, "int")
    if name in ("shift_left", "shift_right") and value < 31:
        return apply("mul" if name == "shift_left" else "floor_div", node, 2**value)
    if name == "and" and 0 <= value < INT_MAX and (value + 1).bit_count() == 1:
        return node % (value + 1)
    return None


def _as_nodes(values: Sequence[Any], default: Type) -> tuple[Node, ...]:
    type_ = next((value.type for value in values if isinstance(value, Node)), default)
    return tuple(value if isinstance(value, Node) else constant(value, type_) for value in values)


class _HasOperands(Protocol):
    @property
    def operands(self) -> Sequence[Self]: ...


Vertex = TypeVar("Vertex", bound=_HasOperands)


def in_order(results: Iterable[Vertex], enters: Callable[[Vertex], bool] = lambda _: True) -> list[Vertex]:
    """The results and all that they need, each after its operands. It does not recurse: graphs may be deep."""
    order: dict[Vertex, None] = {}
    stack = [(result, False) for result in results][::-1]
    while stack:
        vertex, is_ready = stack.pop()
        if is_ready or not enters(vertex):
            order.setdefault(vertex)
        elif vertex not in order:
            stack += [(vertex, True), *((operand, False) for operand in reversed(vertex.operands))]
    return list(order)


def flatten(results: Sequence[Node]) -> Expression:
    """The expression with these results, in which nothing is computed twice."""
    places: dict[Node, int] = {}
    known: dict[Operation, int] = {}
    for node in in_order(results):
        operation = Operation(node.name, node.type, tuple(places[one] for one in node.operands), node.value)
        places[node] = known.setdefault(operation, len(known))
    return Expression(tuple(known), tuple(places[result] for result in results))
