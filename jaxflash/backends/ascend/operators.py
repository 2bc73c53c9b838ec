"""The aclnn operators as custom calls. xla_ffi/ascend/operator_call.h is the other end."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.ascend import runtime
from jaxflash.core.spec import ArrayOrShape

PROMPT = "aclnnPromptFlashAttentionV3"
FUSED_INFER = "aclnnFusedInferAttentionScoreV2"

# The training pair. V2 adds `PseType`, V3 adds sinks, and V4 stores the maxima and sums by token.
SCORE, SCORE_V2, SCORE_V3 = (f"aclnnFlashAttentionScore{version}" for version in ("", "V2", "V3"))
VARLEN, VARLEN_V2, VARLEN_V4 = (f"aclnnFlashAttentionVarLenScore{version}" for version in ("", "V2", "V4"))
SCORE_GRAD, SCORE_GRAD_V2 = "aclnnFlashAttentionScoreGrad", "aclnnFlashAttentionScoreGradV2"
GRADIENT_OF = {
    SCORE: SCORE_GRAD,
    SCORE_V2: SCORE_GRAD_V2,
    VARLEN: "aclnnFlashAttentionUnpaddingScoreGrad",
    VARLEN_V2: "aclnnFlashAttentionUnpaddingScoreGradV2",
    VARLEN_V4: "aclnnFlashAttentionUnpaddingScoreGradV4",
}

UNLIMITED = 2**31 - 1  # for `pre_tokens` and `next_tokens`
LANES = 8  # how often the training pair repeats each row's maximum and sum
ALLOW_EMPTY_ROWS = 2  # `inner_precise`: high precision, with the correction for rows that see no key

# The sparse modes. The last three read the compressed mask, which the core supplies.
DEFAULT_MASK, ALL_MASK, TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL, BAND = range(5)

_ABSENT = -1
ACL_DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "uint64": 10, "bool": 12, "bfloat16": 27}


class PseType(enum.IntEnum):
    """What the training pair does with its `pse`, the positional encoding."""

    AFTER_SCALE = 0  # scale * q.k + pse
    BEFORE_SCALE = 1  # scale * (q.k + pse); also the type to give without one
    ALIBI = 2  # it holds the slopes


@dataclasses.dataclass(frozen=True)
class Scalars:
    """The operators' arguments that are not device arrays."""

    heads: int
    scale: float
    kv_heads: int = 0  # zero stands for `heads`
    layout: str = "BSND"
    sparse_mode: int = DEFAULT_MASK
    pre_tokens: int = UNLIMITED
    next_tokens: int = UNLIMITED
    inner_precise: int = 0
    keep_probability: float = 1.0
    pse_type: PseType = PseType.BEFORE_SCALE
    alibi_offset: int = 0
    reproducible: bool = False
    query_lengths: tuple[int, ...] = ()  # those known while tracing
    key_lengths: tuple[int, ...] = ()


class PromptArrays(NamedTuple):
    query: ArrayOrShape
    key: ArrayOrShape
    value: ArrayOrShape
    pse_shift: ArrayOrShape | None = None
    atten_mask: ArrayOrShape | None = None
    actual_seq_lengths: ArrayOrShape | None = None
    actual_seq_lengths_kv: ArrayOrShape | None = None
    deq_scale1: ArrayOrShape | None = None
    quant_scale1: ArrayOrShape | None = None
    deq_scale2: ArrayOrShape | None = None
    quant_scale2: ArrayOrShape | None = None
    quant_offset2: ArrayOrShape | None = None


class PagedArrays(NamedTuple):
    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [blocks, block size, K x D]
    value: jax.Array
    mask: jax.Array | None
    query_lengths: jax.Array
    key_lengths: jax.Array
    block_table: jax.Array


class ScoreArrays(NamedTuple):
    """In layout TND the first three have no batch axis, and the last two hold running totals."""

    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, S, K, D]
    value: jax.Array  # [B, S, K, D]
    pse: jax.Array | None = None
    dropout_bits: jax.Array | None = None
    mask: jax.Array | None = None
    sinks: jax.Array | None = None  # [B, N], which costs a launch for each batch entry, or [N]
    query_ends: jax.Array | None = None
    key_ends: jax.Array | None = None


