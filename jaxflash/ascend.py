"""Huawei's aclnnPromptFlashAttentionV3, whole, as a JAX function."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxflash.arguments import canonical, parsing
from jaxflash.backends import dispatch
from jaxflash.backends.ascend import constraints, operators, runtime
from jaxflash.backends.ascend.constraints import require
from jaxflash.backends.ascend.operators import UNLIMITED, PromptArrays, Scalars
from jaxflash.core import checks, meshes

__all__ = ["UNLIMITED", "prompt_flash_attention"]

Layout = Literal["BSH", "BSND", "BNSD", "BNSD_BSND", "TND"]


def prompt_flash_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    input_layout: Layout = "BSND",
    num_heads: int | None = None,
    num_key_value_heads: int | None = None,
    scale: float | None = None,
    pse_shift: ArrayLike | None = None,
    atten_mask: ArrayLike | None = None,
    actual_seq_lengths: Sequence[int] | ArrayLike | None = None,
    actual_seq_lengths_kv: Sequence[int] | ArrayLike | None = None,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    deq_scale1: ArrayLike | None = None,
    quant_scale1: ArrayLike | None = None,
    deq_scale2: ArrayLike | None = None,
    quant_scale2: ArrayLike | None = None,
    quant_offset2: ArrayLike | None = None,
) -> jax.Array:
    """Runs Ascend's inference operator, under its own conventions. It has no gradient.

    B is the batch, S the tokens, N the heads, D the head size, H = N * D, and T the tokens of all sequences.

    Args:
        query, key, value: float16, bfloat16 or int8, with the axes that `input_layout` spells.
        input_layout: "BNSD_BSND" takes BNSD and returns BSND.
        num_heads, num_key_value_heads: read from the shapes, except that layout BSH needs `num_heads`.
        scale: `D ** -0.5` by default.
        pse_shift: `[B or 1, N, Q_S, KV_S]`, added to the scaled scores.
        atten_mask: bool, int8 or uint8, where **1 hides** a key. `[Q_S, KV_S]`, `[B or 1, Q_S, KV_S]` or
            `[B or 1, 1, Q_S, KV_S]` in sparse modes 0 and 1. Modes 2 to 4 are given their compressed mask by default.
        actual_seq_lengths, actual_seq_lengths_kv: `[B]` or `[1]`; running totals in layout TND. A list or tuple is
            compiled in. An array is traced, and copied to the host at each call.
        pre_tokens, next_tokens: how many earlier and later keys a query sees, in mode 4, or in mode 0 with a mask.
        sparse_mode: 0 an optional mask, 1 a mask alone, 2 top-left causal, 3 bottom-right causal, 4 a band.
        inner_precise: add 1 for speed over precision in float16, and 2 to zero the rows that see no key.
        deq_scale1, quant_scale1, deq_scale2: for int8 inputs, the factors of the scores, probabilities and output.
        quant_scale2, quant_offset2: make the output int8. One number, or N * D of them.

    Returns:
        The output, shaped like `query`: int8 with `quant_scale2`, else float16 for int8 inputs, else in their dtype.

    Raises:
        ValueError: if the call breaks one of the operator's constraints on this chip.
        RuntimeError: if there is no CANN or no NPU.
    """
    chip = runtime.chip()
    given = {
        "query": query,
        "key": key,
        "value": value,
        "pse_shift": pse_shift,
        "atten_mask": atten_mask,
        "actual_seq_lengths": actual_seq_lengths,
        "actual_seq_lengths_kv": actual_seq_lengths_kv,
        "deq_scale1": deq_scale1,
        "quant_scale1": quant_scale1,
        "deq_scale2": deq_scale2,
        "quant_scale2": quant_scale2,
        "quant_offset2": quant_offset2,
    }
    query_lengths = _known_lengths("actual_seq_lengths", given)
    key_lengths = _known_lengths("actual_seq_lengths_kv", given)
    arrays = PromptArrays(**{name: _array(name, array) for name, array in given.items()})
    constraints.check_ranks(input_layout, arrays)
    heads, kv_heads, head_size = _heads(input_layout, arrays, num_heads, num_key_value_heads)
    scalars = Scalars(
        heads,
        _scale(scale, head_size),
        kv_heads=0 if kv_heads == heads else kv_heads,
        layout=input_layout,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        sparse_mode=_integer("sparse_mode", sparse_mode),
        pre_tokens=_integer("pre_tokens", pre_tokens),
        next_tokens=_integer("next_tokens", next_tokens),
        inner_precise=_integer("inner_precise", inner_precise),
    )
    constraints.check(chip, scalars, arrays)
    if arrays.actual_seq_lengths is None and arrays.actual_seq_lengths_kv is None:
        operators.check_lengths(scalars, arrays)
    out = _run(scalars, arrays)
    misses_empty_rows = runtime.product(chip) is runtime.Product.INFERENCE_CARD and arrays.atten_mask is not None
    return _zero_empty_rows(scalars, arrays, out) if misses_empty_rows and inner_precise & 2 else out


@functools.partial(jax.jit, static_argnums=0)
def _run(scalars: Scalars, arrays: PromptArrays) -> jax.Array:
    arrays = canonical.constant(arrays, "prompt_flash_attention cannot be differentiated: use jaxflash.attention")
    if arrays.query.size == 0 or arrays.key.size == 0:
        result = operators.prompt_result(scalars, arrays)
        return jnp.zeros(result.shape, result.dtype)
    return operators.prompt(scalars, meshes.vary_alike(arrays._replace(query=_platform_guard_p.bind(arrays.query))))


@functools.partial(jax.jit, static_argnums=0)
def _zero_empty_rows(scalars: Scalars, arrays: PromptArrays, out: jax.Array) -> jax.Array:
    """The inference cards hide a key by lowering its score, and so miss most of the rows that their mask empties."""
    assert arrays.atten_mask is not None
    batch, tokens, _, _ = constraints.sizes(scalars.layout, arrays.query.shape, scalars.heads)
    lengths = arrays.actual_seq_lengths_kv
    lengths = jnp.array(scalars.key_lengths or [tokens]) if lengths is None else lengths
    keys = jnp.arange(tokens)
    sees = ~arrays.atten_mask[..., :tokens, :tokens].reshape(-1, tokens, tokens)
    sees &= (keys < lengths[:batch, None, None]) & (keys - keys[:, None] <= scalars.next_tokens)
    other_axes = {"BSH": (2,), "BNSD": (1, 3)}.get(scalars.layout, (2, 3))
    return jnp.where(jnp.expand_dims(sees.any(-1), other_axes), out, 0)


def _integer(name: str, number: Any) -> int:
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} must be a static integer, but got {number!r}")
    require(abs(int(number)) <= UNLIMITED, f"{name} must lie between -{UNLIMITED} and {UNLIMITED}", number)
    return int(number)


def _scale(scale: Any, head_size: int) -> float:
    if scale is None:
        return max(head_size, 1) ** -0.5
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a static number, but got {scale!r}")
    require(math.isfinite(scale), "scale must be finite", scale)
    return float(scale)


def _known_lengths(name: str, given: dict[str, Any]) -> tuple[int, ...]:
    """Takes lengths that are a Python sequence out of `given`."""
    if not isinstance(given[name], Sequence):
        return ()
    lengths, given[name] = given[name], None
    require(len(lengths) > 0, f"{name} must have an entry", lengths)
    return tuple(_integer(f"each of {name}", length) for length in lengths)


def _array(name: str, value: Any) -> Any:
    if value is None and name not in ("query", "key", "value"):
        return None
    if name in constraints.QUANTISERS and isinstance(value, int | float):
        return np.array([value], np.float32)
    if getattr(value, "dtype", None) == np.uint64:
        require(
            jax.dtypes.canonicalize_dtype(np.uint64) == np.uint64, f"a uint64 {name} needs jax_enable_x64", "it off"
        )
    if name.startswith("actual_seq_lengths"):
        lengths = parsing.indices(name, value)
        checks.dtype(name, lengths, "an integer")
        return canonical.int32(lengths)
    array = parsing.array(name, value)
    return array.reshape(1) if name in constraints.QUANTISERS and array.size == 1 else array


def _heads(layout: str, arrays: PromptArrays, heads: int | None, kv_heads: int | None) -> tuple[int, int, int]:
    """The numbers of heads and KV heads, and the head size."""
    require(layout != "BSH" or heads is not None, "layout BSH needs num_heads", heads)
    heads = constraints.sizes(layout, arrays.query.shape, 1).heads if heads is None else _integer("num_heads", heads)
    head_size = constraints.sizes(layout, arrays.query.shape, max(heads, 1)).head_size
    if kv_heads is not None:
        return heads, _integer("num_key_value_heads", kv_heads) or heads, head_size
    if layout == "BSH":
        return heads, arrays.key.shape[2] // max(head_size, 1), head_size
    return heads, constraints.sizes(layout, arrays.key.shape, 1).heads, head_size


def _refuse_other_platforms(context: mlir.LoweringRuleContext, value: Any) -> list[Any]:
    # Huawei's own platform, "npu", has accepted unknown custom calls and left their results unwritten.
    allowed = dispatch.IMPLEMENTATIONS["ascend"].platforms or ()
    for platform in context.platforms or context.module_context.platforms:
        if platform not in allowed:
            raise ValueError(f"prompt_flash_attention runs on the platform {' or '.join(allowed)}, not on {platform}")
    return [value]


_platform_guard_p = Primitive("jaxflash_ascend_platform_guard")
_platform_guard_p.def_impl(jax.disable_jit(False)(jax.jit(_platform_guard_p.bind)))
_platform_guard_p.def_abstract_eval(lambda array: array)
batching.defvectorized(_platform_guard_p)
mlir.register_lowering(_platform_guard_p, _refuse_other_platforms)
