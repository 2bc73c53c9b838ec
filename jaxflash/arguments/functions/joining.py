"""Joins captured arrays end to end, for functions that read more of them than a kernel has room for."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.core.expressions import Expression, MaskMod, ScoreMod, nodes
from jaxflash.core.expressions.nodes import INT_MAX, Node
from jaxflash.core.spec import Spec


class _Place(NamedTuple):
    array: int
    span: range | None  # None if the array is still alone


def joined(spec: Spec, arrays: Sequence[jax.Array], apart: Collection[int]) -> tuple[Spec, list[jax.Array]]:
    """The same functions, over fewer arrays. Those `apart` stay whole, and the first array stays first."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    fits_an_index = sum(array.shape[-1] for array in arrays) <= INT_MAX
    for number, array in enumerate(arrays):
        kind = array.shape[:-1], array.dtype, jax.typeof(array).sharding
        groups[kind if fits_an_index and number not in apart else number].append(number)

    places = {}
    for array_number, group in enumerate(groups.values()):
        ends = itertools.accumulate((arrays[number].shape[-1] for number in group), initial=0)
        for number, span in zip(group, itertools.starmap(range, itertools.pairwise(ends)), strict=True):
            places[number] = _Place(array_number, span if len(group) > 1 else None)
    if score := spec.score_mod:
        moving = tuple(places[number].array for number in score.arrays)
        score = ScoreMod(_redirected(score.value, places), _redirected(score.derivatives, places), moving)
    if mask := spec.mask_mod:
        mask = MaskMod(_redirected(mask.value, places), _redirected(mask.bounds, places))
    fewer = [jnp.concatenate([arrays[number] for number in group], -1) for group in groups.values()]
    return dataclasses.replace(spec, score_mod=score, mask_mod=mask), fewer


def _redirected(expression: Expression, places: Mapping[int, _Place]) -> Expression:
    made: list[Node] = []
    for name, type_, operand_places, value in expression.operations:
        operands = tuple(made[place] for place in operand_places)
        if name == "lookup":
            assert isinstance(value, int)
            value, span = places[value]
            if span is not None:
                operands = (operands[0].clip(0, len(span) - 1) + span.start,)
        made.append(Node(name, type_, operands, value))
    return nodes.flatten([made[place] for place in expression.results])
