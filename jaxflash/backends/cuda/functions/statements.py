"""Writes the operations of an expression as CUDA C++, on the parts in kernels/functions/operations.cuh."""

from collections.abc import Iterator

import numpy as np

from jaxflash.core.expressions import Expression, Operation, nodes
from jaxflash.core.expressions.nodes import INT_MAX, INT_MIN, Node
from jaxflash.core.spec import Operands

_COMMON = {
    "select": "{} ? {} : {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "!{}",
}
# Every rounding is spelt out, since each kernel must arrive at the same bits.
_OF_FLOATS = {
    **{name: f"__f{name}_rn({{}}, {{}})" for name in ("add", "sub", "mul")},
    **{name: f"{name}f({{}})" for name in ("floor", "exp", "expm1", "log", "log1p", "tanh", "erf")},
    **{name: f"{name}f({{}}, {{}})" for name in ("pow", "atan2")},
    **{name: f"{name}_or_nan({{}}, {{}})" for name in ("min", "max")},
    **{name: f"{name}pif(half_turns({{}}))" for name in ("sin", "cos")},
    "abs": "fabsf({})",
    "div": "operations::divide({}, {})",
    "round": "rintf({})",
    "sqrt": "square_root({})",
    "stop_gradient": "{}",
    "to_int": "__float2int_rz({})",
}
_OF_INTS = {
    **{name: f"wrapping_{name}({{}}, {{}})" for name in ("add", "sub", "mul")},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "floor_div")},
    "abs": "wrapping_abs({})",
    "mod": "floor_mod({}, {})",
    "shift_left": "u32({}) << {}",
    "shift_right": "{} >> {}",
    "to_float": "float({})",
}
_EXACT_FLOATS = 2**24
# For where nothing wraps around.
_SIGNED = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}"}
_UNSIGNED = {"floor_div": "u32({}) / u32({})", "mod": "u32({}) % u32({})"}
# In instructions, roughly. Any other operation takes one.
_COSTS = {
    **dict.fromkeys(("constant", "score", "row", "column", "stop_gradient"), 0),
    **dict.fromkeys(("lookup", "floor_div", "mod"), 3),
    **dict.fromkeys(("div", "sqrt", "exp"), 8),
    **dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "sin", "cos"), 20),
    **dict.fromkeys(("pow", "atan2"), 60),
}


def cost(expression: Expression) -> int:
    return sum(_COSTS.get(operation.name, 1) for operation in expression.operations)


