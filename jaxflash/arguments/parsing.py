"""Sorts a call's arguments into static options and arrays, which is what `jax.jit` needs."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflash.arguments import options
from jaxflash.arguments.options import Options
from jaxflash.core.spec import MAX_WINDOW, ArrayOrShape

_INT32 = np.iinfo(np.int32)


class Arrays(NamedTuple):
    """The array arguments, under their public names and not yet checked against each other."""

    query: ArrayOrShape
    key: ArrayOrShape
    value: ArrayOrShape
    bias: ArrayOrShape | None = None
    mask: ArrayOrShape | None = None
    scale: ArrayOrShape | None = None
    query_seq_lengths: ArrayOrShape | None = None
    key_value_seq_lengths: ArrayOrShape | None = None
    sinks: ArrayOrShape | None = None
    segment_ids: tuple[ArrayOrShape, ...] | None = None  # one array for both sides, or one for each
    query_offset: ArrayOrShape | None = None
    alibi_slopes: ArrayOrShape | None = None
    dropout_rng: ArrayOrShape | None = None
    query_scale: ArrayOrShape | None = None
    key_scale: ArrayOrShape | None = None
    value_scale: ArrayOrShape | None = None
    left_side: ArrayOrShape | None = None  # of `local_window_size`, where it is an array
    right_side: ArrayOrShape | None = None


def parse(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: Any = None,
    return_residual: Any = False,
    return_max_logit: Any = False,
    sinks: Any = None,
    segment_ids: Any = None,
    align: Any = "top_left",
    query_offset: Any = 0,
    softcap: Any = None,
    alibi_slopes: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    precision: Any = None,
    reproducible: Any = False,
    forward_mode: Any = False,
    batch_invariant: Any = False,
    query_scale: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    **unknown: Any,
) -> tuple[Options, Arrays]:
    """Takes the arguments of `jaxflash.attention`."""
    if unknown:
        raise TypeError(f"attention has no option {', '.join(map(repr, unknown))}")
    has_static_offset = options.is_integer(query_offset) and (query_offset == 0 or _is_being_compiled())
    sides = options.window(local_window_size, is_causal)
    left, right = (side if isinstance(side, jax.Array) else None for side in sides)
    static = Options(
        None if scale is None else options.static_scale(scale),
        left=sides[0] if left is None else MAX_WINDOW,
        right=sides[1] if right is None else MAX_WINDOW,
        offset=options.clamp_offset(query_offset) if has_static_offset else 0,
        bottom_right=options.is_bottom_right(align),
        softcap=options.softcap(softcap),
        dropout_rate=options.dropout_rate(dropout_rate, dropout_rng),
        highest_precision=options.is_highest(precision),
        reproducible=options.flag("reproducible", reproducible),
        forward_mode=options.flag("forward_mode", forward_mode),
        batch_invariant=options.flag("batch_invariant", batch_invariant),
        implementation=options.implementation(implementation),
        return_residual=options.flag("return_residual", return_residual),
        return_max_logit=options.flag("return_max_logit", return_max_logit),
        finite_residuals=jax.config.jax_debug_infs,  # type: ignore[attr-defined]
        score_mod=options.function("score_mod", score_mod),
        mask_mod=options.function("mask_mod", mask_mod),
    )
    if static.batch_invariant and static.implementation in ("reference", "blockwise"):
        raise ValueError(
            f"implementation={implementation!r} cannot serve this call: it does not offer batch_invariant, "
            "since XLA orders its sums by the shapes"
        )
    if static.scale is None and options.is_real(scale):
        scale = float(scale)
    return static, Arrays(
        array("query", query),
        array("key", key),
        array("value", value),
        None if bias is None else array("bias", bias),
        None if mask is None else array("mask", mask),
        None if scale is None or static.scale is not None else array("scale", scale),
        None if query_seq_lengths is None else indices("query_seq_lengths", query_seq_lengths),
        None if key_value_seq_lengths is None else indices("key_value_seq_lengths", key_value_seq_lengths),
        None if sinks is None else array("sinks", sinks),
        None if segment_ids is None else _segment_ids(segment_ids),
        None if has_static_offset else indices("query_offset", query_offset),
        None if alibi_slopes is None else array("alibi_slopes", alibi_slopes),
        None if dropout_rng is None else array("dropout_rng", dropout_rng),
        None if query_scale is None else array("query_scale", query_scale),
        None if key_scale is None else array("key_scale", key_scale),
        None if value_scale is None else array("value_scale", value_scale),
        left_side=left,
        right_side=right,
    )


def _is_being_compiled() -> bool:
    """Whether the call is part of a larger program. If not, each new constant would cost a compilation of its own."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def array(name: str, value: Any) -> ArrayOrShape:
    """Anything array-like as one leaf of a pytree."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    try:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        converted = jax.numpy.asarray(value) if is_traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but got {options.describe(value)}") from error
    if not (converted.dtype == bool or jax.dtypes.issubdtype(converted.dtype, np.number)):
        raise TypeError(f"{name} must be an array of numbers, but got {options.describe(value)}")
    return converted


def indices(name: str, value: Any) -> ArrayOrShape:
    """Like `array`, but clamps wide integers from the host, which JAX would wrap around."""
    if options.is_integer(value):
        value = max(_INT32.min, min(int(value), _INT32.max))
    value = array(name, value)
    if _is_wide_host_integer(value):
        return value.clip(_INT32.min if value.dtype.kind == "i" else 0, _INT32.max).astype(np.int32)
    return value


def _is_wide_host_integer(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu" and not np.can_cast(value.dtype, np.int32)


def _segment_ids(value: Any) -> tuple[ArrayOrShape, ...]:
    is_pair = isinstance(value, tuple) or (isinstance(value, list) and any(getattr(ids, "ndim", 0) for ids in value))
    if is_pair and len(value) != 2:
        raise ValueError(f"segment_ids must be one array or a pair of them, but got {len(value)} items")
    sides = [array("segment_ids", ids) for ids in (value if is_pair else [value])]
    for side, ids in enumerate(sides):
        if _is_wide_host_integer(ids):
            if ids.max(initial=0) > _INT32.max:
                raise ValueError(f"segment_ids must be at most {_INT32.max}, but got {ids.max()}")
            sides[side] = indices("segment_ids", ids)
    return tuple(sides)
