"""Has XLA compute, outside the kernel, what depends on one token or on `key - query` alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.arguments.functions import graph, guarding
from jaxflash.arguments.functions.graph import ARGUMENTS, INDICES, LOOKUPS, TOKENS, Value
from jaxflash.core.expressions import lookups
from jaxflash.core.expressions.nodes import INT_MAX, in_order
from jaxflash.core.warning import warn_caller

_LONG_ROW = 1024


class NewKeys(NamedTuple):
    """Where the keys that a ragged step adds have positions of their own. Each is int32 `[1, queries]`."""

    columns: jax.Array  # what a token's column is more than its row
    first_rows: jax.Array  # of each token's sequence
    positions: jax.Array


class Frame(NamedTuple):
    """How a call's rows and columns map to the batch entries and positions that the functions get."""

    batch: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    # What a token's position is more than its index: an int, or int32 `[*b, 1]` or `[*b, tokens]`.
    query_shift: int | jax.Array = 0
    key_shift: int | jax.Array = 0
    # Where sequences are packed: each token's sequence `[1, tokens]`, which stands for `batch`. Keys need none.
    # These never decrease, and a shift only changes where they do, unless `new_keys` has moved the queries.
    query_sequences: jax.Array | None = None
    key_sequences: jax.Array | None = None
    sequences: int = 0  # how many are packed
    # With these, what is computed for each key has an entry for each column, and then one for each new token.
    new_keys: NewKeys | None = None
    # Whether the call will be run in blocks, as in a ring. The first captured array is then `[*1, 1, 2]`, and must
    # be set to each block's first row and column.
    has_blocks: bool = False

    @property
    def is_regular(self) -> bool:
        """Whether `key - query` is `column - row` plus a number for each batch entry."""
        shifts = (self.query_shift, self.key_shift)
        return all(isinstance(shift, int) or shift.shape[-1] == 1 for shift in shifts)

    @property
    def longest(self) -> int:
        return max(self.queries, self.keys)

    def sequences_of(self, side: str) -> jax.Array | None:
        return self.key_sequences if side == "key" else self.query_sequences

    def side(self, value: Value) -> str | None:
        """What a value is computed for each of: "query", "key", "diagonal" or "head". None if it cannot be hoisted."""
        tokens = value.depends & TOKENS
        if "score" in value.depends or len(tokens) > 1 or ("diagonal" in tokens and self.new_keys):
            return None
        side = next(iter(tokens), "head")
        if self.query_sequences is None or "batch" not in value.depends:
            return side
        if side == "key":
            return None if self.key_sequences is None else side
        return None if side == "diagonal" else "query"

    def count(self, side: str) -> int:
        diagonals = self.queries + self.keys - 1 if self.is_regular else 2 * self.longest
        keys = self.keys + (self.queries if self.new_keys else 0)
        return max(1, {"query": self.queries, "key": keys, "diagonal": diagonals, "head": 1}[side])


def warn_if_quadratic(name: str, result: Value, frame: Frame) -> None:
    """Warns of a long array for each token, unless the function closes over about as much anyway."""
    values = in_order([result])
    given = max((math.prod(one.shape) for one in values if one.name == "array"), default=0)
    for one in values:
        side, size = frame.side(one), math.prod(one.shape)
        if side and side != "head" and size >= _LONG_ROW and frame.count(side) * size > max(2 * given, _LONG_ROW**2):
            warn_caller(
                f"{name} makes an array of shape {one.shape} for each token{one.place}. If that array grows with the "
                "sequence, time and memory are quadratic. Compute it beforehand, and look up single elements.",
                UserWarning,
            )
            return


