"""Tangents, and products with the Hessian, match the float64 oracle."""

import functools

import jax
import numpy as np
import pytest

from contract import oracle, support
from contract.calls import FP16, FP32, bias, dense, mask, segments, varlen
from contract.directions import Moving, check_tangents, draw_direction, geometry_of, tangent_program
from contract.running import traced_inputs

LENGTHS = {"query_seq_lengths": [150, 61], "key_value_seq_lengths": [97, 200]}
EVERY_OPTION = {"sinks": True, "softcap": 3.0, "alibi_slopes": True, "return_residual": True, "is_causal": True}

# Each has the call, and the arguments that move if not all do.
CASES = {
    "causal": (lambda: dense(300, is_causal=True, return_residual=True), None),
    "every option": (
        lambda: dense(
            150, 200, d=24, dv=40, dtype=FP32, bias=bias("bnts", hidden=0.1), mask=mask("b1ts"), dropout_rate=0.2,
            scale=np.array(0.2, FP32), align="bottom_right", **LENGTHS, **EVERY_OPTION,
        ),
        None,
    ),
    "wide heads": (lambda: dense(333, 520, heads=(3, 3), d=128, dtype=FP16), None),
    "wide causal groups": (lambda: dense(700, heads=(6, 2), d=128, batch=(1,), is_causal=True), None),
    "reproducible": (lambda: dense(1100, heads=(4, 1), batch=(1,), reproducible=True), None),
    "odd head sizes": (lambda: dense(70, 130, heads=(7, 1), d=20, dv=72), None),
    "cross-attention": (lambda: dense(200, 77, d=128, wanted=("query",)), ["query"]),
    "moving keys": (lambda: dense(130, wanted=("key",), is_causal=True), ["key"]),
    "moving values": (lambda: dense(130, wanted=("query", "value"), return_residual=True), ["value"]),
    "huge logits": (lambda: dense(130, scale=256.0, is_causal=True), ["value"]),
    "padding": (lambda: dense(150, 200, is_causal=True, align="bottom_right", return_residual=True, **LENGTHS), None),
    "window and sinks": (lambda: dense(400, local_window_size=(70, 5), sinks=True), ["query", "key", "value"]),
    "moving sinks": (lambda: dense(90, sinks=True, return_residual=True, query_seq_lengths=[90, 31]), None),
    "moving bias": (lambda: dense(136, d=128, bias=bias("1nts", hidden=0.1), is_causal=True), None),
    "fixed bias": (lambda: dense(136, d=128, bias=bias("b1ts"), alibi_slopes=True), ["query", "key", "value"]),
    "16-bit options": (
        lambda: dense(150, 200, dropout_rate=0.2, scale=np.array(0.2, FP32), **LENGTHS, **EVERY_OPTION), None
    ),
    "mask": (lambda: dense(260, d=128, mask=mask("b1ts", 0.5, 64)), None),
    "segments": (lambda: dense(300, segment_ids=segments(4, shuffled=True, padded=True)), None),
    "packed": (lambda: varlen([0, 100, 100, 390], [0, 7, 90, 300], tail=9, d=128, is_causal=True), None),
    "one query": (lambda: dense(1, 300, heads=(8, 2)), None),
    "many tiles": (lambda: dense(300, heads=(24, 24), batch=(3,), d=16, is_causal=True), None),
    "head size 256": (lambda: dense(140, d=256, is_causal=True), None),
}  # fmt: skip
QUICK = ("causal", "every option")
LARGE = ("wide heads", "wide causal groups", "reproducible", "mask", "many tiles", "head size 256")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_tangents(implementation, name):
    if name in LARGE and not support.runs_on_gpu(implementation):
        pytest.skip("it is too large for a CPU's time")
    if implementation not in ("cpu", "cuda") and name not in QUICK:
        pytest.skip("it has no kernel for derivatives, so the blockwise code serves, as it does for the CPU's Hessian")
    build, moving = CASES[name]
    if support.refused(implementation, call := build()):
        pytest.skip("it refuses the call itself")
    check_tangents(call, implementation, moving)


@pytest.mark.parametrize("implementation", ["cpu", "cuda"], indirect=True)
def test_blockwise_derivatives_do_not_take_a_kernel_s_huge_l(implementation):
    """Each row has one weight of 1, which does not move. All that is left is the rounding of the scores' tangents."""
    call = dense(40, dtype=FP32, scale=1e6, wanted=("value",))
    direction = draw_direction(call, ["query"])
    t_scores = 1e6 * np.einsum("btnd,bskd->btnsk", direction["query"], call.arguments["key"])
    tangents = jax.jit(tangent_program(call, implementation))(traced_inputs(call), direction)
    assert np.abs(tangents["d_value"]).max() < 1e-4 * np.abs(t_scores).max()


def test_the_oracle_s_tangents_are_differences_of_its_results():
    call = dense(9, 12, d=5, dtype=np.float64, bias=bias("1nts", np.float64), scale=np.array(0.4), **EVERY_OPTION)
    call = type(call)(call.function, call.arguments, ("query", "key", "value"), call.d_out, call.d_lse)
    direction, step = draw_direction(call), 1e-6
    attention = functools.partial(Moving, geometry=geometry_of(call), keep=np.arange(12) % 3 * 0.7)

    def results(distance):
        moved = {name: call.arguments[name] + distance * tangent.astype(float) for name, tangent in direction.items()}
        return oracle.Attention.results(attention(call.arguments | moved), call.wanted, call.d_out, call.d_lse)

    after, before = results(step), results(-step)
    for name, tangent in attention(call.arguments).tangents(direction, call).items():
        np.testing.assert_allclose(tangent, (after[name] - before[name]) / (2 * step), atol=1e-7, err_msg=name)
