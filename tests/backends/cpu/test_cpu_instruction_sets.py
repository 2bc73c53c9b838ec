"""Every instruction set that this processor has. The shared suite reaches only the fastest."""

import dataclasses
import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from contract.calls import BF16, FP16, FP32, dense, paged
from contract.cases import everything
from contract.checking import Expected, check_wide_heads_round_little
from contract.directions import check_tangents
from contract.running import run
from contract.steps import E4M3, E5M2, INT8

import jaxflash
from jaxflash.backends import cpu

pytestmark = pytest.mark.usefixtures("on_the_host")

CALLS = {
    "everything": everything(90, 150, d=40, dv=19, dtype=FP16),
    "everything_float32": everything(70, 130, d=136, dv=80, dtype=FP32),
    "few_rows": lambda: dense(3, 200, (6, 2), d=21, dtype=FP32, key_value_seq_lengths=[200, 67], softcap=50.0),
    "heads_of_512": lambda: dense(70, 130, (2, 1), d=512, dv=500, batch=(1,), is_causal=True, return_max_logit=True),
    "paged": lambda: paged(2, [150, 3], 7, d=32, sinks=True, return_residual=True),
}


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request, monkeypatch):
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("JAXFLASH_CPU_ISA", request.param)
    jax.clear_caches()  # the variable is read while lowering
    yield request.param
    jax.clear_caches()


@functools.cache
def expected(name):
    return Expected(CALLS[name]())


@pytest.mark.parametrize("name", CALLS)
def test_matches_the_oracle(instruction_set, name):
    expected(name).judge(run(expected(name).call, "cpu"), "cpu")


@pytest.mark.slow
def test_tangents_match_the_oracle(instruction_set):
    check_tangents(dataclasses.replace(CALLS["everything"](), wanted=()), "cpu")


def test_wide_heads_round_little(instruction_set):
    check_wide_heads_round_little("cpu")


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_converts_every_number_exactly(instruction_set, dtype):
    """Equal scores give the mean of four values: each number, and each quarter of the way to the next one."""
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    next_counts = np.arange(4)[:, None] < np.arange(4)[:, None, None]  # [batch, key, 1]
    values = np.where(next_counts, np.roll(numbers, -1), numbers).reshape(4, 4, 256, 256)
    zeros = np.zeros((4, 4, 256, 1), dtype)
    out = np.asarray(jaxflash.attention(zeros[:, :1], zeros, values, implementation="cpu"))[:, 0]

    with np.errstate(invalid="ignore", over="ignore"):
        mean = values.astype(np.float32).mean(1)
    is_flushed = np.abs(mean) < 2 * ml_dtypes.finfo(FP32).smallest_normal  # by XLA, which bfloat16 can notice
    np.testing.assert_array_equal(out.astype(FP32)[~is_flushed], mean.astype(dtype).astype(FP32)[~is_flushed])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
def test_widens_every_8_bit_number_exactly(instruction_set, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 2, 128)
    out = jaxflash.attention(np.zeros((1, 2, 1), FP32), np.zeros((1, 2, 1), dtype), values, implementation="cpu")
    np.testing.assert_array_equal(out, values.astype(FP32))


def test_explain_names_the_instruction_set(instruction_set):
    x = np.zeros((4, 1, 8), FP32)
    assert jaxflash.explain(x, x, x, implementation="cpu").kernel == instruction_set


@pytest.mark.parametrize(
    ("variable", "text"),
    [("JAXFLASH_CPU_ISA", "sse9"), *[("JAXFLASH_CPU_THREADS", text) for text in ("0", "-2", "many", "99999")]],
)
def test_a_bad_setting_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable} is '{text}'"):
        run(dense(3, d=5, wanted=()), "cpu")
