"""One attention call as backends see it: a frozen description, and arrays in one canonical form.

The annotations below are the table from which vmap, sharding, result shapes, refusals, the FFI's arguments and
xla_ffi/table.h follow. `core.table` explains its columns. Every array has all the batch axes, and there is at least
one. After changing a row, run `python -m jaxflash.backends.ffi` and rebuild.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.core import dropout
from jaxflash.core.expressions import MaskMod, ScoreMod
from jaxflash.core.pool import Pool
from jaxflash.core.table import Option, Row, Scalar, rows_of

# Together these keep `position + window` inside an int32.
MAX_TOKENS = 2**28
MAX_OFFSET = 2**29
MAX_WINDOW = 2**30
MAX_HEADS = 2**16 - 1
MAX_ROWS = 2**31 - 1  # batch entries x tokens x heads, of any one array
MAX_TAIL = 16  # arrays in a field that is a tuple

# An array, or a `jax.ShapeDtypeStruct` where a backend is only asked what it would do.
ArrayOrShape = Any
# A tuple of those, of any length.
Tail = Any


_SIDE = Scalar("int", lambda side: MAX_WINDOW if side is None else side)
_THRESHOLD = Scalar("unsigned", dropout.threshold, "dropout_threshold")
_KEEP_SCALE = Scalar("float", lambda rate: 1 / (1 - rate), "keep_scale")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static options. Sizes are not among them, because vmap and partitioning change those.

    Query i sits at position `p = i + offset + Operands.offsets` and sees key j when `p - left <= j <= p + right`.
    Causality is `right == 0`, and bottom-right alignment is part of the offsets.
    """

    scale: Annotated[float, Option(None, Scalar("float"))] = 1.0  # multiplied by `Operands.scale` where that is present
    left: Annotated[int | None, Option("local_window_size", _SIDE)] = None
    right: Annotated[int | None, Option("is_causal or local_window_size", _SIDE)] = None
    offset: Annotated[int, Option("query_offset or align", Scalar("int"))] = 0
    softcap: Annotated[float | None, Option("softcap", Scalar("float"))] = None
    dropout_rate: Annotated[float, Option("dropout_rate", _THRESHOLD, _KEEP_SCALE)] = 0.0
    highest_precision: Annotated[bool, Option('precision="highest"')] = False  # concerns float32 only
    reproducible: Annotated[bool, Option("reproducible", Scalar("bool"))] = False
    # A row's bits depend on its query and its visible keys alone. No backend may stand in for one that promises this.
    batch_invariant: Annotated[bool, Option("batch_invariant", Scalar("bool"))] = False
    page_size: Annotated[int | None, Option(None, Scalar("int"))] = None  # set together with `Operands.page_table`
    pool: Annotated[Pool | None, Option("layout, layer or value_size")] = None  # None for two plain pools too
    # Whether the values are the first `pool.value_size` columns of the keys.
    latent: Annotated[bool, Option("value_size", Scalar("bool"))] = False
    wants_max_logit: Annotated[bool, Option("return_max_logit")] = False  # whether anything reads `Outputs.max_logit`
    score_mod: Annotated[ScoreMod | None, Option("score_mod")] = None
    mask_mod: Annotated[MaskMod | None, Option("mask_mod")] = None
    implementation: str | None = None  # the one that the caller forced
    residuals: bool = True  # whether anything reads `Outputs.lse`
    forward_mode: bool = False  # whether the call does without its `jax.custom_vjp`
    has_more_keys: bool = False  # whether the saved outputs cover further keys than the operands, as in a ring
    finite_residuals: bool = False  # see `transforms.debugging`
    devices: int = 1  # how many devices XLA may split the call over; set while lowering, read by `backends.ffi`
    platform: str | None = None  # the one being lowered for, such as "cpu", "cuda" or "rocm"; set while lowering


