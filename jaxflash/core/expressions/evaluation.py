"""Evaluates expressions with jnp, on arrays that broadcast against each other."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxflash.core.expressions import lookups
from jaxflash.core.expressions.format import Expression, MaskMod, Operation, ScoreMod

# Reads a captured array, given its number and the indices. It must clamp them.
Lookup = Callable[[int, jax.Array], jax.Array]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "xor")},
    **{name: getattr(jnp, name) for name in ("abs", "atan2", "floor", "round", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: getattr(jnp, name) for name in ("pow", "tanh", "sin", "cos", "mod")},
    "select": jnp.where,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "div": operator.truediv,
    "erf": jax.lax.erf,
    "stop_gradient": jax.lax.stop_gradient,
    "floor_div": jnp.floor_divide,
    "shift_left": jnp.left_shift,
    "shift_right": jnp.right_shift,
    "and": operator.and_,
    "or": operator.or_,
    "not": jnp.logical_not,
}


def evaluate(
    expression: Expression,
    lookup: Lookup,
    dtype: DTypeLike = jnp.float32,
    replacements: Mapping[str, Callable[..., Any]] | None = None,
    **inputs: Any,
) -> list[jax.Array]:
    """Its results, given its `score`, `row`, `column`, `last_row` and `last_column`, as far as it uses them.

    `dtype` is that of its floats. A result broadcasts to the inputs' shape, and may be smaller.
    `replacements` stand in for jnp's functions for some operations.
    """
    functions = {**_FUNCTIONS, **(replacements or {})}
    dtypes = {"float": dtype, "int": jnp.int32, "bool": jnp.bool_}
    values: list[Any] = []
    for name, type_, places, value in expression.operations:
        operands = [values[place] for place in places]
        if name == "constant":
            assert value is not None
            values.append(jnp.full((), value, dtypes[type_]))
        elif name == "lookup":
            assert isinstance(value, int)
            values.append(lookup(value, operands[0]))
        elif name in ("to_int", "to_float"):
            values.append(operands[0].astype(dtypes[type_]))
        else:
            values.append(functions[name](*operands) if operands else inputs[name])
    return [values[place] for place in expression.results]


def lookup_in(captured: Sequence[jax.Array], in_order: bool = False) -> Lookup:
    """A lookup for blocks `[*B, N, rows, columns]`."""

    def lookup(array: int, index: jax.Array) -> jax.Array:
        has_gradient = jnp.issubdtype(captured[array].dtype, jnp.floating)
        return (lookups.read_in_order if in_order and has_gradient else lookups.read)(captured[array], index)

    return lookup


def mask_of_block(mask_mod: MaskMod, captured: Sequence[jax.Array], row: Any, column: Any, dtype: DTypeLike) -> Any:
    """Which pairs are visible. `row`, `column` and the result broadcast to `[*B, N, rows, columns]`."""
    return evaluate(mask_mod.value, lookup_in(captured), dtype, row=row, column=column)[0]


def scores_of_block(
    score_mod: ScoreMod,
    captured: Sequence[jax.Array],
    scores: jax.Array,
    visible: jax.Array,
    row: Any,
    column: Any,
    in_order: bool = False,
) -> jax.Array:
    """The new scores `[*B, N, rows, columns]`, with -inf where not `visible`.

    JAX can differentiate them any number of times, by `scores` and `captured`. Hidden pairs add nothing to that.
    With `in_order`, the gradients of `captured` are summed in a fixed order on any device.
    """
    lookup = lookup_in(captured, in_order)
    plain = evaluate(score_mod.value, lookup, scores.dtype, score=scores, row=row, column=column)[0]
    visible &= plain != -jnp.inf

    def guard(array: jax.Array) -> jax.Array:
        return jnp.where(visible, array, jax.lax.stop_gradient(array))

    # The lookups become inputs, so that each is guarded before a gradient is summed into its array.
    derivatives, tokens = score_mod.derivatives, {"row": row, "column": column}
    places = [place for place, one in enumerate(derivatives.operations) if one.name == "lookup"]
    found = evaluate(derivatives.keeping(places), lookup, scores.dtype, score=scores, **tokens)
    inputs = {f"lookup {place}": guard(value) for place, value in zip(places, found, strict=True)}
    return jnp.where(visible, _new_scores(score_mod, {"score": guard(scores), **tokens, **inputs}), -jnp.inf)


def _results(score_mod: ScoreMod, inputs: Mapping[str, Any], places: Sequence[int]) -> list[jax.Array]:
    operations = tuple(
        Operation(f"lookup {place}", one.type) if one.name == "lookup" else one
        for place, one in enumerate(score_mod.derivatives.operations)
    )
    scores = inputs["score"]
    results = evaluate(Expression(operations, ()).keeping(places), lookup_in(()), scores.dtype, **inputs)
    return [result + jnp.zeros_like(scores) for result in results]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _new_scores(score_mod: ScoreMod, inputs: Mapping[str, Any]) -> jax.Array:
    return _results(score_mod, inputs, score_mod.derivatives.results[:1])[0]


@_new_scores.defjvp
def _new_scores_jvp(score_mod: ScoreMod, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Takes the expression's own derivatives, which follow any custom rule in the user's function."""
    operations, results = score_mod.derivatives
    places = {(one.value, one.operands): place for place, one in enumerate(operations) if one.name == "lookup"}
    moving = [places[array, (index,)] for array, index in zip(score_mod.arrays, results[2::2], strict=True)]
    names = ["score", *(f"lookup {place}" for place in moving)]
    slopes = _results(score_mod, primals[0], results[1::2])
    terms = [slope * tangents[0][name] for slope, name in zip(slopes, names, strict=True)]
    return _new_scores(score_mod, primals[0]), functools.reduce(operator.add, terms)
