"""Which operator, sparse mode and mask each kind of `attention` call gets, and that the result is the oracle's."""

import jax
import numpy as np
import pytest
from contract.calls import BF16, FP16, FP32, bias, dense, mask, segments
from contract.cases import CAUSAL, lengths
from contract.checking import check
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash.backends.ascend import pairs
from jaxflash.backends.ascend.operators import PROMPT, SCORE, SCORE_GRAD, SCORE_GRAD_V2, SCORE_V2, SCORE_V3

pytestmark = pytest.mark.usefixtures("ascend_stand_in", "on_the_host")

DECODE = {"is_causal": True, "align": "bottom_right"}
NO_MASK, DENSE = (0, "none"), (0, "dense")
TOP_LEFT, BOTTOM_RIGHT, BAND = ((mode, "compressed") for mode in (2, 3, 4))


def small(t=9, s=14, wanted=(), d=16, **options):
    return dense(t, s, d=d, wanted=wanted, **options)


# fmt: off
INFERENCE = {
    "full": ({}, NO_MASK),
    "window that hides nothing": ({"local_window_size": 20}, NO_MASK),
    "causal": (CAUSAL | {"dtype": FP16}, TOP_LEFT),
    "bottom-right": (DECODE, BOTTOM_RIGHT),
    "bottom-right with empty rows": (DECODE | {"t": 20}, BOTTOM_RIGHT),
    "top-left window": ({"local_window_size": (2, 1)}, BAND),
    "window with empty rows": ({"t": 30, "local_window_size": (2, None)}, BAND),
    "negative offset": (CAUSAL | {"query_offset": -3}, BAND),
    "window beyond the keys": ({"local_window_size": 2, "query_offset": 40}, DENSE),
    "unequal head sizes": (CAUSAL | {"d": 24, "dv": 5, "batch": (2, 2)}, TOP_LEFT),
    "heads of 512": (CAUSAL | {"d": 512}, TOP_LEFT),
    "lengths": (lengths([9, 4], [0, 11]), NO_MASK),
    "causal with lengths": (CAUSAL | lengths([9, 4], [3, 99]), TOP_LEFT),
    "decode": (DECODE | lengths([2, 9], [14, 5]), BOTTOM_RIGHT),
    "decode in a window": (DECODE | {"local_window_size": 3, "key_value_seq_lengths": [14, 10]}, BAND),
    "traced offsets": (CAUSAL | {"query_offset": [5, -2]}, BOTTOM_RIGHT),
    "traced offsets beyond the keys": (CAUSAL | {"query_offset": [8, -2]}, DENSE),
    "mask": ({"mask": mask("b1ts", 0.2)}, DENSE),
    "causal with a bias": (CAUSAL | {"bias": bias("n1s", BF16, hidden=0.4)}, TOP_LEFT),
    "float16 bias with lengths": ({"dtype": FP16, "bias": bias("bnts", FP16, hidden=0.5)} | lengths([9, 4], [2, 11]),
                                  NO_MASK),
}

GRADIENTS = {"wanted": ("query", "key", "value")}
TRAINING = {
    "L": (CAUSAL | {"return_residual": True}, SCORE, TOP_LEFT),
    "sinks": (CAUSAL | {"sinks": "bn", "return_residual": True}, SCORE_V3, TOP_LEFT),
    "sinks beside empty rows": (DECODE | {"t": 20, "sinks": True}, SCORE, BOTTOM_RIGHT),
    "float32": ({"dtype": FP32}, SCORE, NO_MASK),
    "Falcon's heads": (CAUSAL | {"heads": (71, 1), "batch": (1,)}, SCORE, TOP_LEFT),
    "a mask for each head": ({"mask": mask("nts")}, SCORE, DENSE),
    "a wider bias": (CAUSAL | {"bias": bias("ts", hidden=0.4)}, SCORE_V2, TOP_LEFT),
    "a bias for all queries": (CAUSAL | GRADIENTS | {"bias": bias("n1s", BF16, hidden=0.4)}, SCORE_GRAD_V2, TOP_LEFT),
    "a float16 bias": (CAUSAL | GRADIENTS | {"dtype": FP16, "bias": bias("nts", FP16, hidden=0.4)},
                       SCORE_GRAD_V2, DENSE),
    "ALiBi": (CAUSAL | GRADIENTS | {"s": 9, "alibi_slopes": [0.5, 1, 2, 3], "query_offset": -2}, SCORE_GRAD_V2, BAND),
    "ALiBi ahead": ({"s": 9, "alibi_slopes": "bn", "query_offset": 3, "return_residual": True}, SCORE_V2, NO_MASK),
    "ALiBi over more keys": (DECODE | {"alibi_slopes": True}, SCORE_V2, BOTTOM_RIGHT),
    "dropout": (CAUSAL | GRADIENTS | {"dropout_rate": 0.4, "return_residual": True}, SCORE_GRAD, TOP_LEFT),
    "heads of 512 and L": (GRADIENTS | {"d": 512, "return_residual": True}, SCORE_GRAD, NO_MASK),
    "gradients in a window": (GRADIENTS | {"t": 30, "local_window_size": (3, 1)}, SCORE_GRAD, BAND),
    "gradients in a window of one key": (GRADIENTS | {"local_window_size": 0, "sinks": True}, SCORE_GRAD, DENSE),
}
EVERYTHING = {
    "wanted": ("query", "key", "value", "sinks", "scale"), "return_residual": True, "dv": 20, "sinks": "bn",
    "local_window_size": (6, 2), "align": "bottom_right", "query_offset": [1, -2], "mask": mask("b1ts", 0.9),
    "segment_ids": segments(2, pair=True, padded=True), "bias": bias("bnts", hidden=0.1), "alibi_slopes": "bn",
    "scale": np.array(-0.3, np.float32), "dropout_rate": 0.2, **lengths([9, 7], [12, 14]),
}
# fmt: on