class Operands(NamedTuple):
    """The arrays of a call. Integers may hold any value: a backend clamps lengths, offsets and page numbers."""

    query: Annotated[ArrayOrShape, Row("*B T N D", "element", differentiable=True)]
    # These two have the query's dtype, or 8 bits. When paged, they are pools that all batch entries share:
    # [*1, pages * page_size, K, size], unless `Spec.pool` says otherwise. One pool may then be given as both.
    key: Annotated[ArrayOrShape, Row("*B S K D", "element", differentiable=True)]
    value: Annotated[ArrayOrShape, Row("*B S K Dv", "element", differentiable=True)]
    # bfloat16, float16 or float32.
    bias: Annotated[ArrayOrShape | None, Row("*b n t s", "any", "the bias", differentiable=True)] = None
    mask: Annotated[ArrayOrShape | None, Row("*b n t s", "bool", "mask")] = None
    sinks: Annotated[ArrayOrShape | None, Row("*B N", "float32", "sinks", differentiable=True)] = None
    alibi_slopes: Annotated[ArrayOrShape | None, Row("*B N", "float32", "alibi_slopes")] = None
    # Of any sign, zero included.
    scale: Annotated[
        ArrayOrShape | None, Row("*B N", "float32", "a traced scale", differentiable=True, native_name="scales")
    ] = None
    # See `core.dropout`.
    dropout_seeds: Annotated[ArrayOrShape | None, Row("*B N 4", "uint32", "dropout_rate")] = None
    query_lengths: Annotated[ArrayOrShape | None, Row("*B", "int32", "query_seq_lengths")] = None
    key_lengths: Annotated[ArrayOrShape | None, Row("*B", "int32", "key_value_seq_lengths")] = None
    # One for each query only together with segments or `query_starts`.
    offsets: Annotated[ArrayOrShape | None, Row("*B t", "int32", "query_offset or align")] = None
    # Traced sides of the window, already within [0, MAX_WINDOW]. Each replaces its side in `Spec`, which is MAX_WINDOW.
    left_sides: Annotated[ArrayOrShape | None, Row("*B", "int32", "a traced local_window_size")] = None
    right_sides: Annotated[ArrayOrShape | None, Row("*B", "int32", "a traced local_window_size")] = None
    # Present together.
    query_segments: Annotated[ArrayOrShape | None, Row("*B T", "int32", "segment_ids")] = None
    key_segments: Annotated[ArrayOrShape | None, Row("*B S", "int32", "segment_ids")] = None
    # It makes S = M * page_size. In a ragged batch it holds one row of that length for each sequence, end to end.
    page_table: Annotated[ArrayOrShape | None, Row("*B M", "int32", "paged_attention")] = None
    layer: Annotated[ArrayOrShape | None, Row("*B", "int32", "layer")] = None  # present if the pool is layered
    # A ragged batch has both, and offsets. Sequence s has the queries from start s up to start s + 1, and each query
    # the keys [0, length) of its sequence. These two are already within bounds, and the starts never decrease.
    query_starts: Annotated[ArrayOrShape | None, Row("*B Q", "int32", "ragged_paged_attention")] = None
    token_spans: Annotated[ArrayOrShape | None, Row("*B T 2", "int32", "ragged_paged_attention")] = None
    # Drafts, in a ragged batch that is causal. A sequence's new tokens are its last keys. If it has at most W of them,
    # column c of the mask replaces causality for the c-th. Causality goes by the offsets, which say where tokens lie.
    # Where positions are given, the window's left side and ALiBi go by those, for new tokens as queries and as keys.
    draft_mask: Annotated[ArrayOrShape | None, Row("*B T W", "bool", "draft_mask")] = None
    query_positions: Annotated[ArrayOrShape | None, Row("*B T", "int32", "query_positions")] = None  # within bounds
    # 8-bit keys and values each have one of two kinds of scale. Those by row lie like their array, with a size of 1.
    key_head_scales: Annotated[ArrayOrShape | None, Row("*B K", "float32", "8-bit keys and values")] = None
    value_head_scales: Annotated[ArrayOrShape | None, Row("*B K", "float32", "8-bit keys and values")] = None
    key_row_scales: Annotated[ArrayOrShape | None, Row("*B S K 1", "float32", "8-bit keys and values")] = None
    value_row_scales: Annotated[ArrayOrShape | None, Row("*B S K 1", "float32", "8-bit keys and values")] = None
    # So has a float8_e4m3fn query, whose keys and values have its dtype and whose result is bfloat16. A backend that
    # does not serve these gets the query widened: see `backends.widening`.
    query_head_scales: Annotated[ArrayOrShape | None, Row("*B N", "float32", "an 8-bit query")] = None
    query_row_scales: Annotated[ArrayOrShape | None, Row("*B T N 1", "float32", "an 8-bit query")] = None
    # What `score_mod` and `mask_mod` read: each float32 or int32, with a length of its own.
    captured: Annotated[Tail, Row("*b n m", "any", "score_mod or mask_mod", differentiable=True, is_tail=True)] = ()

    def replacing(self, arrays: "Gradients") -> "Operands":
        """With these arrays in the places of the operands that they are named after, wherever there is one."""
        present = {name: new for name, new in arrays._asdict().items() if jax.tree.leaves(new)}
        old = {name: getattr(self, name) for name in present}
        merged = jax.tree.map(lambda new, old: old if new is None else new, present, old, is_leaf=lambda x: x is None)
        return self._replace(**merged)


