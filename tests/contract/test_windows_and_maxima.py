"""Traced windows and `return_max_logit`, together, down each path of the kernels."""

import numpy as np
import pytest

from contract import support
from contract.calls import BF16, FP16, FP32, bias, dense, segments
from contract.cases import CAUSAL, DECODE, INT_MAX, attention, everything, lengths, packed, pages
from contract.checking import Expected, check
from contract.running import run
from contract.steps import step


def both(left, right=None):
    sides = tuple(None if side is None else np.array(side, np.int32) for side in (left, right))
    return {"local_window_size": sides, "return_max_logit": True}


# Gaussian scores drift too little for a kernel to raise its pivot, which must not be taken for the maximum.
CASES = {
    "gemma": attention(421, heads=(4, 2), d=128, batch=(1,), **CAUSAL, **both(130), softcap=3.0),
    "sinks_above_the_scores": attention(300, heads=(8, 1), **CAUSAL, **both(INT_MAX), sinks=[9.0] * 8, wanted=()),
    "two_sides": attention(300, 450, dtype=FP16, **both(70, 0), query_offset=[100, -40], return_residual=True),
    "right_side_alone": attention(261, 291, dtype=FP32, **both(None, 65)),
    "short": attention(50, d=32, **both(5, 9), bias=bias("1nts", BF16)),
    "everything": everything(270, 333, **both(170, 40)),
    "segments": attention(400, **CAUSAL, **both(90), segment_ids=segments(3, padded=True)),
    "no_key": attention(150, 210, **both(0, 0), **lengths([150, 70], [0, 60]), sinks=True, wanted=()),
    "varlen": packed([0, 150, 150, 190, 420], [0, 300, 340, 340, 471], tail=9, **both(77, 3), align="bottom_right"),
    "decode": attention(2, 3000, (8, 2), **DECODE, **both(2000), key_value_seq_lengths=[2900, 70], sinks=True),
    "paged": pages(3, [1100, 0, 17], 16, heads=(8, 2), d=128, **both(700)),
}
ESSENTIAL = ("segments",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.essential] * (name in ESSENTIAL)) for name in CASES]
)
def test_matches_the_oracle(implementation, name):
    check(CASES[name](), implementation)


def test_a_nan_score_shows_in_its_head_alone(implementation):
    call = dense(150, wanted=(), return_max_logit=True)
    if support.refused(implementation, call):
        pytest.skip("it is refused by design")
    call.arguments["key"][1, 140, 0, 0] = np.nan
    assert np.isnan(run(call, implementation)["max_logit"]).tolist() == [[False] * 4, [True, True, False, False]]


def test_a_static_window_and_a_huge_score(implementation):
    call = dense(300, heads=(8, 1), local_window_size=(127, 0), wanted=(), return_max_logit=True)
    call.arguments["query"][0, 200] *= BF16.type(2**30)
    check(call, implementation)


@pytest.mark.parametrize("implementation", ["cpu", "cuda", "cuda_sm80"], indirect=True)
def test_a_ragged_batch_of_draft_trees(implementation):
    served = step([(7, 90), (1, 200), (40, 41)], draft_width=8, local_window_size=(2, 0))
    served.call.arguments.update(both(2))
    served.dense.arguments["return_max_logit"] = True
    Expected(served.dense).judge(run(served.call, implementation), implementation)