class Statements:
    """The code of an expression whose rows and columns are at most `last_row` and `last_column`.

    Its inputs are variables of their own names, but for the score, which is `factor * scale`.
    """

    def __init__(self, expression: Expression, operands: Operands, last_row: int, last_column: int) -> None:
        self.operations, self._captured = expression.operations, operands.captured
        self.inputs: list[frozenset[str]] = []  # that each operation depends on
        self._nodes: list[Node] = []
        for name, type_, places, value in self.operations:
            given = [self._nodes[place] for place in places]
            ends = INT_MIN, INT_MAX
            if name.endswith(("row", "column")):
                ends = 0, last_row if name.endswith("row") else last_column
            elif type_ == "int" and name == "constant":
                ends = nodes.constant(value, "int").range
            elif type_ == "int" and name == "select":
                ends = nodes.select(nodes.SCORE < 0, given[1], given[2]).range
            elif type_ == "int" and name != "lookup" and _fits(exact := nodes.exact_range(name, given)):
                ends = exact
            self._nodes.append(Node(name, type_, range=ends))
            own = frozenset([name] if not places and name != "constant" else [])
            self.inputs.append(own.union(*(self.inputs[place] for place in places)))

    def name(self, place: int) -> str:
        operation = self.operations[place]
        return _literal(operation) if operation.name == "constant" else f"v{place}"

    def variables(self) -> list[int]:
        return [place for place, operation in enumerate(self.operations) if operation.name != "constant"]

    def definition(self, place: int, value: str | None = None) -> str:
        return f"const {self.operations[place].type} v{place} = {value or self.value(place)};"

    def along(self, side: str, places: list[int]) -> Iterator[str]:
        """Definitions where `side` is a `Column`. An int that is linear in it is also defined at its base."""
        slopes = {place: 0 for place, inputs in enumerate(self.inputs) if side not in inputs}
        for place in places:
            name, _, operands, array = self.operations[place]
            bases = [f"base{operand}" if slopes.get(operand) else self.name(operand) for operand in operands]
            slope = slopes.get(operands[0]) if operands else None
            if name == side:
                slopes[place] = 1
                yield f"const int base{place} = {side}.base;"
            elif place not in slopes and (own := self._slope(place, slopes)):
                slopes[place] = own
                yield f"const int base{place} = {_SIGNED[name].format(*bases)};"

            if name == "lookup" and slope and self._is_inside(place):
                yield self.definition(place, f"table{array}.at({bases[0]}, {slope} * {side}.step)")
            elif name == "to_float":
                yield self.definition(place, self._float_along(side, operands[0], slopes))
            else:
                yield self.definition(place)

    def _float_along(self, side: str, place: int, slopes: dict[int, int]) -> str | None:
        """A small int that is linear in `side`, or the magnitude of one, as a float, by a single addition."""
        name, _, operands, _ = self.operations[place]
        if name == "abs":
            signed = self._float_along(side, operands[0], slopes)
            return signed and f"fabsf({signed})"
        if slopes.get(place) and max(map(abs, self._nodes[place].range)) <= _EXACT_FLOATS // 2:
            return f"__fadd_rn(float(base{place}), float({slopes[place]} * {side}.step))"
        return None

    def value(self, place: int) -> str:
        name, _, places, array = self.operations[place]
        names = [self.name(operand) for operand in places]
        if not places:
            return "__fmul_rn(factor, scale)" if name == "score" else name
        if name == "lookup":
            index = names[0] if self._is_inside(place) else f"table{array}.inside(p, {names[0]})"
            return f"table{array}.at({index})"
        if name in _COMMON:
            return _COMMON[name].format(*names)
        if self.operations[places[0]].type == "int":
            return self._of_ints(name, places).format(*names)
        if "score" in self.inputs[place] and (quicker := self._of_scores(name, places)):
            return quicker
        return _OF_FLOATS[name].format(*names)

    def _is_inside(self, lookup: int) -> bool:
        _, _, (index,), array = self.operations[lookup]
        assert isinstance(array, int)
        low, high = self._nodes[index].range
        return low >= 0 and high < self._captured[array].shape[-1]

    def _slope(self, place: int, slopes: dict[int, int]) -> int | None:
        """That of a sum, a difference or a constant multiple which cannot wrap around."""
        name, type_, places, _ = self.operations[place]
        if type_ != "int" or name not in _SIGNED or not slopes.keys() >= set(places):
            return None
        if self._of_ints(name, places) != _SIGNED[name]:
            return None
        if name != "mul":
            return slopes[places[0]] + slopes[places[1]] * (1 if name == "add" else -1)
        for moving, other in (places, places[::-1]):
            if self.operations[other].name == "constant":
                return slopes[moving] * self._nodes[other].range[0]
        return None

    def _of_ints(self, name: str, places: tuple[int, ...]) -> str:
        given = [self._nodes[place] for place in places]
        if name in _SIGNED and _fits(nodes.exact_range(name, given)):
            return _SIGNED[name]
        if name not in _UNSIGNED:
            return _OF_INTS[name]
        divisor = self.operations[places[1]]
        if divisor.name == "constant" and isinstance(divisor.value, int) and divisor.value.bit_count() == 1:
            bits, dividend = divisor.value.bit_length() - 1, self.operations[places[0]].name
            # A token by its own name, since its type may say which bits are the same for a whole fragment.
            token = dividend if dividend in ("row", "column") else "{}"
            return f"{'low' if name == 'mod' else 'high'}_bits<{bits}>({token})"
        return _UNSIGNED[name] if given[0].range[0] >= 0 else _OF_INTS[name]

    def _of_scores(self, name: str, places: tuple[int, ...]) -> str | None:
        """A score is rounded anyway, so sums take in products, and quotients may be off in their last bits."""
        if name == "div":
            return "quick_divide({}, {})".format(*map(self.name, places))
        # The score's own product goes first: another may be the same for many scores.
        sides = (0, 1) if self.operations[places[0]].name == "score" else (1, 0)
        for side in sides if name in ("add", "sub") else ():
            product = self.operations[places[side]]
            if product.name in ("mul", "score"):
                a, b = map(self.name, product.operands) if product.operands else ("factor", "scale")
                signs = "", "-" if name == "sub" else ""
                return f"fmaf({signs[side]}{a}, {b}, {signs[1 - side]}{self.name(places[1 - side])})"
        return None


def _fits(ends: tuple[int, int]) -> bool:
    return ends[0] >= INT_MIN and ends[1] <= INT_MAX


def _literal(constant: Operation) -> str:
    if constant.type == "float":
        with np.errstate(over="ignore"):
            return f"__uint_as_float({int(np.float32(constant.value).view(np.uint32)):#x}u)"
    return f"{constant.type}({str(constant.value).lower()})"