def prompt_result(scalars: Scalars, arrays: PromptArrays) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the inference operator's output."""
    shape, dtype = arrays.query.shape, arrays.query.dtype
    if scalars.layout == "BNSD_BSND":
        shape = (shape[0], shape[2], shape[1], shape[3])
    elif scalars.layout == "TND":
        shape = (*shape[:2], arrays.value.shape[2])
    if arrays.quant_scale2 is not None:
        return jax.ShapeDtypeStruct(shape, jnp.int8)
    return jax.ShapeDtypeStruct(shape, jnp.float16 if dtype == jnp.int8 else dtype)


def check_lengths(scalars: Scalars, arrays: PromptArrays) -> None:
    """Raises `ValueError` if lengths that are known now break a constraint. The core checks traced ones likewise."""
    call = runtime.extension().OperatorCall(_attributes(PROMPT, scalars, [*arrays, prompt_result(scalars, arrays)]))
    call.check_lengths(arrays.query.shape, arrays.key.shape)


def prompt(scalars: Scalars, arrays: PromptArrays) -> jax.Array:
    """The inference operator's output."""
    return _call(PROMPT, scalars, arrays, [prompt_result(scalars, arrays)])[0]


def fused_infer(scalars: Scalars, arrays: PagedArrays) -> Sequence[jax.Array]:
    """The output, and L as float32 `[B, N, T, 1]`."""
    batch, queries, heads, _ = arrays.query.shape
    lse = jax.ShapeDtypeStruct((batch, heads, queries, 1), jnp.float32)
    return _call(FUSED_INFER, scalars, arrays, [arrays.query, lse])


def score_name(pse_type: PseType, has_sinks: bool = False) -> str:
    """The oldest version that takes a call."""
    return SCORE_V3 if has_sinks else SCORE if pse_type is PseType.BEFORE_SCALE else SCORE_V2


def varlen_name(pse_type: PseType) -> str:
    if pse_type is not PseType.BEFORE_SCALE:
        return VARLEN_V2
    return VARLEN_V4 if runtime.has(VARLEN_V4, GRADIENT_OF[VARLEN_V4]) else VARLEN


def score(scalars: Scalars, arrays: ScoreArrays) -> Sequence[jax.Array]:
    """The output, then each row's maximum and sum as float32 `[B, N, T, LANES]`, or `[T, N, LANES]` in layout TND."""
    *batch, queries, heads, _ = arrays.query.shape
    rows = jax.ShapeDtypeStruct((*batch, heads, queries, LANES) if batch else (queries, heads, LANES), jnp.float32)
    return _call(_forward_name(scalars, arrays), scalars, arrays, [arrays.query, rows, rows])


def score_grad(
    scalars: Scalars, arrays: ScoreArrays, out: jax.Array, row_max: jax.Array, row_sum: jax.Array, d_out: jax.Array
) -> Sequence[jax.Array]:
    """The gradients of the query, the key and the value."""
    name = GRADIENT_OF[_forward_name(scalars, arrays)]
    return _call(name, scalars, [*arrays, out, row_max, row_sum, d_out], arrays[:3])


def _forward_name(scalars: Scalars, arrays: ScoreArrays) -> str:
    if scalars.layout == "TND":
        return varlen_name(scalars.pse_type)
    return score_name(scalars.pse_type, arrays.sinks is not None)


def _attributes(name: str, scalars: Scalars, slots: Sequence[ArrayOrShape | None]) -> dict[str, Any]:
    dtypes = tuple(_ABSENT if slot is None else ACL_DTYPES[np.dtype(slot.dtype).name] for slot in slots)
    fields = {key: int(value) if isinstance(value, int) else value for key, value in vars(scalars).items()}
    return {"abi": runtime.extension().ABI, "name": name, "dtypes": dtypes, **fields}


def _typed(attribute: Any) -> Any:
    """An attribute in the width that the handler reads."""
    if isinstance(attribute, tuple):
        return np.array(attribute, np.int64)
    return {int: np.int64, float: np.float64, str: str}[type(attribute)](attribute)


def _call(
    name: str, scalars: Scalars, arguments: Sequence[jax.Array | None], results: Sequence[ArrayOrShape]
) -> Sequence[jax.Array]:
    attributes = {key: _typed(value) for key, value in _attributes(name, scalars, [*arguments, *results]).items()}
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    call = jax.ffi.ffi_call(runtime.TARGET, types, vmap_method="sequential")
    return call(*(argument for argument in arguments if argument is not None), **attributes)
