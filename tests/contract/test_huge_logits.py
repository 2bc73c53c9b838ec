"""Logits of a diverging run. Results must be those of plain attention, with no Inf and no lost weight of our making."""

import numpy as np
import pytest

from contract import support
from contract.calls import BF16, FP16, FP32, bias, dense
from contract.checking import Expected, servable_part
from contract.running import run

pytestmark = pytest.mark.optimized

SHAPES = {
    "plain": {},
    "plain_128": {"d": 128},
    "causal_256": {"d": 256, "is_causal": True},
    "traced_scale": {"scale": np.array(0.11, FP32)},
    "negative_scale": {"scale": -0.13},
    "alibi": {"alibi_slopes": True, "is_causal": True},
    "bias": {"bias": bias("1nts"), "d": 128},
    "sinks": {"sinks": True, "is_causal": True, "scale": 0.11},
    "narrow_window": {"heads": (8, 1), "is_causal": True, "local_window_size": (31, 0), "scale": 0.11},
    "reproducible": {"reproducible": True, "d": 128},
    "decoding": {"t": 2, "heads": (8, 2), "d": 128},
}
EMULATED_SHAPES = ("plain", "plain_128", "sinks")  # each compilation there takes seconds


def _call(implementation, dtype, shape):
    if support.is_emulated(implementation) and shape not in EMULATED_SHAPES:
        pytest.skip("this shape picks another path in the native kernels only")
    tokens = 1100 if support.runs_on_gpu(implementation) else 64 if support.is_emulated(implementation) else 150
    options = {"t": tokens, "s": tokens, "heads": (2, 1), "batch": (1,)} | SHAPES[shape]
    return dense(**options, dtype=dtype, wanted=("query", "key", "value"))


def _scale(call):
    return float(call.arguments.get("scale", call.arguments["query"].shape[-1] ** -0.5))


def _check(call, implementation):
    """The output and dV by the accuracy rule. dQ and dK are sums that cancel, times huge numbers: they are finite."""
    if (call := servable_part(call, implementation)) is None:
        return
    results = run(call, implementation)
    with np.errstate(over="ignore"):
        expected = Expected(call)
    faults = [expected.fault_of(implementation, name, results[name]) for name in ("out", "d_value")]
    faults += [f"{name} is not finite" for name in results if not np.isfinite(results[name].astype(FP32)).all()]
    assert not any(faults), " | ".join(filter(None, faults))


def _with_equal_logits(call, logit, rows=slice(None)):
    """Gives these rows that logit for every key. The other rows' logits stay ordinary."""
    query, key = call.arguments["query"], call.arguments["key"]
    query[:, rows] = 0
    query[:, rows, :, :4], key[..., :4] = logit / _scale(call) / 2**17, 2.0**15
    ordinary = np.ones(query.shape[1], bool)
    ordinary[rows] = False
    query[:, ordinary, :, :4] = 0
    # Small enough that dQ and dK, which these huge inputs multiply, fit in float16.
    call.d_out[:] = call.d_out / 256
    return call


def _with_one_winner(call, logit, rows=slice(None)):
    """Gives these rows logits up to that size, so far apart that one key takes all the weight."""
    query, key = call.arguments["query"], call.arguments["key"]
    size = np.sqrt(logit / abs(_scale(call)) / 2)
    # Two columns spell each key's rank in digits that any dtype holds, so no two scores are within rounding.
    rank = np.random.default_rng(0).permutation(key.shape[1])[:, None]
    query[..., :2] = key[..., :2] = 0
    unit = 2.0 ** np.floor(np.log2(size))
    key[..., 0], key[..., 1] = unit * (rank // 64 + 46) / 64, unit * (rank % 64) / 4096
    factors = np.random.default_rng(1).uniform(0.5, 1, query[:, rows, :, :1].shape)
    query[:, rows, :, :2] = (
        np.sign(_scale(call)) * factors * min(2 * size**2 / unit, 6e4 if call.dtype == FP16 else 1e30)
    )
    call.d_out[:] = call.d_out / 256
    return call


@pytest.mark.parametrize(
    ("dtype", "logit"),
    [(FP32, 1e7), (FP32, 1e8), (FP32, -1e9), (BF16, 1e8), (FP16, -7e8)],
    ids=str,
)
def test_equal_logits_share_the_weight(implementation, dtype, logit):
    _check(_with_equal_logits(_call(implementation, dtype, "plain"), logit), implementation)


# ALiBi and a bias would part equal logits by less than their rounding, which the exact oracle does not model.
@pytest.mark.parametrize("shape", [name for name in SHAPES if name not in ("plain", "alibi", "bias")])
def test_equal_logits_among_ordinary_rows(implementation, shape):
    _check(_with_equal_logits(_call(implementation, BF16, shape), 1e8, slice(None, None, 3)), implementation)


@pytest.mark.parametrize(
    ("dtype", "logit"), [(FP16, 7e8), pytest.param(BF16, 1e10, marks=pytest.mark.essential), (FP32, 1e10)], ids=str
)
def test_the_largest_logit_takes_all_the_weight(implementation, dtype, logit):
    _check(_with_one_winner(_call(implementation, dtype, "plain_128"), logit), implementation)


@pytest.mark.parametrize("shape", [name for name in SHAPES if name != "plain_128"])
def test_one_winner_among_ordinary_rows(implementation, shape):
    _check(_with_one_winner(_call(implementation, BF16, shape), 1e10, slice(None, None, 3)), implementation)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_huge_gaussian_logits(implementation, dtype):
    """Every column counts, so the passes agree only if they sum a product in the same order."""
    call = _call(implementation, dtype, "plain_128")
    for name in ("query", "key"):
        call.arguments[name] *= dtype.type(2**16)
    _check(call, implementation)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_a_sink_that_takes_nearly_all_the_weight(implementation, dtype):
    call = dense(1, 300, sinks=[60.0, 20.0, 12.0, 0.0], dtype=dtype)
    results = run(call, implementation)
    Expected(call).judge(results, implementation)
