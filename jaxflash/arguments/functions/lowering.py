"""Turns the graph of a user's function into an expression, and the arrays that the expression reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.arguments.functions import graph, hoisting, translation
from jaxflash.arguments.functions.graph import TOKENS, Value
from jaxflash.arguments.functions.hoisting import Frame
from jaxflash.arguments.functions.translation import Nodes, Untranslatable, nodes_of
from jaxflash.core.expressions import nodes
from jaxflash.core.expressions.format import MAX_OPERATIONS
from jaxflash.core.expressions.nodes import INT_MAX, INT_MIN, Node, select
from jaxflash.core.spec import MAX_OFFSET, MAX_TOKENS

# On a diagonal, these take a kernel less time than a lookup.
_CHEAP_FOR_FLOATS = frozenset(
    ("add", "sub", "mul", "neg", "abs", "min", "max", "select_n", "convert_element_type", "pvary", "square")
)
_MARGIN = 288
_RESHAPES = ("broadcast_in_dim", "reshape", "convert_element_type")


class Captured:
    """The arrays that a call's two functions read, as they are gathered."""

    def __init__(self, frame: Frame, dtype: Any, reproducible: bool) -> None:
        self.frame, self.dtype, self.reproducible = frame, dtype, reproducible
        self.arrays: list[jax.Array] = []
        self._steady_sides: dict[int, str | None] = {}
        self._ids: dict[str, int] = {}
        self.row, self.column = nodes.ROW, nodes.COLUMN
        if frame.has_blocks:
            origin = self.add(jnp.zeros((*(1,) * len(frame.batch), 1, 2), jnp.int32))
            self.row, self.column = (
                index + nodes.lookup(origin, "int", [(2, nodes.constant(side, "int"))], (0, MAX_TOKENS))
                for side, index in enumerate((self.row, self.column))
            )

    def add(self, array: jax.Array, steady_side: str | None = None) -> int:
        """Takes `[*b, n, *table]`, and gives its number. A steady one is alike for all of a sequence's tokens."""
        self._steady_sides[len(self.arrays)] = steady_side
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype(self.dtype)
        elif array.dtype == np.int64:
            array = array.clip(INT_MIN, INT_MAX)
        array = jax.lax.collapse(array, len(self.frame.batch) + 1)
        self.arrays.append(array if array.dtype == self.dtype else array.astype(jnp.int32))
        return len(self.arrays) - 1

    def summarise(self, array: int, shape: Sequence[int], cells: Sequence[int]) -> tuple[int, int]:
        """See `intervals.Tables`."""
        outer = self.arrays[array].shape[:-1]
        table = jax.lax.stop_gradient(self.arrays[array]).reshape(*outer, *shape)
        padding = [(0, -size % cell) for size, cell in zip(shape, cells, strict=True)]
        table = jnp.pad(table, [(0, 0)] * len(outer) + padding, mode="edge")
        sizes = [size for full, cell in zip(shape, cells, strict=True) for size in (-(-full // cell), cell)]
        table, within = table.reshape(*outer, *sizes), range(len(outer) + 1, len(outer) + len(sizes), 2)
        return self.add(table.min(within)), self.add(table.max(within))

    def sequence_ids(self, array: int) -> int | None:
        """See `intervals.Tables`."""
        side = self._steady_sides[array]
        if side is None or (ids := self.frame.sequences_of(side)) is None:
            return None
        if side not in self._ids:
            self._ids[side] = self.add(ids[..., None, :])
        return self._ids[side]

    @functools.cached_property
    def query(self) -> Node:
        return self._position(self.row, self.frame.query_shift, None if self.frame.new_keys else "query")

    @functools.cached_property
    def key(self) -> Node:
        if not self.frame.new_keys:
            return self._position(self.column, self.frame.key_shift, "key")
        is_old, token = self._new_key
        return select(is_old, self.column, self._of_token(self.frame.new_keys.positions, token))

    @functools.cached_property
    def _new_key(self) -> tuple[Node, Node]:
        """Whether a pair's key is older than this step, and if not, the row of its token."""
        assert self.frame.new_keys
        token = self.column - self._of_token(self.frame.new_keys.columns, self.row, "query")
        return token < self._of_token(self.frame.new_keys.first_rows, self.row, "query"), token

    def index(self, side: str) -> Node:
        """Where a pair's entry is in what `hoisting.compute` gives."""
        if side == "key" and self.frame.new_keys:
            is_old, token = self._new_key
            return select(is_old, self.column, token + self.frame.keys)
        if side != "diagonal":
            return {"query": self.row, "key": self.column, "head": nodes.constant(0, "int")}[side]
        if self.frame.is_regular:
            return self.column - self.row + (self.frame.queries - 1)
        return self.key - self.query + self.frame.longest

    def _position(self, index: Node, shift: int | jax.Array, steady_side: str | None) -> Node:
        return index + (shift if isinstance(shift, int) else self._of_token(shift, index, steady_side))

    def _of_token(self, offsets: jax.Array, token: Node, steady_side: str | None = None) -> Node:
        array = self.add(offsets[..., None, :], steady_side)
        return nodes.lookup(array, "int", [(offsets.shape[-1], token)], (-MAX_OFFSET, MAX_OFFSET))


class Lowering:
    """One function's result as a node, and its derivatives."""

    def __init__(self, name: str, result: Value, captured: Captured) -> None:
        self.name, self.captured, self.frame = name, captured, captured.frame
        self._is_inline: dict[Value, bool] = {}
        for value in nodes.in_order([result]):
            self._is_inline[value] = self._stays_in_kernel(value)
        # The number of each hoisted value, its count of entries, and the place of the first that is no margin.
        self._arrays: dict[Value, tuple[int, int, int]] = {}
        self._nodes: dict[Value, Nodes] = {}
        self._steps: list[Value] = []  # those that the kernel computes, in order
        self._lookups: dict[Value, tuple[Node, Node]] = {}  # each element read from a table, and whether it counts
        self._result = result
        for value in nodes.in_order([result], self._is_inline.__getitem__):
            # Arrays and hoisted values wait until they are read: an index that is applied beforehand captures nothing.
            if self._is_inline[value] and value.depends & {"score", *TOKENS} and not value.shape:
                self._read(value)
        self.node: Node = self._refusing(result, self._read, result).item()
        if (size := len(nodes.flatten([self.node]).operations)) > MAX_OPERATIONS:
            raise ValueError(
                f"{name} may take at most {MAX_OPERATIONS} operations for each pair of tokens, but takes {size}. "
                "Compute more of it beforehand, into an array that it indexes."
            )

    def derivatives(self) -> tuple[Node, dict[Node, Node]]:
        """By the score, and by each lookup that a gradient could flow to. JAX gives the derivative of each step."""
        cotangents: dict[Value, Nodes] = {self._result: nodes_of(nodes.constant(1, "float"))}
        for step in reversed(self._steps):
            if step in cotangents:
                for operand, term in self._refusing(step, self._pull_back, step, cotangents.pop(step)):
                    cotangents[operand] = (
                        nodes_of(cotangents[operand] + term, term.shape) if operand in cotangents else term
                    )
        by_score, by_lookup = nodes.constant(0, "float"), {}
        for value, cotangent in cotangents.items():
            if value.name == "score":
                by_score = cotangent.item()
            elif value in self._lookups:
                lookup, is_read = self._lookups[value]
                by_lookup[lookup] = select(is_read, cotangent.item(), 0)
            elif value.has_parameters:
                by_lookup |= zip(self._nodes[value].flat, cotangent.flat, strict=True)
        return by_score, by_lookup

    def _refusing(self, value: Value, action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Untranslatable as error:
            raise TypeError(
                f"{self.name} uses {error}{value.place}, where it depends on the score or on both tokens. There "
                "a kernel can only do arithmetic on scalars, and look up single elements of arrays."
            ) from None

    def _stays_in_kernel(self, value: Value) -> bool:
        """What cannot be hoisted, and cheap arithmetic on positions, which intervals can see through."""
        if self.frame.side(value) is None:
            return True
        if value.name in ("query", "key", "literal"):
            return True
        if value.shape or value.name not in translation.ELEMENTWISE:
            return False
        dtypes = [one.dtype for one in (value, *value.operands)]
        if any(
            dtype not in (np.bool_, np.int32, np.int64) and not jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes
        ):
            return False
        if not value.depends & TOKENS:
            return all(self._is_inline[operand] for operand in value.operands)
        is_cheap = not any(one.is_float for one in (value, *value.operands)) or (
            "diagonal" in value.depends and value.name in _CHEAP_FOR_FLOATS
        )
        return is_cheap and all(self._is_inline[one] for one in value.operands if one.depends & TOKENS)

    def _translate(self, value: Value) -> Nodes:
        if value.name == "literal":
            return translation.constants(value.source, value.dtype)
        if value.equation is None:
            return nodes_of(nodes.SCORE if value.name == "score" else getattr(self.captured, value.name))
        if value.name in graph.LOOKUPS:
            return self._look_up(value)
        if value.name not in translation.KNOWN:
            raise Untranslatable(value.name)
        operands = [self._read(one) for one in value.operands]
        self._steps.append(value)
        return translation.translate(value.equation, operands)[value.result]

    def _read(self, value: Value) -> Nodes:
        """The nodes of an operand. One that is hoisted gets captured."""
        if value not in self._nodes and self._is_inline[value]:
            self._nodes[value] = self._refusing(value, self._translate, value)
        elif value not in self._nodes:
            translation.check_size(value.shape)
            elements = [self._element(value, [nodes.constant(i, "int") for i in at]) for at in np.ndindex(value.shape)]
            self._nodes[value] = nodes_of([_typed(one, value.dtype) for one in elements], value.shape)
        return self._nodes[value]

    def _element(self, table: Value, indices: Sequence[Node]) -> Node:
        side, type_ = self.frame.side(table), translation.type_of(table.dtype)
        if side is None:
            raise Untranslatable("an index into an array")
        if table not in self._arrays:
            array = hoisting.compute(table, self.frame, self.captured.reproducible and self.name == "score_mod")
            margins = _margins(side, array.shape[-1]) if self.name == "score_mod" and not table.shape else (0, 0)
            if any(margins):
                array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [margins])
            number = self.captured.add(array, None if table.shape or table.depends & TOKENS else side)
            self._arrays[table] = number, array.shape[len(self.frame.batch) + 1], margins[0]
        number, count, first = self._arrays[table]
        if count * math.prod(table.shape) > INT_MAX:
            raise Untranslatable(f"a table of more than {INT_MAX} elements for each head")
        axes = [(count, self.captured.index(side) + first), *zip(table.shape, indices, strict=True)]
        if type_ == "bool":
            return nodes.lookup(number, "int", axes, (0, 1))
        return nodes.lookup(number, type_, axes)

    def _look_up(self, value: Value) -> Nodes:
        table, starts = value.operands[0], _starts(value)
        if math.prod(value.shape) != 1:
            raise Untranslatable(f"{value.name} of more than one element")
        indices: list[Node] = []
        assert value.equation is not None
        fills = value.equation.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        is_read = nodes.constant(True, "bool")
        for size, (start, part) in zip(value.operands[0].shape, starts, strict=True):
            if start is not None and not fills and self._selects_a_share(table, start, size):
                table = _share(table, start, len(indices))
                continue
            index = nodes.constant(0, "int") if start is None else self._read(start).flat[part]
            if start is not None and start.dtype == np.uint32:
                index = select(index < 0, INT_MAX, index)
            indices.append(index)
            if fills:
                is_read &= (index >= 0) & (index < size)
        element = self._element(table, indices)
        if value.has_parameters:
            self._lookups[value] = element, is_read
        element = _typed(element, value.dtype)
        if fills:
            fill = translation.constants(value.equation.params["fill_value"], value.dtype).item()
            element = select(is_read, element, fill)
        return nodes_of(element, value.shape)

    def _selects_a_share(self, table: Value, index: Value, size: int) -> bool:
        """Whether the index had better be applied beforehand. The table then shards with the batch and the heads."""
        copies = {"batch": math.prod(self.frame.batch), "head": self.frame.heads}
        is_uniform = self.frame.side(index) == "head" and self.frame.side(table) is not None
        return (
            is_uniform
            and math.prod(index.shape) == 1
            and math.prod(map(copies.__getitem__, index.depends - table.depends)) <= size
        )

    def _pull_back(self, step: Value, cotangent: Nodes) -> list[tuple[Value, Nodes]]:
        moving = [one.is_float and (one.has_parameters or "score" in one.depends) for one in step.operands]
        if not any(moving):
            return []
        if slope := translation.OWN_SLOPES.get(step.name):
            (operand,) = step.operands
            return [(operand, nodes_of(cotangent * np.frompyfunc(slope, 1, 1)(self._read(operand)), step.shape))]

        def pull_back(cotangent: jax.Array, *operands: jax.Array) -> Any:
            def run(*moved: jax.Array) -> jax.Array:
                given = iter(moved)
                assert step.function is not None
                return step.function(*(next(given) if moves else x for x, moves in zip(operands, moving, strict=True)))

            result, rule = jax.vjp(run, *(x for x, moves in zip(operands, moving, strict=True) if moves))
            return rule(cotangent.astype(result.dtype))

        assert step.equation is not None
        types = [var.aval for var in (step.equation.outvars[step.result], *step.equation.invars)]
        traced = jax.make_jaxpr(pull_back)(*types)
        terms = translation.translate_jaxpr(traced.jaxpr, traced.consts, [cotangent, *map(self._read, step.operands)])
        return list(zip((one for one, moves in zip(step.operands, moving, strict=True) if moves), terms, strict=True))


def _margins(side: str, count: int) -> tuple[int, int]:
    """Room in a long array for the tiles that overhang the last token, so that a kernel need not clamp its index."""
    return (0, 0) if count < 3 * _MARGIN else (_MARGIN * (side == "diagonal"), _MARGIN)


def _typed(element: Node, dtype: Any) -> Node:
    return element > 0 if dtype == np.bool_ else element


def _starts(lookup: Value) -> list[tuple[Value | None, int]]:
    """For each axis of the table, the value that holds its index, if any, and which element of that value it is."""
    table, *starts = lookup.operands
    if lookup.name == "dynamic_slice":
        return [(start, 0) for start in starts]
    assert lookup.equation is not None
    parts = [(starts[0], part) for part in range(math.prod(starts[0].shape))]
    joined = starts[0]
    while (
        joined.name in _RESHAPES
        and math.prod(joined.operands[0].shape) == len(parts)
        and joined.operands[0].dtype == joined.dtype
    ):
        joined = joined.operands[0]
    if joined.name in ("concatenate", "stack") and len(joined.operands) == len(parts):
        parts = [(operand, 0) for operand in joined.operands]
    by_axis = dict(zip(lookup.equation.params["dimension_numbers"].start_index_map, parts, strict=False))
    return [by_axis.get(axis, (None, 0)) for axis in range(len(table.shape))]


def _share(table: Value, index: Value, axis: int) -> Value:
    def take(table: jax.Array, index: jax.Array) -> jax.Array:
        return jnp.take(table, jnp.reshape(index, ()), axis, mode="clip")

    shape = table.shape[:axis] + table.shape[axis + 1 :]
    return graph.derived("gather", shape, table.dtype, (table, index), function=take)
