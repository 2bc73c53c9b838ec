"""Each constraint on the operator's page is an error that names it, while tracing."""

import functools

import jax
import numpy as np
import pytest

from jaxflash.ascend import prompt_flash_attention


def array(*shape, dtype="float16"):
    return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))


def call(query=(2, 6, 4, 32), key=None, dtype="float16", **options):
    key = key or query
    return {"query": array(*query, dtype=dtype), **dict.fromkeys(("key", "value"), array(*key, dtype=dtype))} | options


def packed(query=(4, 8, 192), key=None, dtype="bfloat16", **options):
    totals = {"actual_seq_lengths": [1, query[0]], "actual_seq_lengths_kv": [2, (key or query)[0]]}
    return call(query, key, dtype, input_layout="TND", **totals | options)


def int8(query=(2, 6, 4, 32), **options):
    return call(query, dtype="int8", **{"deq_scale1": 1.0, "quant_scale1": 1.0, "deq_scale2": 1.0} | options)


mask = functools.partial(array, dtype="bool")
floats = functools.partial(array, dtype="float32")
OFFSET = {"quant_scale2": 1.0, "quant_offset2": 1.0}
FEWER_KEYS = {"key": (2, 3, 4, 32), **OFFSET}

A2 = [
    (call(input_layout="SBH"), "input_layout must be one of"),
    (call(input_layout=["BSH"]), "but got ['BSH']"),
    (call((2, 6, 128)), "query must have 4 axes in layout BSND"),
    (call((2, 6, 128), input_layout="BSH"), "layout BSH needs num_heads"),
    (call((2, 6, 130), input_layout="BSH", num_heads=4), "must hold 4 equal heads"),
    (call(num_heads=8), "num_heads must equal the 4 heads of query"),
    (call(num_heads=0), "num_heads must be positive"),
    (call(key=(2, 6, 3, 32)), "num_key_value_heads must divide num_heads"),
    (call(num_key_value_heads=2), "num_key_value_heads must equal the 4 heads of key"),
    (call(key=(1, 6, 4, 32)), "key must have the batch size 2"),
    (call(key=(2, 6, 4, 16)), "the head size 32 of query"),
    (call(value=array(2, 6, 4, 16)), "value must have the shape of key"),
    (call(dtype="float32"), "query must be float16 or bfloat16 or int8"),
    (call(value=array(2, 6, 4, 32, dtype="bfloat16")), "value must be float16 like query"),
    (call((65537, 1, 1, 32)), "batch size may be at most 65536"),
    (call((129, 1, 1, 12)), "at most 128 unless a head is a multiple of 16 bytes"),
    (int8((129, 1, 1, 16)), "at most 128 unless a head is a multiple of 32 bytes"),
    (call((1, 1, 257, 16)), "at most 256 heads"),
    (call((1, 1, 1, 16), (1, 20971521, 1, 16)), "at most 20971520 tokens"),
    (call((1, 1, 1, 513)), "head size may be at most 512"),
    (call((1, 1, 255, 257)), "heads x head size must be less than 65535"),
    (call(scale=float("nan")), "scale must be finite"),
    (call(inner_precise=4), "inner_precise must be 0, 1, 2 or 3"),
    (call(sparse_mode=5), "sparse_mode must be 0, 1, 2, 3 or 4"),
    (call(sparse_mode=1), "sparse_mode 1 needs atten_mask"),
    (call(sparse_mode=2, atten_mask=mask(6, 6)), "the compressed 2048 x 2048 mask"),
    (call(sparse_mode=4, pre_tokens=1, next_tokens=-2), "must leave a band"),
    (call(atten_mask=floats(6, 6)), "atten_mask must be bool or int8 or uint8"),
    (call(atten_mask=mask(6, 5)), "atten_mask must have the shape"),
    (call(atten_mask=mask(2, 4, 6, 6)), "atten_mask must have the shape"),
    (call(pse_shift=array(2, 1, 6, 6)), "pse_shift must be [1 or 2, 4, 6 or more"),
    (call(pse_shift=array(2, 4, 5, 6)), "pse_shift must be [1 or 2, 4, 6 or more"),
    (call(dtype="bfloat16", pse_shift=array(2, 4, 6, 6)), "pse_shift must be bfloat16 where query is bfloat16"),
    (int8(pse_shift=array(2, 4, 6, 6, dtype="bfloat16")), "pse_shift must be float16 where query is int8"),
    (call((3, 6, 4, 32), actual_seq_lengths=[1, 1]), "must have 1 or at least 3 entries"),
    (call(actual_seq_lengths_kv=array(2, 1, dtype="int32")), "must have one axis"),
    (call(actual_seq_lengths=[7]), "actual_seq_lengths must lie between 0 and 6, got 7"),
    (call(actual_seq_lengths_kv=[1, -1]), "actual_seq_lengths_kv must lie between 0 and 6, got -1"),
    (packed((65537, 8, 192)), "at most 65536 tokens"),
    (packed((4, 4, 192)), "8, 16, 32, 64 or 128 heads"),
    (packed((4, 16, 192), (4, 8, 192)), "as many KV heads as heads"),
    (packed((4, 8, 128)), "head size 192 for query and key"),
    (packed(value=array(4, 8, 64, dtype="bfloat16")), "head size 128 or 192 for value"),
    (packed(dtype="float16"), "query must be bfloat16 in layout TND"),
    (packed(sparse_mode=2), "takes sparse_mode 0 or 3"),
    (packed(atten_mask=mask(4, 4)), "atten_mask must be None in layout TND with sparse_mode 0"),
    (packed(quant_scale2=1.0), "quant_scale2 must be None in layout TND"),
    (packed(pse_shift=array(1, 8, 4, 4, dtype="bfloat16")), "pse_shift must be None in layout TND"),
    (packed(actual_seq_lengths_kv=None), "layout TND needs actual_seq_lengths_kv"),
    (packed(actual_seq_lengths=[4]), "equally many lengths"),
    (packed(actual_seq_lengths=[5, 4]), "cannot be negative or fall, but 4 follows 5"),
    (packed(actual_seq_lengths=[1, 3]), "must end at the number of tokens"),
    (packed(key=(5, 8, 192), sparse_mode=3), "fewer queries than keys in each sequence, but sequence 1"),
    (int8(quant_scale1=None), "an int8 query needs quant_scale1"),
    (int8(deq_scale1=array(1)), "deq_scale1 must be float32 or uint64"),
    (int8(deq_scale2=floats(4)), "deq_scale2 must be one number"),
    (int8(deq_scale1=np.ones(1, np.uint64)), "needs jax_enable_x64"),
    (int8(quant_offset2=1.0), "quant_offset2 must be None without quant_scale2"),
    (call(deq_scale2=1.0), "deq_scale2 must be None unless query is int8"),
    (call(quant_scale2=array(1, dtype="bfloat16")), "quant_scale2 must be float32 where query is float16"),
    (call((1, 6, 65, 16), (1, 6, 1, 16)), "at most 64 heads for each KV head"),
    (call(quant_scale2=floats(32)), "must hold 1 number, or 128"),
    (call((2, 6, 4, 16), quant_scale2=floats(64)), "a per-channel quant_scale2 needs a head size"),
    (call(quant_scale2=floats(128), quant_offset2=floats(4, 32)), "quant_offset2 must have quant_scale2's shape"),
    (call(quant_scale2=1.0, quant_offset2=array(1)), "quant_offset2 must be float32 like quant_scale2"),
    (call(quant_scale2=1.0, sparse_mode=4, next_tokens=-1), "an int8 output in sparse_mode 4"),
    (call(atten_mask=mask(6, 6), next_tokens=-1, **OFFSET), "leave rows without a key"),
    (call(atten_mask=mask(6, 3), pre_tokens=2, **FEWER_KEYS), "leave rows without a key"),
    (call(sparse_mode=3, **FEWER_KEYS), "leave rows without a key"),
    (call(sparse_mode=4, next_tokens=2, **FEWER_KEYS), "leave rows without a key"),
]

