"""The limits of aclnnPromptFlashAttentionV3. xla_ffi/ascend/lengths.cc has those on lengths' values."""

import math
from typing import NamedTuple

import numpy as np

from jaxflash.backends.ascend import operators, runtime
from jaxflash.backends.ascend.operators import ALL_MASK, BAND, DEFAULT_MASK, UNLIMITED, PromptArrays, Scalars
from jaxflash.backends.ascend.runtime import Product
from jaxflash.core.spec import ArrayOrShape

RANKS = {"BSH": 3, "BSND": 4, "BNSD": 4, "BNSD_BSND": 4, "TND": 3}
QUANTISERS = ("deq_scale1", "quant_scale1", "deq_scale2", "quant_scale2", "quant_offset2")

_COMPRESSED_MASK = (2048, 2048)


class ConstraintError(ValueError):
    """A call is outside what an operator's documents allow."""


class Sizes(NamedTuple):
    batch: int  # 1 in layout TND
    tokens: int
    heads: int
    head_size: int


def require(holds: bool, constraint: str, got: object) -> None:
    if not holds:
        raise ConstraintError(f"{constraint}, but got {got}")


def require_function(name: str, purpose: str = "") -> None:
    if absence := runtime.absence(name):
        raise ConstraintError(f"it needs {name}{purpose}, but {absence}")