def compute(value: Value, frame: Frame, reproducible: bool = False) -> jax.Array:
    """A value for each batch entry, head and entry of its side: `[*b, n, count, *value.shape]`."""
    side = frame.side(value)
    assert side is not None
    indices = _indices(frame, side)
    needed = value.depends - {"diagonal"} | ({"key"} if side == "diagonal" else set())
    zero = jnp.zeros((1,) * (len(frame.batch) + 2), jnp.int32)
    given = {ARGUMENTS[name]: indices[name] if name in needed else zero for name in INDICES}
    for one in in_order([value]):
        if one.name == "sequences":
            unpacked = Frame((frame.sequences,), frame.heads, 1, 1, sequences=frame.sequences)
            given[one] = jnp.moveaxis(compute(one.source, unpacked, reproducible), 0, 2)[None]
        is_one_slice = one.name == "dynamic_slice" and not one.depends
        if reproducible and one.has_parameters and one.name in LOOKUPS and not is_one_slice:
            given[one] = _look_up_in_order(one, given, zero.ndim)
    return _for_each_entry(value, given, zero.ndim)


def _for_each_entry(value: Value, given: dict[Value, jax.Array], rank: int) -> jax.Array:
    """`given` arrays and the result start with the `rank` axes `[*b, n, count]`, of which those of size 1 broadcast."""
    used = {one: given[one] for one in in_order([value], lambda one: one not in given) if one in given}
    shape = jnp.broadcast_shapes((1,) * rank, *(array.shape[:rank] for array in used.values()))
    function: Any = functools.partial(_evaluate, value, list(used))
    for axis in reversed(range(rank)):
        if shape[axis] != 1:
            function = jax.vmap(function, tuple(None if array.shape[axis] == 1 else 0 for array in used.values()))
    arrays = [array.squeeze([axis for axis in range(rank) if array.shape[axis] == 1]) for array in used.values()]
    return jnp.asarray(function(*arrays)).reshape(*shape, *value.shape)


def _look_up_in_order(lookup: Value, given: dict[Value, jax.Array], rank: int) -> jax.Array:
    """Many entries may read one element, whose gradient a GPU would then add up in no fixed order."""
    table = _for_each_entry(lookup.operands[0], given, rank)
    if table.size > INT_MAX:
        raise ValueError(
            f"with reproducible=True, score_mod may index floats only in arrays of up to {INT_MAX} elements"
        )
    places = graph.places_read(lookup)
    numbers = jnp.arange(table.size, dtype=jnp.int32).reshape(table.shape)
    index = _for_each_entry(places, given | {places.operands[0]: numbers}, rank)
    found = lookups.read_in_order(table.ravel(), index.ravel()).reshape(index.shape)
    return jnp.where(index >= 0, found, jax.lax.stop_gradient(_for_each_entry(lookup, given, rank)))


def _indices(frame: Frame, side: str) -> dict[str, jax.Array]:
    def spread(array: int | jax.Array) -> Any:
        return array if isinstance(array, int) else _replicated(array)[..., None, :]

    ones = (1,) * len(frame.batch)
    tokens = jnp.arange(frame.count(side), dtype=jnp.int32).reshape(*ones, 1, -1)
    indices = {
        "batch": jnp.arange(math.prod(frame.batch), dtype=jnp.int32).reshape(*frame.batch, 1, 1),
        "head": jnp.arange(frame.heads, dtype=jnp.int32).reshape(*ones, frame.heads, 1),
    }
    if (sequences := frame.sequences_of(side)) is not None:
        indices["batch"] = spread(sequences)
    if side == "key" and frame.new_keys:
        indices[side] = jnp.concatenate([tokens[..., : frame.keys], spread(frame.new_keys.positions)], -1)
    elif side in ("query", "key"):
        indices[side] = tokens + spread(frame.query_shift if side == "query" else frame.key_shift)
    elif frame.is_regular:  # on a diagonal the query is 0
        indices["key"] = tokens - (frame.queries - 1) + spread(frame.key_shift) - spread(frame.query_shift)
    else:
        indices["key"] = tokens - frame.longest
    return indices


def _evaluate(value: Value, given: Sequence[Value], *arrays: jax.Array) -> Any:
    known: dict[Value, Any] = dict(zip(given, arrays, strict=True))
    for one in in_order([value], lambda one: one not in given):
        if one not in known:
            operands = [known[operand] for operand in one.operands]
            known[one] = _replicated(one.source) if one.function is None else guarding.run(one, operands)
    return known[value]


def _replicated(array: Any) -> Any:
    """On an explicit mesh, JAX could not tell how a lookup is to be split if its array or index is."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array
