"""Translates JAX's primitives into an expression's nodes. An array is a NumPy array of nodes, and mostly a scalar."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxflash.arguments.functions.rearranging import REARRANGEMENTS
from jaxflash.core.expressions.format import MAX_OPERATIONS, Type
from jaxflash.core.expressions.nodes import INT_MAX, INT_MIN, Node, apply, constant, select

Nodes = np.ndarray


class Untranslatable(Exception):
    """Its message names what a kernel cannot compute."""


def _trunc(x: Node) -> Node:
    return select(x < 0, -apply("floor", -x), apply("floor", x))


def _sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, -1, x))


def _power(x: Node, y: int) -> Node:
    if y <= 1:
        return x if y == 1 else constant(1, x.type) if y == 0 else 1 / _power(x, -y)
    root = _power(x, y // 2)
    return root * root * _power(x, y % 2)


def _of(name: str) -> Callable[..., Node]:
    return functools.partial(apply, name)


_exp, _expm1, _log1p, _sqrt, _atan2 = map(_of, ("exp", "expm1", "log1p", "sqrt", "atan2"))

# What is the same for every dtype that the primitive takes.
_SCALAR: dict[str, Callable[..., Node]] = {
    **{name: _of(name) for name in ("add", "sub", "mul", "abs", "and", "or", "xor", "floor", "sqrt", "exp", "expm1")},
    **{name: _of(name) for name in ("log", "log1p", "tanh", "erf", "sin", "cos", "atan2")},
    **dict.fromkeys(("copy", "copy_p", "name", "pvary", "reshard", "sharding_constraint"), lambda x: x),
    "add_any": _of("add"),
    "stop_gradient": lambda x: apply("stop_gradient", x) if x.type == "float" else x,
    "not": lambda x: ~x,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "ceil": lambda x: -apply("floor", -x),
    "is_finite": lambda x: abs(x) < math.inf,
    "rsqrt": lambda x: 1 / _sqrt(x),
    "cbrt": lambda x: _sign(x) * apply("pow", abs(x), 1 / 3),
    "pow": lambda x, y: apply("pow", x, y if y.type == "float" else apply("to_float", y)),
    "exp2": lambda x: _exp(x * math.log(2)),
    "log2": lambda x: apply("log", x) / math.log(2),
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "erfc": lambda x: 1 - apply("erf", x),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: _atan2(x, 1),
    "asin": lambda x: _atan2(x, _sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _atan2(_sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "cosh": lambda x: (_exp(x) + _exp(-x)) * 0.5,
    "asinh": lambda x: _sign(x) * _log1p(abs(x) + x * x / (1 + _sqrt(1 + x * x))),
    "acosh": lambda x: apply("log", x + _sqrt((x - 1) * (x + 1))),
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
}
# Since JAX 0.12.2, its own derivatives of these work on a float's bits.
OWN_SLOPES: dict[str, Callable[[Node], Node]] = {
    "erf": lambda x: _exp(-x * x) * (2 / math.sqrt(math.pi)),
    "erfc": lambda x: _exp(-x * x) * (-2 / math.sqrt(math.pi)),
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")
_DIVISIONS = ("div", "rem", "floor_divide", "remainder")
_BY_DTYPE = ("min", "max", "clamp", "sign", "round", "integer_pow", "select_n", "convert_element_type")
ELEMENTWISE = frozenset((*_SCALAR, *_COMPARISONS, *_SHIFTS, *_DIVISIONS, *_BY_DTYPE))
_REDUCTIONS = {f"reduce_{name}": name for name in ("and", "or", "min", "max")} | {"reduce_sum": "add"}
_OF_NOTHING = {"reduce_sum": 0, "reduce_or": 0, "reduce_and": -1}
_CALLS = ("jit", "closed_call", "core_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")
KNOWN = ELEMENTWISE | {*_REDUCTIONS, *_CALLS, *REARRANGEMENTS, "argmax"}


def type_of(dtype: Any) -> Type:
    if dtype == np.bool_:
        return "bool"
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.integer) and dtype != np.uint64:
        return "int"
    raise Untranslatable(f"the dtype {dtype}")


def nodes_of(nodes: Any, shape: Sequence[int] = ()) -> Nodes:
    return np.array(nodes, object).reshape(shape)


def constants(values: Any, dtype: Any) -> Nodes:
    values, type_ = np.asarray(values).astype(dtype), type_of(dtype)
    check_size(values.shape)
    if dtype == np.int64 and (values != values.astype(np.int32)).any():
        raise Untranslatable(f"the constant {values}, which does not fit 32 bits")
    return nodes_of([constant(value.item(), type_) for value in values.flat], values.shape)


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_OPERATIONS:
        raise Untranslatable(f"all of an array of shape {tuple(shape)}")


def name_of(equation: JaxprEqn) -> str:
    """The primitive's name. Integer `//` and `%` keep theirs: intervals could not see through their parts."""
    name = equation.primitive.name
    if name == "jit" and equation.params["name"] in _DIVISIONS[2:]:
        is_from_jnp = "jax/_src/numpy" in (equation.params["jaxpr"].jaxpr.debug_info.func_src_info or "")
        if is_from_jnp and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.signedinteger):  # type: ignore[attr-defined]
            return equation.params["name"]
    return name


