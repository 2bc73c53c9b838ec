"""Traces a user's function into a graph of values, each of which knows the arguments that it depends on."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DebugInfo, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import summarize

from jaxflash.arguments.functions import translation
from jaxflash.arguments.options import describe

# "diagonal" stands for `key - query`.
TOKENS = frozenset(("query", "key", "diagonal"))
INDICES = ("batch", "head", "query", "key")
LOOKUPS = ("gather", "dynamic_slice")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One of the function's arguments, a `source` that it closes over, or a result of `function`."""

    shape: tuple[int, ...]
    dtype: Any
    name: str  # of the argument or the primitive; "literal" or "array" for a source
    depends: frozenset[str] = frozenset()
    operands: tuple["Value", ...] = ()
    function: Callable[..., Any] | None = None
    source: Any = None
    equation: JaxprEqn | None = None
    result: int = 0  # which of the equation's
    # If it is an int `a * query + b * key` plus something that depends on neither: `(a, b)`.
    slopes: tuple[int, int] | None = None
    has_parameters: bool = False  # whether a gradient could flow from it to a closed-over array

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def place(self) -> str:
        """Where in the user's code it comes from."""
        return "" if self.equation is None else f" at {summarize(self.equation.source_info)}"


ARGUMENTS = {
    name: Value((), np.dtype(np.int32), name, frozenset([name]), slopes=(int(name == "query"), int(name == "key")))
    for name in INDICES
}


def trace(name: str, function: Callable[..., Any], score_dtype: Any) -> Value:
    """The result of `score_mod` or `mask_mod`."""
    is_score = name == "score_mod"
    arguments = [Value((), score_dtype, "score", frozenset(["score"]))] * is_score + list(ARGUMENTS.values())
    shapes = [jax.ShapeDtypeStruct((), argument.dtype) for argument in arguments]
    _check_signature(name, function, [argument.name for argument in arguments])
    expected = f"{name} must return one {'float' if is_score else 'bool'}"

    # A new function each time: JAX would remember the old one's trace, and so the arrays that it closed over then.
    def checked(*scalars: jax.Array) -> jax.Array:
        result = function(*scalars)
        if not isinstance(result, jax.Array | np.ndarray | np.generic | bool | int | float):
            raise TypeError(f"{expected}, but returned {describe(result)}")
        result = jnp.asarray(result)
        if result.shape != () or (result.dtype == bool) == is_score or jnp.iscomplexobj(result):
            raise TypeError(f"{expected}, but returned {result.dtype} of shape {result.shape}")
        return result.astype(score_dtype) if is_score else result

    try:
        closed = jax.make_jaxpr(checked)(*shapes)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(f"{name} gets traced scalars: use jnp.where, &, | and ~ for if, and, or and not") from error
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(f"{name} gets traced scalars: use jnp, and make what it indexes a JAX array") from error
    if effects := [effect for effect in closed.effects if "NamedAxis" not in type(effect).__name__]:
        raise TypeError(f"{name} must have no side effects, but has {', '.join(type(one).__name__ for one in effects)}")
    return _inline(closed.jaxpr, closed.consts, arguments)[0]


def _check_signature(name: str, function: Callable[..., Any], arguments: Sequence[str]) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except ValueError:  # it has no signature
        return
    except TypeError as error:
        raise TypeError(f"{name} must take ({', '.join(arguments)}), but calling it so gives: {error}") from None


