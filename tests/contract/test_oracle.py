"""The oracle's gradients are right, and the accuracy rule is tight enough to notice small mistakes."""

import numpy as np
import pytest

from contract import oracle
from contract.calls import BF16, FP32, bias, dense, mask
from contract.checking import Expected


def test_gradients_match_finite_differences():
    options = {"bias": bias("1nts"), "mask": mask("b1ts"), "scale": np.array(0.4, FP32), "return_residual": True}
    call = dense(5, 7, d=3, dv=2, dtype=FP32, is_causal=True, softcap=2.0, alibi_slopes=True, sinks=True, **options)
    rng = np.random.default_rng(0)
    geometry, keep = oracle.dense_geometry(call.arguments), 2.0 * rng.integers(2, size=(2, 4, 5, 7))
    gradients = oracle.Attention(call.arguments, geometry, keep).results(call.wanted, call.d_out, call.d_lse)

    def loss(name, step):
        results = oracle.Attention(call.arguments | {name: call.arguments[name] + step}, geometry, keep).results()
        return np.sum(results["out"] * call.d_out) + np.sum(results["lse"] * call.d_lse)

    assert len(call.wanted) == 6
    for name in call.wanted:
        step = 1e-6 * rng.standard_normal(call.arguments[name].shape or 1).reshape(call.arguments[name].shape)
        change = (loss(name, step) - loss(name, -step)) / 2
        np.testing.assert_allclose(np.sum(gradients[f"d_{name}"] * step), change, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(("dtype", "by_norm"), [(BF16, False), (FP32, False), (FP32, True)])
def test_rule_notices_one_key_too_few(dtype, by_norm):
    right, wrong = (
        Expected(dense(400, batch=(1,), dtype=dtype, local_window_size=(left, 0), sinks=True, return_residual=True))
        for left in (300, 299)
    )
    for name in ("out", "lse", "d_query", "d_key", "d_value"):
        stored = FP32 if name == "lse" else dtype
        assert right.fault(name, right.plain[name].astype(stored), by_norm) is None
        assert f"{name}[" in right.fault(name, wrong.exact[name].astype(stored), by_norm)


@pytest.mark.parametrize("name", ["d_sinks", "d_scale"])
def test_rule_notices_a_missing_batch_entry(name):
    call = dense(270, is_causal=True, sinks=True, scale=np.array(0.125, FP32))
    expected = Expected(call)
    call.d_out[1] = 0
    assert expected.fault(name, np.asarray(Expected(call).exact[name], FP32), by_norm=False)