def sizes(layout: str, shape: tuple[int, ...], heads: int) -> Sizes:
    """What the axes of a query, key or value mean. Only layout BSH reads `heads`."""
    if layout == "BSH":
        return Sizes(shape[0], shape[1], heads, shape[2] // heads)
    if layout == "TND":
        return Sizes(1, *shape)
    return Sizes(*shape) if layout == "BSND" else Sizes(shape[0], shape[2], shape[1], shape[3])


def check_ranks(layout: str, arrays: PromptArrays) -> None:
    is_known = isinstance(layout, str) and layout in RANKS
    require(is_known, f"input_layout must be one of {', '.join(RANKS)}", repr(layout))
    for name, array in zip(("query", "key", "value"), arrays[:3], strict=True):
        require(array.ndim == RANKS[layout], f"{name} must have {RANKS[layout]} axes in layout {layout}", array.shape)


def check(chip: str, scalars: Scalars, arrays: PromptArrays) -> None:
    """Raises `ConstraintError`, naming the constraint, unless the operator takes this call on this chip."""
    product = runtime.product(chip)
    require(
        product in (Product.A2_OR_A3, Product.INFERENCE_CARD),
        f"{operators.PROMPT} runs on Atlas A2, Atlas A3 and Atlas inference cards",
        chip,
    )
    require_function(operators.PROMPT)
    query, key = _check_shapes(scalars, arrays)
    _check_dtypes(arrays)
    require(scalars.inner_precise in range(4), "inner_precise must be 0, 1, 2 or 3", scalars.inner_precise)
    require(scalars.sparse_mode in range(5), "sparse_mode must be 0, 1, 2, 3 or 4", scalars.sparse_mode)
    require(query.heads <= 256, "there may be at most 256 heads", query.heads)
    group = query.heads // key.heads
    require(group <= 64, "there may be at most 64 heads for each KV head", group)
    require(query.head_size <= 512, "the head size may be at most 512", query.head_size)
    if product is Product.INFERENCE_CARD:
        _check_inference_card(scalars, arrays, query, key)
    elif scalars.layout == "TND":
        _check_packed(scalars, arrays, query, key)
    else:
        _check_sizes(scalars, arrays, query, key)
    _check_length_counts(scalars, arrays, query)
    _check_pse_shift(arrays, query, key)
    _check_mask(scalars, arrays.atten_mask, query, key)
    _check_quantisation(scalars, arrays, query)


def _dtype(array: ArrayOrShape) -> str:
    return np.dtype(array.dtype).name


def _require_dtype(name: str, array: ArrayOrShape | None, *allowed: str, when: str = "") -> None:
    if array is not None:
        require(_dtype(array) in allowed, f"{name} must be {' or '.join(allowed)}{when}", _dtype(array))


def _require_absent(arrays: PromptArrays, names: tuple[str, ...], when: str) -> None:
    for name in names:
        require(getattr(arrays, name) is None, f"{name} must be None {when}", "an array")


def _check_shapes(scalars: Scalars, arrays: PromptArrays) -> tuple[Sizes, Sizes]:
    layout, heads, kv_heads = scalars.layout, scalars.heads, scalars.kv_heads or scalars.heads
    require(heads > 0, "num_heads must be positive", heads)
    require(
        kv_heads > 0 and heads % kv_heads == 0,
        "num_key_value_heads must divide num_heads",
        f"{kv_heads} and {heads}",
    )
    query = sizes(layout, arrays.query.shape, heads)
    key, value = (sizes(layout, array.shape, kv_heads) for array in (arrays.key, arrays.value))
    if layout == "BSH":
        for name, array, count in (("query", arrays.query, heads), ("key", arrays.key, kv_heads)):
            require(array.shape[2] % count == 0, f"the last axis of {name} must hold {count} equal heads", array.shape)
    require(query.heads == heads, f"num_heads must equal the {query.heads} heads of query", heads)
    require(key.heads == kv_heads, f"num_key_value_heads must equal the {key.heads} heads of key", kv_heads)
    require(
        (key.batch, key.head_size) == (query.batch, query.head_size),
        f"key must have the batch size {query.batch} and the head size {query.head_size} of query",
        arrays.key.shape,
    )
    agrees = value[:3] == key[:3] if layout == "TND" else arrays.value.shape == arrays.key.shape
    require(agrees, f"value must have the shape of key, {arrays.key.shape}", arrays.value.shape)
    return query, key


def _check_dtypes(arrays: PromptArrays) -> None:
    _require_dtype("query", arrays.query, "float16", "bfloat16", "int8")
    for name, array in (("key", arrays.key), ("value", arrays.value)):
        _require_dtype(name, array, _dtype(arrays.query), when=" like query")
    _require_dtype("atten_mask", arrays.atten_mask, "bool", "int8", "uint8")


def _check_sizes(scalars: Scalars, arrays: PromptArrays, query: Sizes, key: Sizes) -> None:
    require(query.batch <= 65536, "the batch size may be at most 65536", query.batch)
    alignment = 32 if _dtype(arrays.query) == "int8" else 16
    if query.head_size * np.dtype(arrays.query.dtype).itemsize % alignment:
        constraint = f"the batch size may be at most 128 unless a head is a multiple of {alignment} bytes"
        require(query.batch <= 128, constraint, f"{query.batch} with head size {query.head_size}")
    tokens = max(query.tokens, key.tokens)
    require(tokens <= 20 * 2**20, "a sequence may have at most 20971520 tokens", tokens)
    if scalars.layout in ("BSH", "BSND"):
        width = query.heads * query.head_size
        require(width < 65535, f"heads x head size must be less than 65535 in layout {scalars.layout}", width)


def _check_packed(scalars: Scalars, arrays: PromptArrays, query: Sizes, key: Sizes) -> None:
    tokens, value_size = max(query.tokens, key.tokens), arrays.value.shape[2]
    require(tokens <= 65536, "layout TND takes at most 65536 tokens", tokens)
    require(query.heads in (8, 16, 32, 64, 128), "layout TND takes 8, 16, 32, 64 or 128 heads", query.heads)
    require(key.heads == query.heads, f"layout TND needs as many KV heads as heads, {query.heads}", key.heads)
    require(query.head_size == 192, "layout TND needs the head size 192 for query and key", query.head_size)
    require(value_size in (128, 192), "layout TND needs the head size 128 or 192 for value", value_size)
    _require_dtype("query", arrays.query, "bfloat16", when=" in layout TND")
    require(scalars.sparse_mode in (0, 3), "layout TND takes sparse_mode 0 or 3", scalars.sparse_mode)
    _require_absent(arrays, ("pse_shift", *QUANTISERS), "in layout TND")
    if scalars.sparse_mode == DEFAULT_MASK:
        _require_absent(arrays, ("atten_mask",), "in layout TND with sparse_mode 0")


def _check_inference_card(scalars: Scalars, arrays: PromptArrays, query: Sizes, key: Sizes) -> None:
    here = "on Atlas inference cards"
    require(scalars.layout != "TND", f"input_layout must be BSH, BSND, BNSD or BNSD_BSND {here}", scalars.layout)
    _require_dtype("query", arrays.query, "float16", when=f" {here}")
    _require_dtype("atten_mask", arrays.atten_mask, "bool", when=f" {here}")
    _require_absent(arrays, ("pse_shift", *QUANTISERS), here)
    tokens = max(query.tokens, key.tokens)
    require(query.batch <= 128, f"the batch size may be at most 128 {here}", query.batch)
    require(tokens <= 65535, f"a sequence may have at most 65535 tokens {here}", tokens)
    require(key.heads == query.heads, f"there must be as many KV heads as heads, {query.heads}, {here}", key.heads)
    require(scalars.sparse_mode == DEFAULT_MASK, f"sparse_mode must be 0 {here}", scalars.sparse_mode)
    require(scalars.pre_tokens == UNLIMITED, f"pre_tokens must be {UNLIMITED} {here}", scalars.pre_tokens)
    require(scalars.next_tokens in (0, UNLIMITED), f"next_tokens must be 0 or {UNLIMITED} {here}", scalars.next_tokens)
    require(
        arrays.atten_mask is None or (query.tokens == key.tokens and query.tokens % 128 == 0),
        f"a mask needs as many queries as keys, and a multiple of 128, {here}",
        f"{query.tokens} queries and {key.tokens} keys",
    )


def _check_length_counts(scalars: Scalars, arrays: PromptArrays, query: Sizes) -> None:
    counts = []
    for name, known in (("actual_seq_lengths", scalars.query_lengths), ("actual_seq_lengths_kv", scalars.key_lengths)):
        traced = getattr(arrays, name)
        require(traced is None or traced.ndim == 1, f"{name} must have one axis", getattr(traced, "shape", None))
        count = len(known) if traced is None else traced.shape[0]
        if scalars.layout == "TND":
            require(count > 0, f"layout TND needs {name}", "none")
        elif known or traced is not None:
            require(count == 1 or count >= query.batch, f"{name} must have 1 or at least {query.batch} entries", count)
        counts.append(count)
    if scalars.layout == "TND":
        require(counts[0] == counts[1], "layout TND needs equally many lengths for queries and keys", counts)


def _covers(shape: tuple[int, ...], query: Sizes, key: Sizes) -> bool:
    """Whether the last two axes have room for every query and key. They may be padded."""
    return shape[-2] >= query.tokens and shape[-1] >= key.tokens


def _check_pse_shift(arrays: PromptArrays, query: Sizes, key: Sizes) -> None:
    if arrays.pse_shift is None:
        return
    dtype, shape = _dtype(arrays.query), arrays.pse_shift.shape
    _require_dtype(
        "pse_shift", arrays.pse_shift, "float16" if dtype == "int8" else dtype, when=f" where query is {dtype}"
    )
    require(
        len(shape) == 4 and shape[0] in (1, query.batch) and shape[1] == query.heads and _covers(shape, query, key),
        f"pse_shift must be [1 or {query.batch}, {query.heads}, {query.tokens} or more, {key.tokens} or more]",
        shape,
    )


def _check_mask(scalars: Scalars, mask: ArrayOrShape | None, query: Sizes, key: Sizes) -> None:
    mode = scalars.sparse_mode
    if mode == BAND or (mode == DEFAULT_MASK and mask is not None):
        sides = (scalars.pre_tokens, scalars.next_tokens)
        require(sum(sides) >= 0, "pre_tokens and next_tokens must leave a band, so their sum cannot be negative", sides)
    if mask is None:
        require(mode != ALL_MASK, "sparse_mode 1 needs atten_mask", None)
    elif mode in (DEFAULT_MASK, ALL_MASK):
        require(
            mask.shape[:-2] in ((), (1,), (query.batch,), (1, 1), (query.batch, 1))
            and mask.ndim >= 2
            and _covers(mask.shape, query, key),
            f"in sparse_mode {mode}, atten_mask must have the shape [Q, KV], [B, Q, KV] or [B, 1, Q, KV], where B is 1 "
            f"or {query.batch}, Q is {query.tokens} or more and KV is {key.tokens} or more",
            mask.shape,
        )
    else:
        require(
            mask.shape in (_COMPRESSED_MASK, (1, *_COMPRESSED_MASK), (1, 1, *_COMPRESSED_MASK)),
            f"in sparse_mode {mode}, atten_mask must be the compressed 2048 x 2048 mask, or None to have it supplied",
            mask.shape,
        )


def _check_quantisation(scalars: Scalars, arrays: PromptArrays, query: Sizes) -> None:
    if _dtype(arrays.query) != "int8":
        _require_absent(arrays, QUANTISERS[:3], "unless query is int8")
    else:
        for name in QUANTISERS[:3]:
            factor = getattr(arrays, name)
            require(factor is not None, f"an int8 query needs {name}", None)
            _require_dtype(name, factor, "float32", *["uint64"] * name.startswith("deq"))
            require(factor.shape == (1,), f"{name} must be one number for the whole tensor", factor.shape)

    scale, offset = arrays.quant_scale2, arrays.quant_offset2
    if scale is None:
        _require_absent(arrays, ("quant_offset2",), "without quant_scale2")
        return
    dtype, channels = _dtype(arrays.query), query.heads * query.head_size
    _require_dtype(
        "quant_scale2", scale, "float32", *["bfloat16"] * (dtype == "bfloat16"), when=f" where query is {dtype}"
    )
    if math.prod(scale.shape) != 1:
        constraint = f"quant_scale2 must hold 1 number, or {channels}: one for each head and channel"
        require(math.prod(scale.shape) == channels, constraint, scale.shape)
        require(query.head_size % 32 == 0, "a per-channel quant_scale2 needs a head size of 32 x n", query.head_size)
    if offset is not None:
        _require_dtype("quant_offset2", offset, _dtype(scale), when=" like quant_scale2")
        require(
            offset.shape == scale.shape, f"quant_offset2 must have quant_scale2's shape {scale.shape}", offset.shape
        )
    if scalars.sparse_mode == BAND:
        sides = (scalars.pre_tokens, scalars.next_tokens)
        require(min(sides) >= 0, "an int8 output in sparse_mode 4 needs pre_tokens and next_tokens of 0 or more", sides)
