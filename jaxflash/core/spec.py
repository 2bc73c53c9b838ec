"""One attention call as backends see it: a frozen description, and arrays in one canonical form.

Shapes below write the batch axes as `*B`. There is at least one, and every array has all of them. `*b`, `n`, `t` and
`s` are axes that may have size 1 instead of their full size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Together these keep `position + window` inside an int32.
MAX_TOKENS = 2**28
MAX_OFFSET = 2**29
MAX_WINDOW = 2**30
MAX_HEAD_SIZE = 256
MAX_HEADS = 2**16 - 1
MAX_ROWS = 2**31 - 1  # batch entries x tokens x heads, of any one array

# An array, or a `jax.ShapeDtypeStruct` where a backend is only asked what it would do.
ArrayOrShape = Any


@dataclass(frozen=True)
class Spec:
    """The static options. Sizes are not among them, because vmap and partitioning change those.

    Query i sits at position `p = i + offset + Operands.offsets` and sees key j when `p - left <= j <= p + right`.
    Causality is `right == 0`, and bottom-right alignment is part of the offsets.
    """

    scale: float = 1.0  # multiplied by `Operands.scale` where that is present
    left: int | None = None
    right: int | None = None
    offset: int = 0
    softcap: float | None = None
    dropout_rate: float = 0.0
    highest_precision: bool = False  # concerns float32 only
    reproducible: bool = False
    page_size: int | None = None  # set together with `Operands.page_table`
    implementation: str | None = None  # the one that the caller forced
    residuals: bool = True  # whether anything reads `Outputs.lse`
    devices: int = 1  # how many devices XLA may split the call over; set while lowering, read by `backends.ffi`
    platform: str | None = None  # the one being lowered for, such as "cpu", "cuda" or "rocm"; set while lowering


class Operands(NamedTuple):
    """The arrays of a call. Integers may hold any value: a backend clamps lengths, offsets and page numbers."""

    query: ArrayOrShape  # [*B, T, N, D]
    key: ArrayOrShape  # [*B, S, K, D]; when paged, the pool [*1, pages * page_size, K, D]
    value: ArrayOrShape  # [*B, S, K, Dv]; when paged, like the key
    bias: ArrayOrShape | None = None  # bfloat16, float16 or float32 [*b, n, t, s]
    mask: ArrayOrShape | None = None  # bool [*b, n, t, s]
    sinks: ArrayOrShape | None = None  # float32 [*B, N]
    alibi_slopes: ArrayOrShape | None = None  # float32 [*B, N]
    scale: ArrayOrShape | None = None  # float32 [*B, N]; any sign, zero included
    dropout_seeds: ArrayOrShape | None = None  # uint32 [*B, N, 4]: see `jaxflash.core.dropout`
    query_lengths: ArrayOrShape | None = None  # int32 [*B]
    key_lengths: ArrayOrShape | None = None  # int32 [*B]
    offsets: ArrayOrShape | None = None  # int32 [*B, t]; one per query only together with segments
    query_segments: ArrayOrShape | None = None  # int32 [*B, T]
    key_segments: ArrayOrShape | None = None  # int32 [*B, S]; present together with `query_segments`
    page_table: ArrayOrShape | None = None  # int32 [*B, M], which makes S = M * page_size


class Outputs(NamedTuple):
    """What the forward pass gives. Without `Spec.residuals`, only `out`.

    Beside a hugely negative bias, one float32 L would lose the log of the sum. So with a bias L comes in two parts,
    `L = row_max + lse`, and the backward pass takes `P = exp((score - row_max) - lse)`. `row_max` is always finite.
    """

    out: jax.Array  # [*B, T, N, Dv]
    lse: jax.Array | None = None  # float32 [*B, T, N]
    row_max: jax.Array | None = None  # float32 [*B, T, N], present exactly when there is a bias

    @classmethod
    def shapes(cls, spec: Spec, operands: Operands) -> "Outputs":
        """Those that a kernel writes."""
        rows = jax.ShapeDtypeStruct(operands.query.shape[:-1], jnp.float32)
        out = jax.ShapeDtypeStruct((*rows.shape, operands.value.shape[-1]), operands.query.dtype)
        shapes: list[Any] = [out, rows, None if operands.bias is None else rows] if spec.residuals else [out]
        return cls(*shapes)


class Cotangents(NamedTuple):
    out: jax.Array
    lse: jax.Array | None = None  # None stands for zeros


class Wanted(NamedTuple):
    """Which gradients the caller reads."""

    query: bool = True
    key: bool = True
    value: bool = True
    bias: bool = False
    sinks: bool = False
    scale: bool = False


class Gradients(NamedTuple):
    """Gradients shaped like their operands, or None where not wanted. That of the bias may be float32."""

    query: jax.Array | None = None
    key: jax.Array | None = None
    value: jax.Array | None = None
    bias: jax.Array | None = None
    sinks: jax.Array | None = None
    scale: jax.Array | None = None


# Where the heads lie in each field of the tuples above that has any.
HEAD_AXES = {
    **dict.fromkeys(("sinks", "alibi_slopes", "scale", "lse", "row_max"), -1),
    **dict.fromkeys(("query", "key", "value", "out", "dropout_seeds"), -2),
    **dict.fromkeys(("bias", "mask"), -3),
}


def wide_dtype(dtype: Any) -> np.dtype:
    """The dtype in which sums of this one are kept."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def total_offsets(spec: Spec, offsets: jax.Array) -> jax.Array:
    """`spec.offset + offsets`, clamped to plus or minus `MAX_OFFSET` without overflowing on the way."""
    return spec.offset + jnp.clip(offsets, -MAX_OFFSET - spec.offset, MAX_OFFSET - spec.offset)


def map_fields(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Like `jax.tree.map` over the tuples above, with each array's field name as a first argument."""
    return jax.tree.map_with_path(lambda path, *arrays: function(path[-1].name, *arrays), tree, *others)