def body_of(equation: JaxprEqn) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr that an equation simply calls, and its constants."""
    if name_of(equation) not in _CALLS:
        return None
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def translate_jaxpr(jaxpr: Any, consts: Sequence[Any], arguments: Sequence[Nodes]) -> list[Nodes]:
    if any(isinstance(const, jax.core.Tracer) for const in consts):
        raise Untranslatable("a traced array that a custom derivative closes over")
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {var: constants(const, var.aval.dtype) for var, const in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: Any) -> Nodes:
        return constants(var.val, var.aval.dtype) if isinstance(var, Literal) else known[var]  # type: ignore[attr-defined]

    for equation in jaxpr.eqns:
        known |= zip(equation.outvars, translate(equation, [read(var) for var in equation.invars]), strict=True)
    return [read(var) for var in jaxpr.outvars]


def translate(equation: JaxprEqn, operands: Sequence[Nodes]) -> list[Nodes]:
    if body := body_of(equation):
        return translate_jaxpr(*body, operands)
    name, params = name_of(equation), equation.params
    if name not in KNOWN:
        raise Untranslatable(name)
    results: list[Any] = [var.aval for var in equation.outvars]
    for result in results:
        check_size(result.shape)
    if name in REARRANGEMENTS:
        moved = REARRANGEMENTS[name](*operands, **params)
        parts = moved if equation.primitive.multiple_results else [moved]
        return [nodes_of(part, result.shape) for part, result in zip(parts, results, strict=True)]
    (result,) = results
    dtypes = [var.aval.dtype for var in equation.invars]  # type: ignore[attr-defined]

    def scalar(name: str, *nodes: Node) -> Node:
        return _wrapped(_scalar(name, params, dtypes[-1], result.dtype, nodes), result.dtype)

    nodes: Any
    if name in ELEMENTWISE:
        nodes = np.frompyfunc(functools.partial(scalar, name), len(operands), 1)(*operands)
    elif name in _OF_NOTHING and not operands[0].size:
        nodes = constants(np.full(result.shape, _OF_NOTHING[name]), result.dtype)
    elif name in _REDUCTIONS and operands[0].size:
        reduction: Any = np.frompyfunc(functools.partial(scalar, _REDUCTIONS[name]), 2, 1)
        nodes = functools.reduce(lambda x, axis: reduction.reduce(x, axis), sorted(params["axes"])[::-1], operands[0])
    elif name == "argmax" and dtypes[0] == np.bool_:  # as in jnp.select
        nodes = np.apply_along_axis(_first_true, params["axes"][0], operands[0])
    else:
        raise Untranslatable(name)
    return [nodes_of(nodes, result.shape)]


def _first_true(conditions: Nodes) -> Nodes:
    first = constant(0, "int")
    for place in reversed(range(len(conditions))):
        first = select(conditions[place], place, first)
    return nodes_of(first)


def _scalar(name: str, params: Any, dtype: Any, result_dtype: Any, operands: Sequence[Node]) -> Node:
    """`dtype` is that of the last operand."""
    x, y = operands[0], operands[-1]
    if name in _SCALAR:
        return _SCALAR[name](*operands)
    if name in _COMPARISONS:
        x, y = _ordered(x, dtype), _ordered(y, dtype)
        if name in ("eq", "ne"):
            return x.equals(y) if name == "eq" else ~x.equals(y)
        return apply(name, x, y) if name[0] == "l" else apply(f"l{name[1]}", y, x)
    if name in ("min", "max"):
        if x.type == "bool":
            return x & y if name == "min" else x | y
        return _ordered(apply(name, _ordered(x, dtype), _ordered(y, dtype)), dtype)
    if name == "clamp":
        return _scalar("min", params, dtype, dtype, (_scalar("max", params, dtype, dtype, operands[:2]), y))
    if name in _DIVISIONS:
        return _divided(name, x, y, dtype)
    if name in _SHIFTS:
        return _shifted(name, x, y, dtype)
    if name == "sign":
        return select(x.equals(0), 0, 1) if dtype == np.uint32 else _sign(x)
    if name == "round":
        if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return apply("round", x)
        return _trunc(x) + select(abs(x - _trunc(x)) >= 0.5, _sign(x), 0)
    if name == "integer_pow":
        return _power(x, params["y"])
    if name == "select_n":
        if x.type == "bool":
            return select(x, y, operands[1])
        for case in reversed(range(len(operands) - 2)):
            y = select(x <= case, operands[1 + case], y)
        return y
    return _converted(x, dtype, result_dtype)


def _ordered(x: Node, dtype: Any) -> Node:
    """What compares like `x`. A uint32 is held as the int32 with its bits."""
    return select(x, 1, 0) if x.type == "bool" else x ^ INT_MIN if dtype == np.uint32 else x


def _wrapped(x: Node, dtype: Any) -> Node:
    """Narrow ints wrap around sooner than int32."""
    if type_of(dtype) != "int" or jnp.iinfo(dtype).bits >= 32:
        return x
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return x if low <= x.range[0] and x.range[1] <= high else (x - low) % (high - low + 1) + low


def _converted(x: Node, dtype: Any, result_dtype: Any) -> Node:
    type_ = type_of(result_dtype)
    if x.type == type_:
        if dtype == np.uint32 and result_dtype == np.int64 and x.range[0] < 0:
            raise Untranslatable("a cast of uint32 to int64")
        return x
    if x.type == "bool":
        return select(x, 1, 0, type_)
    if type_ == "bool":
        return ~x.equals(0)
    if type_ == "float":
        if dtype == np.uint32:
            return apply("to_float", (x >> 16) % 2**16) * 2**16 + apply("to_float", x % 2**16)
        return apply("to_float", x)
    if result_dtype == np.uint32:
        raise Untranslatable("a cast of a float to uint32")
    low, high = max(jnp.iinfo(result_dtype).min, INT_MIN), min(jnp.iinfo(result_dtype).max, INT_MAX)
    inside = apply("to_int", select(x.equals(x), x, 0).clip(low, min(high, 2**31 - 128)))
    return select(x >= high, high, inside)


def _divided(name: str, x: Node, y: Node, dtype: Any) -> Node:
    if x.type == "float":
        return x / y if name == "div" else x - _trunc(x / y) * y
    size = apply("max", abs(y), 1)
    if name == "remainder":
        return select(y < 0, -(-x % size), x % size)
    if name == "floor_divide":
        # Dividing by zero gives what jnp gives.
        return select(y.equals(0), select(x.equals(0), -1, -2), select(y < 0, -x, x) // size)
    if dtype == np.uint32:
        rough = select(y < 0, 0, ((x >> 1) & INT_MAX) // size * 2)
        quotient = rough + select(_ordered(x - rough * y, dtype) >= _ordered(y, dtype), 1, 0)
    else:
        towards_zero = x // size + select((x < 0) & (x % size > 0), 1, 0)
        quotient = select(y < 0, -towards_zero, towards_zero)
    return select(y.equals(0), -1, quotient) if name == "div" else x - quotient * y


def _shifted(name: str, x: Node, y: Node, dtype: Any) -> Node:
    bits = min(jnp.iinfo(dtype).bits, 32)
    is_beyond, amount = (y < 0) | (y >= bits), y.clip(0, bits - 1)
    if name == "shift_left":
        return select(is_beyond, 0, x << amount)
    if name == "shift_right_arithmetic":
        return _wrapped(x, np.dtype(f"int{max(bits, 8)}")) >> select(is_beyond, bits - 1, amount)
    return select(is_beyond, 0, (x >> amount) & (constant(2, "int") << bits - 1 - amount) - 1)
