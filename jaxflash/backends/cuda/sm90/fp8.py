"""The forward pass whose products run in e4m3, on Hopper. xla_ffi/cuda/sm90.cc launches it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.cuda import common, headers
from jaxflash.backends.cuda.common import Sizes, ceil_div, round_up
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90 import add_query_major, tiles
from jaxflash.backends.cuda.sm90.tiles import QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import Operands, Spec, features

SCALES = {f"{side}_{kind}_scales" for side in ("query", "key", "value") for kind in ("head", "row")}

_SERVES = BASICS | SCALES | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds"}
_KEYS = headers.constant("kFp8Keys")
_MAX_HEAD_SIZE = 256


class Pipeline(NamedTuple):
    consumers: int
    take_turns: bool


def serves(spec: Spec, operands: Operands) -> bool:
    fits = max(operands.query.shape[-1], operands.value.shape[-1]) <= _MAX_HEAD_SIZE
    return operands.query.dtype == jnp.float8_e4m3fn and fits and features(spec, operands).keys() <= _SERVES


def kernel(spec: Spec, operands: Operands) -> str:
    return f"sm90_fp8_{64 * pipeline(spec, operands).consumers}x{_KEYS}"


def pipeline(spec: Spec, operands: Operands) -> Pipeline:
    traits = Traits.of(spec, _in_pairs(operands))
    has_token_scales = operands.key_row_scales is not None or operands.value_row_scales is not None
    is_light = not (traits.options or traits.has_segments or has_token_scales)
    # Three consumers have room for a narrow product of values, or for one that can use the registers of the scores.
    fits = traits.value_size <= 64 or round_up(traits.value_size, 16) == _KEYS
    return Pipeline(3 if is_light and fits else 2, not traits.options)


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    chosen, pairs = pipeline(spec, operands), _in_pairs(operands)
    sizes = Sizes.of(spec, pairs)
    width = round_up(sizes.value_size, 16)
    piece = min(width, _KEYS)  # of the output's columns, which one product gives
    values_bytes = (width + 2 * 4) * _KEYS  # with two float32 scales for each key
    query_tiles = QueryTiles(chosen.consumers, _KEYS, query_stages=1 if sizes.value_size > 128 else 2, bias_stages=0)
    launch = common.start("jaxflash_sm90_forward", architecture, spec, operands)
    launch.scratch["fp8_values"] = ceil_div(sizes.keys, _KEYS) * values_bytes
    add_query_major(
        launch,
        "forward_fp8",
        spec,
        pairs,
        tiles.fit_query_tiles(query_tiles, Traits.of(spec, pairs), backward=False, values_bytes=values_bytes),
        piece,
        kFp8=True,
        kKeyTokenScales=operands.key_row_scales is not None,
        kValueTokenScales=operands.value_row_scales is not None,
        kPiece=piece,
        kTakeTurns=chosen.take_turns,
    )
    return launch


def _in_pairs(operands: Operands) -> Operands:
    """As the 16-bit kernels' parts see it: queries and keys are half as wide, and the result is bfloat16."""

    def shape(array: jax.Array, numbers: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*array.shape[:-1], array.shape[-1] // numbers), jnp.bfloat16)

    return operands._replace(query=shape(operands.query, 2), key=shape(operands.key, 2), value=shape(operands.value, 1))