@pytest.mark.parametrize("name", INFERENCE)
def test_inference(ascend_stand_in, name):
    options, sparsity = INFERENCE[name]
    check(small(**options), "ascend")
    assert ascend_stand_in.ran() == (PROMPT, sparsity)


@pytest.mark.parametrize("name", TRAINING)
def test_training_pair(ascend_stand_in, name):
    options, *expected = TRAINING[name]
    check(small(**options), "ascend")
    assert ascend_stand_in.ran() == tuple(expected)


def test_every_option_in_strips_of_queries(ascend_stand_in, monkeypatch):
    monkeypatch.setattr(pairs, "STRIP_PAIRS", 1)
    monkeypatch.setattr(pairs, "LEAST_STRIP_QUERIES", 4)
    with ascend_stand_in.counting() as counted:
        check(small(**EVERYTHING), "ascend")
    assert counted[SCORE_V2] == counted[SCORE_GRAD_V2] == 3


def test_a_float16_bias_hides_a_key_whatever_its_score():
    call = small(dtype=FP16, bias=bias("11ts", FP16, hidden=0.5), scale=1e5, return_residual=True)
    check(call, "ascend")


@pytest.mark.parametrize("return_residual", [False, True])
def test_the_lowest_bias_does_not_hide_a_row(return_residual):
    call = small(bias=bias("11ts", BF16), return_residual=return_residual)
    call.arguments["bias"][..., 3, :] = jax.numpy.finfo(BF16).min
    assert check(call, "ascend")["out"][:, 3].any()


def _explain(shape=(1, 128, 2, 64), dtype=FP16, **options):
    array = jax.ShapeDtypeStruct(shape, dtype)
    return jaxflash.explain(array, array, array, implementation="ascend", **options)


def test_batches_beyond_the_inference_operator_go_to_the_other():
    assert _explain((65536, 1, 1, 64)).kernel == PROMPT
    assert _explain((65537, 1, 1, 64)).kernel == SCORE


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"softcap": 5.0}, "softcap"),
        ({"shape": (1, 4, 257, 16)}, "at most 256 heads, but got 257"),
        ({"shape": (1, 2**20 + 1, 1, 16), "return_residual": True}, "at most 1048576 tokens"),
    ],
)
def test_refusals_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        _explain(**options)


def test_the_bias_has_no_gradient(ascend_stand_in):
    def loss(array):
        return jaxflash.attention(array, array, array, array, implementation="ascend").sum()

    with ascend_stand_in.counting() as counted, pytest.raises(ValueError, match="gradient for the bias"):
        jax.grad(loss)(np.ones((1, 4, 4, 4), FP32))
    assert not counted


def test_reproducible_gradients_are_deterministic_and_no_others(ascend_stand_in):
    for options in ({"reproducible": True}, {}, {"reproducible": True, "key_value_seq_lengths": [3, 14]}):
        check(small(**GRADIENTS, **options), "ascend")
        assert ascend_stand_in.last_call()["deterministic"] == bool(options)


def test_inference_cards_take_a_dense_mask_or_refuse(ascend_stand_in):
    with ascend_stand_in.chip("Ascend310P3"):
        out = check(small(128, 128, heads=(1, 1), batch=(1,), dtype=FP16, query_offset=-5, **CAUSAL), "ascend")["out"]
        assert ascend_stand_in.ran() == (PROMPT, DENSE) and not out[:, :5].any()
        with pytest.raises(ValueError, match=r"multiple of 128.*runs on Atlas A2, Atlas A3 and Ascend 950"):
            _explain((1, 100, 2, 64), **CAUSAL)


def test_ascend_950_infers_with_the_training_operator(ascend_stand_in):
    with ascend_stand_in.chip("Ascend950PR_9599"):
        check(small(t=5, sinks=True, **CAUSAL), "ascend")
        with pytest.raises(ValueError, match="dropout_rate needs it to follow the caller's bits"):
            _explain(dropout_rate=0.1, dropout_rng=np.zeros(2, np.uint32))
    assert ascend_stand_in.ran() == (SCORE, TOP_LEFT)


def test_shard_map_over_host_devices_uses_each_npu(ascend_stand_in):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "batch")

    def mapped(*, query, key, value, **options):
        def attend(*arrays):
            return jaxflash.attention(*arrays, **options)

        return jax.shard_map(attend, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))(query, key, value)

    with ascend_stand_in.counting() as counted:
        check(small(wanted=None, **CAUSAL), "ascend", mapped)
    assert counted["launches_on_0"] == counted["launches_on_1"] == 2
