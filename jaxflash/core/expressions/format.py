"""What an expression is made of.

An expression knows a pair by its `row` and `column`: the query's and the key's index in the call's own arrays. Offsets,
packing and the ring are part of the expression, and so are the batch entry and the head, which reach it through
lookups. A backend may evaluate it on any pair from 0 to `MAX_INDEX`, even beyond the arrays: no operation can fail.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# Floats are float32, or float64 in a float64 call. Ints are int32, and wrap around.
Type = Literal["float", "int", "bool"]

MAX_INDEX = 2**29
MAX_OPERATIONS = 512  # of one function, without its derivatives or bounds

# The number of operands of each operation. But for a select's condition, an operation's operands have one type.
OPERATIONS = {
    "constant": 0,  # `Operation.value`
    "score": 0,
    "row": 0,
    "column": 0,
    "last_row": 0,  # only in `MaskMod.bounds`
    "last_column": 0,
    # `Operands.captured[Operation.value][*batch, head, clip(index, 0, m - 1)]`, where axes of size 1 broadcast.
    "lookup": 1,
    "select": 3,  # the second operand if the first is true, and otherwise the third
    # Of floats or ints. `min` and `max` of a NaN are NaN.
    **dict.fromkeys(("add", "sub", "mul", "min", "max", "lt", "le", "eq"), 2),
    "abs": 1,
    # Of floats. `round` takes ties to even, and `stop_gradient` gives its operand.
    **dict.fromkeys(("div", "pow", "atan2"), 2),
    **dict.fromkeys(("floor", "round", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"), 1),
    "stop_gradient": 1,
    "to_int": 1,  # rounds towards zero; the operand always fits
    # Of ints. Divisors are always positive, and shifts from 0 to 31. As in Python, `-1 // 2 == -1 >> 1 == -1`.
    **dict.fromkeys(("floor_div", "mod", "shift_left", "shift_right"), 2),
    "to_float": 1,
    # Of ints or bools.
    **dict.fromkeys(("and", "or", "xor"), 2),
    "not": 1,  # of bools
}


class Operation(NamedTuple):
    name: str
    type: Type  # of its result
    operands: tuple[int, ...] = ()  # the places of earlier operations
    value: float | int | bool | None = None


class Expression(NamedTuple):
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    def keeping(self, results: Sequence[int]) -> "Expression":
        """The expression whose results are the operations at these places, without those that they do not need."""
        needed = set(results)
        for place in reversed(range(len(self.operations))):
            if place in needed:
                needed.update(self.operations[place].operands)
        places = {old: new for new, old in enumerate(sorted(needed))}
        kept = (self.operations[old] for old in places)
        return Expression(
            tuple(one._replace(operands=tuple(places[operand] for operand in one.operands)) for one in kept),
            tuple(places[result] for result in results),
        )

    def __repr__(self) -> str:
        def line(place: int, operation: Operation) -> str:
            words = [f"%{operand}" for operand in operation.operands]
            value = [] if operation.value is None else [repr(operation.value)]
            return " ".join([f"%{place}:{operation.type} =", operation.name, *value, *words])

        return f"Expression({'; '.join(line(*one) for one in enumerate(self.operations))}; results {self.results})"


class ScoreMod(NamedTuple):
    """A new score of -inf hides its key. A hidden pair's derivatives may be NaN: select them away, never multiply."""

    value: Expression  # the new score
    # The new score, its derivative by the old one, and two more results for each of `arrays`: an index into that
    # captured array, to be clamped like a lookup's, and the new score's derivative by the element there.
    derivatives: Expression
    arrays: tuple[int, ...]  # an array that is read at several indices is here several times


class MaskMod(NamedTuple):
    value: Expression  # whether the pair is visible
    # Two bools about the tile from `row` to `last_row` and from `column` to `last_column`, ends included: whether it
    # may hold a visible pair, and whether it may hold a hidden one. They are sharpest up to 256 tokens a side.
    bounds: Expression