def bind(equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
    """Runs one equation."""
    variables = [Var(var.aval) for var in equation.invars]
    alone = equation.replace(invars=[*variables])
    debug_info = DebugInfo("jaxflash", equation.primitive.name, None, None)
    jaxpr = Jaxpr((), variables, equation.outvars, [alone], equation.effects, debug_info)
    return jax.core.eval_jaxpr(jaxpr, (), *operands)


def derived(name: str, shape: Sequence[int], dtype: Any, operands: Sequence[Value], **fields: Any) -> Value:
    depends = frozenset().union(*(operand.depends for operand in operands))
    slopes = _slopes(name, operands) if depends & TOKENS else (0, 0)
    if depends & TOKENS and dtype not in (np.int32, np.int64):
        slopes = None
    if slopes and slopes[0] == -slopes[1] and depends & TOKENS:
        depends = depends - TOKENS | {"diagonal"}
    has_parameters = jnp.issubdtype(dtype, jnp.floating) and any(operand.has_parameters for operand in operands)
    return Value(
        tuple(shape), dtype, name, depends, tuple(operands), slopes=slopes, has_parameters=has_parameters, **fields
    )


def literal(number: np.generic) -> Value:
    return _source(number, jax.typeof(number), True)


def of_each_sequence(value: Value, sequences: int) -> Value:
    """A value of the batch entry, stacked for all the sequences of a packed call. That value is its `source`."""
    shape, depends = (sequences, *value.shape), value.depends - {"batch"}
    return Value(shape, value.dtype, "sequences", depends, source=value, has_parameters=value.has_parameters)


def places_read(lookup: Value) -> Value:
    """The same lookup in a new argument, a table of int32. It gives -1 for an index that reads nothing."""
    table, *starts = lookup.operands
    function, equation = lookup.function, lookup.equation
    if equation is not None and lookup.name == "gather":
        function = functools.partial(_result, equation.replace(params={**equation.params, "fill_value": -1}), 0)
    numbers = Value(table.shape, np.dtype(np.int32), "numbers")
    return derived(lookup.name, lookup.shape, numbers.dtype, (numbers, *starts), function=function)


def _slopes(name: str, operands: Sequence[Value]) -> tuple[int, int] | None:
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,), "pvary": (1,)}.get(name)
    known = [operand.slopes for operand in operands if operand.slopes is not None]
    if signs is None or len(known) < len(operands):
        return None
    by_query, by_key = (sum(sign * slopes[side] for sign, slopes in zip(signs, known, strict=True)) for side in (0, 1))
    return by_query, by_key


def _source(array: Any, aval: Any, may_be_literal: bool) -> Value:
    """A number in the function's text is compiled in. A JAX array never is, so that new values compile nothing."""
    is_literal = may_be_literal and not aval.shape and not isinstance(array, jax.Array)
    has_parameters = not is_literal and jnp.issubdtype(aval.dtype, jnp.floating)
    name = "literal" if is_literal else "array"
    return Value(aval.shape, aval.dtype, name, source=array, slopes=(0, 0), has_parameters=has_parameters)


def _inline(
    jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Value], caller: JaxprEqn | None = None
) -> list[Value]:
    """The results of a jaxpr, with the calls in it opened, but for those that have derivatives of their own."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {var: _source(const, var.aval, False) for var, const in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: Any) -> Value:
        return _source(var.val, var.aval, True) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        if caller and not summarize(equation.source_info):  # inside jnp, no line is the user's
            equation = equation.replace(source_info=caller.source_info)
        name, body = translation.name_of(equation), translation.body_of(equation)
        operands = [read(var) for var in equation.invars]
        if body and not name.startswith("custom_"):
            known |= zip(equation.outvars, _inline(*body, operands, equation), strict=True)
            continue
        for result, var in enumerate(equation.outvars):
            function = functools.partial(_result, equation, result)
            fields = {"function": function, "equation": equation, "result": result}
            known[var] = derived(name, var.aval.shape, var.aval.dtype, operands, **fields)
    return [read(var) for var in jaxpr.outvars]


def _result(equation: JaxprEqn, result: int, *operands: Any) -> Any:
    """A stray index is clamped here, as XLA would clamp it, so that the gradient goes to the element that was read."""
    if equation.primitive.name == "dynamic_slice":
        table, *starts = operands
        ends = np.subtract(table.shape, equation.params["slice_sizes"]).tolist()
        operands = (table, *(jnp.clip(start, 0, end) for start, end in zip(starts, ends, strict=True)))
    elif equation.primitive.name == "gather" and equation.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        equation = equation.replace(params={**equation.params, "mode": jax.lax.GatherScatterMode.CLIP})
    return bind(equation, *operands)[result]
