"""Runs a hoisted operation so that no gradient passes through an element whose derivative is not finite.

Tokens and diagonals that only hidden pairs read are computed too. Their cotangent of zero would not cancel a NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.arguments.functions.graph import LOOKUPS, Value
from jaxflash.arguments.functions.rearranging import REARRANGEMENTS
from jaxflash.arguments.functions.translation import ELEMENTWISE

# Their derivatives are always finite, so they are spared the check.
_LINEAR = (*LOOKUPS, *REARRANGEMENTS, "add", "sub", "neg", "select_n", "convert_element_type", "reduce_sum")
# A factor that is not finite reaches no finite result, but it would spoil the other factors' derivatives.
_PRODUCTS = ("dot_general", "conv_general_dilated", "reduce_prod", "cumprod")
_HARMLESS = 0.5  # most functions have a finite value and derivative here


def run(value: Value, operands: Sequence[Any]) -> Any:
    function = value.function
    assert function is not None
    if not value.has_parameters or not value.depends or value.name in _LINEAR:
        return function(*operands)

    is_elementwise = value.name in ELEMENTWISE
    tame = list(operands)
    floats = [place for place, one in enumerate(value.operands) if one.is_float]
    for place in floats:
        if is_elementwise:
            tame[place] = jnp.broadcast_to(tame[place], value.shape)
        elif value.name in _PRODUCTS:
            tame[place] = jnp.where(jnp.isfinite(tame[place]), tame[place], _HARMLESS)

    # Checking a large array that all tokens share would copy it for each of them.
    most = max(math.prod(one.shape) for one in (value, *value.operands) if one.depends)
    small = [place for place in floats if math.prod(value.operands[place].shape) <= most]
    moving = [place for place in floats if value.operands[place].has_parameters]
    try:
        slopes = _slopes(function, tame, [place for place in moving if place in small])
    except (ValueError, NotImplementedError):  # it has no gradient, which JAX will say if one is wanted
        return function(*operands)
    for place, slope in slopes.items():
        tame[place] = jnp.where(jnp.isfinite(slope), tame[place], jax.lax.stop_gradient(tame[place]))

    def anywhere(*conditions: jax.Array) -> jax.Array:
        return functools.reduce(jnp.logical_or, (one if is_elementwise else one.any() for one in conditions))

    # Tangents and second derivatives would still meet the NaN, so what has no gradient to give gets other operands.
    plain = function(*jax.lax.stop_gradient(operands))
    is_live = anywhere(jnp.isfinite(plain))
    if len(slopes) == len(moving):
        is_spoilt = anywhere(*(~jnp.isfinite(slope) for slope in slopes.values()))
        is_live &= ~is_spoilt | anywhere(*(jnp.isfinite(slope) & (slope != 0) for slope in slopes.values()))
    for place in small:
        tame[place] = jnp.where(is_live, tame[place], _HARMLESS)
    return jnp.where(is_live & jnp.isfinite(plain), function(*tame), plain)


def _slopes(function: Callable[..., Any], operands: Sequence[Any], places: Sequence[int]) -> dict[int, jax.Array]:
    """The derivatives of the result's sum by some of the operands."""
    fixed = dict(enumerate(jax.lax.stop_gradient(operands)))
    result, pull_back = jax.vjp(lambda some: function(*(fixed | some).values()), {at: fixed[at] for at in places})
    return dict(*pull_back(jnp.ones_like(result)))
