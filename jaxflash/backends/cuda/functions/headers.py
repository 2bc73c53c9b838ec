"""Generates the headers that replace kernels/functions/score_mod.h and mask_mod.h, which explain their parts."""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxflash.backends.cuda import headers
from jaxflash.backends.cuda.functions.statements import Statements, cost
from jaxflash.core.expressions import Expression, MaskMod, ScoreMod
from jaxflash.core.expressions.format import MAX_INDEX
from jaxflash.core.spec import Operands

_OVERHANG = headers.constant("kOverhang")
_SHORT_MASK, _LONG_SCORE = 48, 100  # in instructions
_PATTERNS = {(): "kHead", ("row",): "kQuery", ("column",): "kKey"}


def score_mod(function: ScoreMod, operands: Operands, queries: int, keys: int) -> str:
    """Both passes take the expression with the derivatives, and the compiler drops what a kernel does not use."""
    expression = function.derivatives
    code = Statements(expression, operands, queries + _OVERHANG, keys + _OVERHANG)
    value, slope, *rest = expression.results
    terms = list(zip(function.arrays, rest[::2], rest[1::2], strict=True))
    steps = diagonal_steps(expression)
    described = [
        f"Term{{{array}, Pattern::{_pattern(code.inputs[index], steps[index])}, {_bool(is_one(expression, by))}}}"
        for array, index, by in terms
    ]
    places = ", ".join(f"table{array}.place(p, {code.name(index)})" for array, index, _ in terms)
    by_element = ", ".join(code.name(by) for _, _, by in terms)
    lines = [
        "inline constexpr bool kHasScoreMod = true;",
        f"inline constexpr bool kScoreModIsLong = {_bool(is_long(function))};",
        f"inline constexpr int kTerms = {len(terms)};",
        "DEVICE constexpr Term term(int n) {",
        *(f"if (n == {number}) return {term};" for number, term in enumerate(described)),
        "return {};",
        "}",
        "template <Side kSide> struct ScoreMod;",
    ]
    for side, own, other in (("kQuery", "row", "column"), ("kKey", "column", "row")):
        early = [place for place in code.variables() if code.inputs[place] <= {own}]
        lines += [
            f"template <> struct ScoreMod<Side::{side}> {{",
            *_tables([expression], operands),
            *(f"{code.operations[place].type} v{place};" for place in early),
            "DEVICE void set_head(const Params& p, int batch, int head) {",
            *_finding_tables([expression]),
            "}",
            f"DEVICE void set_token(const Params& p, int {own}) {{",
            *(f"v{place} = {code.value(place)};" for place in early),
            "}",
            f"DEVICE Modified<kTerms> operator()(const Params& p, float factor, float scale, Column {other}) const {{",
            *code.along(other, [place for place in code.variables() if place not in early]),
            f"return {{{code.name(value)}, {code.name(slope)}, {{{places}}}, {{{by_element}}}}};",
            "}",
            "};",
        ]
    return _header(lines)


def mask_mod(function: MaskMod, operands: Operands) -> str:
    value, bounds = (Statements(expression, operands, MAX_INDEX, MAX_INDEX) for expression in function)
    may_show, may_hide = map(bounds.name, function.bounds.results)
    by_head = any(operands.captured[array].shape[-2] > 1 for array in arrays_of(function))
    return _header(
        [
            "inline constexpr bool kHasMaskMod = true;",
            f"inline constexpr bool kMaskModByHead = {_bool(by_head)};",
            f"inline constexpr bool kMaskModIsShort = {_bool(cost(function.value) <= _SHORT_MASK)};",
            "struct MaskMod {",
            *_tables(function, operands),
            "DEVICE MaskMod(const Params& p, int batch, int head) {",
            *_finding_tables(function),
            "}",
            "DEVICE bool shows(const Params& p, auto row, auto column) const {",
            *map(value.definition, value.variables()),
            f"return {value.name(function.value.results[0])};",
            "}",
            "DEVICE u32 content(const Params& p, int row, int last_row, int column, int last_column) const {",
            *map(bounds.definition, bounds.variables()),
            f"return ({may_show} ? kSomeTrue : 0) | ({may_hide} ? kSomeFalse : 0);",
            "}",
            "};",
        ]
    )


def is_long(function: ScoreMod) -> bool:
    """Whether the kernels call it. A copy for each of a thread's scores would take minutes to compile."""
    return cost(function.value) > _LONG_SCORE


def arrays_of(expressions: Iterable[Expression]) -> list[int]:
    lookups = (one for expression in expressions for one in expression.operations if one.name == "lookup")
    return sorted({one.value for one in lookups if isinstance(one.value, int)})


def is_one(expression: Expression, place: int) -> bool:
    return expression.operations[place].name == "constant" and expression.operations[place].value == 1


def diagonal_steps(expression: Expression) -> list[int | None]:
    """How far each value moves with one step down a diagonal, for the same score, if that is known."""
    steps: list[int | None] = []
    for name, type_, places, _ in expression.operations:
        given = [step for place in places if (step := steps[place]) is not None]
        if not places:
            steps.append({"constant": 0, "score": 0, "row": 1, "column": 1}.get(name))
        elif len(given) == len(places) and type_ == "int" and name in ("add", "sub"):
            steps.append(given[0] + given[1] if name == "add" else given[0] - given[1])
        else:
            steps.append(0 if given == [0] * len(places) else None)
    return steps


def _pattern(inputs: frozenset[str], diagonal_step: int | None) -> str:
    """Which pairs have the same value of an int."""
    if pattern := _PATTERNS.get(tuple(inputs)):
        return pattern
    return "kDiagonal" if diagonal_step == 0 and "score" not in inputs else "kAny"


def _tables(expressions: Iterable[Expression], operands: Operands) -> list[str]:
    def declaration(number: int) -> str:
        array = operands.captured[number]
        type_ = "float" if jnp.issubdtype(array.dtype, jnp.floating) else "int"
        has_batch = any(size > 1 for size in array.shape[:-2])
        batch_axes = has_batch * sum(size > 1 for size in operands.query.shape[:-3])
        return f"Table<{type_}, {number}, {batch_axes}, {_bool(array.shape[-2] > 1)}> table{number};"

    return [declaration(number) for number in arrays_of(expressions)]


def _finding_tables(expressions: Iterable[Expression]) -> list[str]:
    return [f"table{number} = table{number}.of(p, batch, head);" for number in arrays_of(expressions)]


def _bool(value: bool) -> str:
    return str(bool(value)).lower()


def _header(lines: list[str]) -> str:
    includes = [f'#include "functions/{name}.cuh"' for name in ("modified", "operations")]
    return "\n".join(
        ["#pragma once", *includes, "namespace jaxflash::cuda {", "using namespace operations;", *lines, "}\n"]
    )