class Outputs(NamedTuple):
    """What the forward pass gives. Results in float32 are float64 where the query is.

    Beside a huge score, one float32 L would lose the log of the sum. So L comes in two parts, `L = row_max + lse`.
    `row_max` is finite: the row's largest score or sink, or a number so near it that nothing is lost, such as 0 where L
    is moderate. The backward pass takes `P = exp((score - row_max) - lse)` from any such pair, and must round `score`
    exactly as the forward pass did.
    """

    out: Annotated[jax.Array, Row("*B T N Dv", "element")]
    lse: Annotated[jax.Array | None, Row("*B T N", "float32", asked_by="residuals")] = None
    row_max: Annotated[jax.Array | None, Row("*B T N", "float32", asked_by="residuals")] = None
    # Exactly the row's largest visible score, without the sink: -inf if it has none. A NaN or +inf may make it NaN.
    max_logit: Annotated[jax.Array | None, Row("*B T N", "float32", asked_by="wants_max_logit")] = None

    @classmethod
    def names(cls, spec: Spec, operands: Operands) -> list[str]:
        """Those that a call has."""
        return [name for name, row in OUTPUTS.items() if row.asked_by is None or getattr(spec, row.asked_by)]

    @classmethod
    def shapes(cls, spec: Spec, operands: Operands) -> "Outputs":
        """Those that a kernel writes."""
        query = operands.query
        sizes = (*query.shape[:-1], value_size(spec, operands))
        dtypes = {"element": result_dtype(query.dtype), "float32": wide_dtype(query.dtype)}
        shapes: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(along_output(name, sizes), dtypes[OUTPUTS[name].dtype])
            for name in cls.names(spec, operands)
        }
        return cls(**shapes)


class Cotangents(NamedTuple):
    out: jax.Array
    lse: jax.Array | None = None  # None stands for zeros


class Wanted(NamedTuple):
    """Which gradients the caller reads. A tail has a flag for each of its arrays, or is empty if none is wanted."""

    query: bool = True
    key: bool = True
    value: bool = True
    bias: bool = False
    sinks: bool = False
    scale: bool = False
    captured: tuple[bool, ...] = ()

    @classmethod
    def where(cls, is_wanted: Callable[[Any], bool], tree: Any) -> "Wanted":
        """Asks about each entry of operands, gradients or flags, in order. Absent ones are asked about too."""

        def of_field(name: str) -> Any:
            if not OPERANDS[name].is_tail:
                return is_wanted(getattr(tree, name))
            flags = tuple(map(is_wanted, getattr(tree, name)))
            return flags if any(flags) else ()

        return cls(*map(of_field, cls._fields))

    def select(self, arrays: "Operands | Gradients") -> "Gradients":
        """The wanted ones among operands or gradients."""
        flags = {name: flag for name, flag in self._asdict().items() if flag}
        present = {name: getattr(arrays, name) for name in flags}
        return Gradients(**jax.tree.map(lambda flag, array: array if flag else None, flags, present))


