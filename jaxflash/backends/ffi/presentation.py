"""Shows an FFI call to XLA in a form that XLA can split over devices by itself.

XLA splits a custom call along leading axes that all its arrays have in common. So each batch axis and the heads are cut
into `shares`, as many as the devices could use, and every array is shown as

    [*shares of the batch axes, shares of the heads, *rest of the batch axes, its other axes]

with a layout that leaves its memory as it was. An array with too few entries for the shares, such as a broadcast bias
or a single KV head, is repeated first, and its gradient summed afterwards.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxflash.core.spec import HEAD_AXES, Operands, map_fields

_call_p = Primitive("jaxflash_partitioned_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, types, rule: types)
mlir.register_lowering(_call_p, lambda context, *values, types, rule: rule(context, *values))


class _View(NamedTuple):
    """How one array is shown."""

    repeats: tuple[int, ...]  # for each of its axes
    cut_shape: tuple[int, ...]  # after repeating, with the shares as axes of their own, in the order of memory
    order: tuple[int, ...]  # the axes of `cut_shape` as they are shown
    has_heads: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.cut_shape[axis] for axis in self.order)

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in reversed(range(len(self.order))))


def makes_copies(operands: Operands, devices: int) -> bool:
    """Whether showing a call would repeat an array that has heads."""
    shares = _shares(operands, devices)

    def is_repeated(name: str, array: Any) -> bool:
        return name in HEAD_AXES and max(_view(name, array.shape, shares).repeats) > 1

    return any(jax.tree.leaves(map_fields(is_repeated, operands)))


def call(
    target: str,
    devices: int,
    arguments: tuple[Any, ...],
    results: Any,
    scratch_bytes: int,
    attributes: Mapping[str, Any],
) -> Any:
    """Calls a handler on a tree of arguments, giving a tree of arrays shaped like `results`."""
    *batch, _, heads, _ = arguments[0].query.shape
    shares = _shares(arguments[0], devices)
    kv_heads = math.lcm(arguments[0].key.shape[-2], shares[-1])
    attributes = {**attributes, "group": np.int64(heads // kv_heads), "partitioned": np.int64(1)}

    def views_of(tree: Any) -> list[_View]:
        views = map_fields(lambda name, array: _view(name, array.shape, shares), tree)
        return jax.tree.leaves(views, is_leaf=lambda node: isinstance(node, _View))

    argument_views, result_views = views_of(arguments), views_of(results)
    shapes, tree = jax.tree.flatten(results)
    dtypes = [shape.dtype for shape in shapes]
    if scratch_bytes:
        result_views.append(_view("key", (*batch, 1, kv_heads, scratch_bytes), shares))
        dtypes.append(jnp.uint8)

    def rule(context: mlir.LoweringRuleContext, *values: Any) -> Any:
        return jax.ffi.ffi_lowering(
            target,
            operand_layouts=[view.minor_to_major for view in argument_views],
            result_layouts=[view.minor_to_major for view in result_views],
            extra_attributes={
                "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": ir.StringAttr.get(str(len(shares)))}),
                "sdy.sharding_rule": _sharding_rule(shares, argument_views, result_views),
            },
        )(context, *values, **attributes)

    shown = list(map(_show, jax.tree.leaves(arguments), argument_views))
    like = jax.typeof(shown[0])
    types = tuple(
        like.update(shape=view.shape, dtype=dtype, sharding=like.sharding.update(spec=jax.P()))
        for view, dtype in zip(result_views, dtypes, strict=True)
    )
    return jax.tree.unflatten(tree, map(_restore, _call_p.bind(*shown, types=types, rule=rule), result_views, shapes))


def _shares(operands: Operands, devices: int) -> tuple[int, ...]:
    *batch, _, heads, _ = operands.query.shape
    return tuple(math.gcd(size, devices) for size in (*batch, heads))


def _view(name: str, shape: Sequence[int], shares: Sequence[int]) -> _View:
    share_of = dict(enumerate(shares[:-1]))
    if name in HEAD_AXES:
        share_of[len(shape) + HEAD_AXES[name]] = shares[-1]
    repeats = [math.lcm(size, share_of.get(axis, 1)) // size for axis, size in enumerate(shape)]

    cut_shape: list[int] = []
    leading = []
    for axis, size in enumerate(shape):
        if axis in share_of:
            leading.append(len(cut_shape))
            cut_shape.append(share_of[axis])
        cut_shape.append(size * repeats[axis] // share_of.get(axis, 1))
    if name not in HEAD_AXES:
        # Every share of the heads gets a copy of an array that has no heads. A handler reads the first.
        cut_shape.insert(0, shares[-1])
        leading = [*(axis + 1 for axis in leading), 0]
    order = (*leading, *(axis for axis in range(len(cut_shape)) if axis not in leading))
    return _View(tuple(repeats), tuple(cut_shape), order, name in HEAD_AXES)


def _show(array: jax.Array, view: _View) -> jax.Array:
    for axis, repeats in enumerate(view.repeats):
        if repeats > 1:
            array = jnp.repeat(array, repeats, axis)
    array = array.reshape(view.cut_shape if view.has_heads else view.cut_shape[1:])
    return jnp.broadcast_to(array, view.cut_shape).transpose(view.order)


def _restore(shown: jax.Array, view: _View, like: jax.ShapeDtypeStruct) -> jax.Array:
    array = shown.transpose(view.minor_to_major[::-1])
    if max(view.repeats) == 1:
        return array.reshape(like.shape)
    array = array.reshape([size for pair in zip(like.shape, view.repeats, strict=True) for size in pair])
    return array.sum(tuple(range(1, array.ndim, 2)), jnp.float32).astype(like.dtype)


def _sharding_rule(shares: Sequence[int], arguments: Sequence[_View], results: Sequence[_View]) -> ir.Attribute:
    """Tells Shardy that the arrays share their leading axes and no others."""
    sizes = list(shares)

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def mapping(view: _View) -> str:
        own = range(len(sizes), len(sizes) + len(view.shape) - len(shares))
        sizes.extend(view.shape[len(shares) :])
        return f"[{', '.join(map(factor, (*range(len(shares)), *own)))}]"

    left, right = (", ".join(map(mapping, views)) for views in (arguments, results))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<({left})->({right}) {{{factors}}}, custom>")