INFERENCE_CARD = [
    (packed(), "input_layout must be BSH, BSND, BNSD or BNSD_BSND"),
    (call(dtype="bfloat16"), "query must be float16"),
    (call((129, 1, 32), input_layout="BSH", num_heads=1), "at most 128 on"),
    (call((129, 1, 1, 32)), "at most 128 on"),
    (call((1, 65536, 1, 32)), "at most 65535 tokens"),
    (call(key=(2, 6, 2, 32)), "as many KV heads as heads"),
    (call(pse_shift=array(2, 4, 6, 6)), "pse_shift must be None"),
    (call(quant_scale2=1.0), "quant_scale2 must be None"),
    (call(sparse_mode=2), "sparse_mode must be 0"),
    (call(pre_tokens=5), "pre_tokens must be 2147483647"),
    (call(next_tokens=5), "next_tokens must be 0 or 2147483647"),
    (call(atten_mask=mask(6, 6)), "a multiple of 128"),
    (call((1, 128, 1, 32), (1, 256, 1, 32), atten_mask=mask(128, 256)), "as many queries as keys"),
    (call((1, 128, 1, 32), atten_mask=array(128, 128, dtype="uint8")), "atten_mask must be bool on"),
]

AT_THE_LIMITS = [
    call((65536, 1, 1, 8)),
    call((128, 1, 1, 12)),
    call((1, 6, 64, 16), (1, 6, 1, 16)),
    call((1, 256, 1, 512), input_layout="BNSD"),
    call((1, 20971520, 1, 16)),
    packed((65536, 128, 192)),
    call(sparse_mode=2, **FEWER_KEYS),
    call(sparse_mode=4, next_tokens=3, **FEWER_KEYS),
    call(atten_mask=mask(6, 3), pre_tokens=3, **FEWER_KEYS),
]


def trace(arguments):
    shapes = {name: value for name, value in arguments.items() if isinstance(value, jax.ShapeDtypeStruct)}
    return jax.eval_shape(lambda arrays: prompt_flash_attention(**arguments | arrays), shapes)


@pytest.mark.parametrize(
    ("chip", "arguments", "constraint"),
    [
        pytest.param(chip, *case, id=f"{chip}: {case[1]}")
        for chip, cases in {
            "Ascend910B3": A2,
            "Ascend310P3": INFERENCE_CARD,
            "Ascend950PR_9599": [(call(), "runs on Atlas A2, Atlas A3 and Atlas inference cards")],
            "Ascend910ProB": [(call(), "but got Ascend910ProB")],
        }.items()
        for case in cases
    ],
)
def test_broken_constraint(ascend_stand_in, chip, arguments, constraint):
    with ascend_stand_in.chip(chip), pytest.raises(ValueError) as raised:
        trace(arguments)
    assert constraint in str(raised.value)


@pytest.mark.parametrize("arguments", AT_THE_LIMITS)
def test_limits_are_inclusive(ascend_stand_in, arguments):
    with ascend_stand_in.chip("Ascend910_9391"):
        assert trace(arguments).shape == arguments["query"].shape


@pytest.mark.parametrize(
    "options", [{"sparse_mode": 2.0}, {"scale": "1"}, {"actual_seq_lengths": [1.5]}, {"actual_seq_lengths": floats(2)}]
)
def test_wrong_types_name_the_argument(ascend_stand_in, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        trace(call(**options))
