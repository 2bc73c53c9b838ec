"""The derivative rules of the primitives, which are closed under both modes, to any order.

`backends.reference.derivatives` defines the tangent and the backward pass along any number of directions. Each is
linear in each direction, and the backward pass in its cotangents too. So:

| Pass     | Differentiated by the operands | Transposed                                                    |
| forward  | a tangent                      |                                                               |
| tangent  | the same, one direction more   | a backward pass along the other directions                    |
| backward | the same, one direction more   | in the cotangents, a tangent; in a direction, a backward pass |

The saved output and L count as inputs of their own, which is what ring attention needs. Their part is elementwise.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jaxflash.backends.reference.derivatives import live_cotangents, moved_by
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Wanted, saved_part, wide_dtype
from jaxflash.transforms import debugging
from jaxflash.transforms.passes import Pass, backward_p, forward_p, tangent_p

CHECKPOINT_NAME = "jaxflash_outputs"


def named(outputs: Outputs) -> Outputs:
    """Lets a policy of `jax.checkpoint` keep them."""
    return jax.tree.map(lambda array: checkpoint_name(array, CHECKPOINT_NAME), outputs)


def _forward_jvp(call: Pass, primals: Any, tangents: Any) -> tuple[Outputs, Outputs | None]:
    (operands,), direction = primals, _direction(tangents[0])
    saving = call._replace(spec=dataclasses.replace(call.spec, residuals=True))
    saved = named(saving.bind(operands))
    outputs = Outputs(**{name: getattr(saved, name) for name in Outputs.names(call.spec, operands)})
    spec, saved = saved_part(call.spec, saved)
    return outputs, _tangent(call._replace(spec=spec), operands, debugging.to_residuals(spec, saved), direction)


def _tangent_jvp(call: Pass, primals: Any, tangents: Any) -> tuple[Outputs, Outputs | None]:
    operands, outputs, *directions = primals
    result = call.bind(*primals)
    parts = [_tangent(call, operands, outputs, *moved) for moved in _moved(directions, tangents[0], tangents[2:])]
    t_out, t_lse = tangents[1].out, _tangent_of_l(tangents[1])
    if t_lse is not None:
        parts.append(Outputs(-t_lse[..., None] * _wide(result.out), -t_lse * result.lse))
    if t_out is not None:
        parts.append(Outputs(-result.lse[..., None] * _wide(t_out)))
    return result, _total(parts)


def _backward_jvp(call: Pass, primals: Any, tangents: Any) -> tuple[Gradients, Gradients | None]:
    operands, outputs, cotangents, *directions = primals
    parts = [
        call.bind(operands, outputs, cotangents, *moved) for moved in _moved(directions, tangents[0], tangents[3:])
    ]
    # A change of L scales a row's weights, and one of the output moves its delta: both are changes of the cotangents.
    d_out, d_lse = live_cotangents(operands, debugging.from_residuals(call.spec, outputs), cotangents)
    t_out, t_lse = tangents[1].out, _tangent_of_l(tangents[1])
    changes = [tangents[2]]
    if t_lse is not None:
        changes.append(Cotangents(-t_lse[..., None] * _wide(d_out), None if d_lse is None else -t_lse * d_lse))
    if t_out is not None:
        changes.append(Cotangents(None, -(_wide(d_out) * _wide(t_out)).sum(-1)))  # type: ignore[arg-type]
    if (change := _total(changes)) is not None:
        parts.append(call.bind(operands, outputs, _filled(change, outputs), *directions))
    return call.bind(*primals), _total(parts)


def _tangent_transpose(call: Pass, arguments: Any, cotangents: Outputs) -> list[Any]:
    operands, outputs, *directions = arguments
    place, wanted, others = _linear_direction(directions)
    if cotangents.out is None:
        wanted = wanted._replace(value=False)
    d_rows = _filled(Cotangents(cotangents.out, cotangents.lse), outputs)
    return [None] * (2 + place) + [_backward(call, wanted, operands, outputs, d_rows, *others)]


def _backward_transpose(call: Pass, arguments: Any, direction: Gradients) -> list[Any]:
    operands, outputs, cotangents, *directions = arguments
    if any(map(ad.is_undefined_primal, cotangents)):
        return [None, None, _tangent(call, operands, outputs, *directions, _direction(direction))]
    place, wanted, others = _linear_direction(directions)
    return [None] * (3 + place) + [_backward(call, wanted, *arguments[:3], *others, _direction(direction))]


def _tangent(call: Pass, operands: Operands, outputs: Outputs, *directions: Gradients) -> Outputs | None:
    if not all(map(jax.tree.leaves, directions)):
        return None
    return call._replace(wanted=None, is_backward=False, is_tangent=True).bind(operands, outputs, *directions)


def _backward(call: Pass, wanted: Wanted, *arguments: Any) -> Gradients | None:
    return call._replace(wanted=wanted, is_backward=True, is_tangent=False).bind(*arguments) if any(wanted) else None


def _direction(tangents: Operands | Gradients) -> Gradients:
    return moved_by(tangents, tangents)


def _moved(directions: list[Gradients], of_operands: Operands, of_directions: Any) -> Iterator[list[Gradients]]:
    """The directions of each term of the product rule that is not zero."""
    candidates = [[*directions, _direction(of_operands)]]
    candidates += [[*directions[:i], _direction(moved), *directions[i + 1 :]] for i, moved in enumerate(of_directions)]
    return (candidate for candidate in candidates if all(map(jax.tree.leaves, candidate)))


def _linear_direction(directions: list[Gradients]) -> tuple[int, Wanted, list[Gradients]]:
    """The place of the direction that is being transposed, which of its arrays are, and the other directions."""
    patterns = [Wanted.where(ad.is_undefined_primal, direction) for direction in directions]
    (place,) = (place for place, pattern in enumerate(patterns) if any(pattern))
    return place, patterns[place], directions[:place] + directions[place + 1 :]


def _tangent_of_l(tangents: Outputs) -> jax.Array | None:
    return _total([tangents.lse, tangents.row_max])


def _filled(cotangents: Cotangents, outputs: Outputs) -> Cotangents:
    d_out = jnp.zeros_like(outputs.out) if cotangents.out is None else cotangents.out.astype(outputs.out.dtype)
    return cotangents._replace(out=d_out)


def _wide(array: jax.Array) -> jax.Array:
    return array.astype(wide_dtype(array.dtype))


def _total(parts: Sequence[Any]) -> Any:
    """The sum of arrays or of like tuples of them. None is zero, and so is an empty tuple."""
    parts = [part for part in parts if jax.tree.leaves(part)]
    if len(parts) < 2:
        return parts[0] if parts else None
    if isinstance(parts[0], tuple):
        return getattr(parts[0], "_make", tuple)(map(_total, zip(*parts, strict=True)))
    return functools.reduce(jnp.add, map(_wide, parts))


def _without_zeros(tree: Any, leaves: Sequence[Any]) -> Any:
    return tree.unflatten(None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in leaves)


def _entries(values: Any, like: Any) -> list[Any]:
    """For each leaf of `like`, the array in the same place of `values`, or None."""
    found = {jax.tree_util.keystr(path): array for path, array in jax.tree.leaves_with_path(values)}
    paths = jax.tree.leaves_with_path(like, is_leaf=ad.is_undefined_primal)
    return [found.get(jax.tree_util.keystr(path)) for path, _ in paths]


def _jvp(rule: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], *, call: Pass, tree: Any) -> Any:
    results, moved = rule(call, tree.unflatten(primals), _without_zeros(tree, tangents))
    leaves = jax.tree.leaves(results)
    return leaves, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent.astype(result.dtype)
        for result, tangent in zip(leaves, _entries(moved, results), strict=True)
    ]


def _transpose(rule: Callable[..., Any], cotangents: Sequence[Any], *leaves: Any, call: Pass, tree: Any) -> list[Any]:
    arguments = tree.unflatten(leaves)
    results = call.result_types(jax.tree.map(jax.typeof, arguments[0]))
    given = _without_zeros(jax.tree.structure(results), cotangents)
    found = _entries(rule(call, arguments, given) if jax.tree.leaves(given) else None, arguments)
    return [array if ad.is_undefined_primal(leaf) else None for leaf, array in zip(leaves, found, strict=True)]


def register_rules() -> None:
    ad.primitive_jvps[forward_p] = functools.partial(_jvp, _forward_jvp)
    ad.primitive_jvps[tangent_p] = functools.partial(_jvp, _tangent_jvp)
    ad.primitive_jvps[backward_p] = functools.partial(_jvp, _backward_jvp)
    ad.primitive_transposes[tangent_p] = functools.partial(_transpose, _tangent_transpose)
    ad.primitive_transposes[backward_p] = functools.partial(_transpose, _backward_transpose)
