"""The three aclnn operators as custom calls. xla_ffi/ascend/operator_call.h is the other end."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.backends.ascend import runtime
from jaxflash.core.spec import ArrayOrShape

PROMPT = "aclnnPromptFlashAttentionV3"
SCORE = "aclnnFlashAttentionScore"
SCORE_GRAD = "aclnnFlashAttentionScoreGrad"

UNLIMITED = 2**31 - 1  # for `pre_tokens` and `next_tokens`
LANES = 8  # how often the training pair repeats each row's maximum and sum

# The sparse modes. The last three read the compressed mask, which the core supplies.
DEFAULT_MASK, ALL_MASK, TOP_LEFT_CAUSAL, BOTTOM_RIGHT_CAUSAL, BAND = range(5)

_ABSENT = -1
ACL_DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "uint64": 10, "bool": 12, "bfloat16": 27}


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


class ScoreArrays(NamedTuple):
    query: jax.Array  # [B, T, N, D]
    key: jax.Array  # [B, S, K, D]
    value: jax.Array  # [B, S, K, D]
    pse: jax.Array | None  # added before the scale is applied
    mask: jax.Array | None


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


def score(scalars: Scalars, arrays: ScoreArrays) -> Sequence[jax.Array]:
    """The output, then each row's maximum and sum as float32 `[B, N, T, LANES]`."""
    batch, queries, heads, _ = arrays.query.shape
    rows = jax.ShapeDtypeStruct((batch, heads, queries, LANES), jnp.float32)
    return _call(SCORE, scalars, arrays, [arrays.query, rows, rows])


def score_grad(
    scalars: Scalars, arrays: ScoreArrays, out: jax.Array, row_max: jax.Array, row_sum: jax.Array, d_out: jax.Array
) -> Sequence[jax.Array]:
    """The gradients of the query, the key and the value."""
    return _call(SCORE_GRAD, scalars, [*arrays, out, row_max, row_sum, d_out], arrays[:3])


def _attributes(name: str, scalars: Scalars, slots: Sequence[ArrayOrShape | None]) -> dict[str, Any]:
    dtypes = tuple(_ABSENT if slot is None else ACL_DTYPES[np.dtype(slot.dtype).name] for slot in slots)
    return {"abi": runtime.extension().ABI, "name": name, "dtypes": dtypes, **dataclasses.asdict(scalars)}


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