class Gradients(NamedTuple):
    """Gradients shaped like their operands, or None where not wanted. That of the bias may be float32."""

    query: jax.Array | None = None
    key: jax.Array | None = None
    value: jax.Array | None = None
    bias: jax.Array | None = None
    sinks: jax.Array | None = None
    scale: jax.Array | None = None
    captured: Tail = ()


OPTIONS: dict[str, Option] = rows_of(Spec)
OPERANDS: dict[str, Row] = rows_of(Operands)
OUTPUTS: dict[str, Row] = rows_of(Outputs)
# Where the heads lie in each array that has any. Cotangents and gradients go by the names of what they belong to.
HEAD_AXES = {name: row.head_axis for name, row in (OPERANDS | OUTPUTS).items() if row.head_axis is not None}

assert Wanted._fields == Gradients._fields == tuple(name for name, row in OPERANDS.items() if row.differentiable)


def value_size(spec: Spec, operands: Operands) -> int:
    return operands.value.shape[-1] if spec.pool is None else spec.pool.value_size


def along_output(name: str, of_out: tuple[Any, ...]) -> tuple[Any, ...]:
    """Given something for each axis of `out`, such as its size, the same for another result."""
    by_axis = dict(zip(("T", "N", "Dv"), of_out[-3:], strict=True))
    return (*of_out[:-3], *(by_axis[axis] for axis in OUTPUTS[name].axes.split()[1:]))


def features(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> dict[str, str]:
    """What a call uses that a backend might not serve: each field's name (`d_bias` for a gradient) and public name."""
    defaults = Spec()
    used = {name: row.public for name, row in OPTIONS.items() if getattr(spec, name) != getattr(defaults, name)}
    used |= {name: row.public for name, row in OPERANDS.items() if jax.tree.leaves(getattr(operands, name))}
    for name, flag in wanted._asdict().items() if wanted else ():
        if flag and OPERANDS[name].public:
            used[f"d_{name}"] = f"a gradient for {OPERANDS[name].public}"
    return {name: public for name, public in used.items() if public is not None}


def wide_dtype(dtype: Any) -> np.dtype:
    """The dtype in which sums of this one are kept."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def result_dtype(query_dtype: Any) -> np.dtype:
    return np.dtype(jnp.bfloat16 if query_dtype == jnp.float8_e4m3fn else query_dtype)


def total_offsets(spec: Spec, offsets: jax.Array) -> jax.Array:
    """`spec.offset + offsets`, clamped to plus or minus `MAX_OFFSET` without overflowing on the way."""
    return spec.offset + jnp.clip(offsets, -MAX_OFFSET - spec.offset, MAX_OFFSET - spec.offset)


def window_sides(spec: Spec, operands: Operands, more_axes: int) -> tuple[Any, Any]:
    """The left and the right side: each None, an int, or an array with so many axes of size 1 after the batch's."""
    left, right = (
        static if traced is None else traced.reshape(*traced.shape, *(1,) * more_axes)
        for static, traced in ((spec.left, operands.left_sides), (spec.right, operands.right_sides))
    )
    return left, right


def saved_part(spec: Spec, outputs: Outputs) -> tuple[Spec, Outputs]:
    """What derivatives know of a forward pass. The largest scores have none."""
    return dataclasses.replace(spec, residuals=True, wants_max_logit=False), outputs._replace(max_logit=None)


def map_fields(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Like `jax.tree.map` over the tuples above, with each array's field name as a first argument."""

    def named(path: Any, *arrays: Any) -> Any:
        return function(next(key.name for key in reversed(path) if hasattr(key, "name")), *arrays)

    return jax.tree.map_with_path(named, tree, *others)
