"""Heads above 256, whose sums are made in two slices, against the oracle in both families."""

import jax
import numpy as np
import pytest
from contract import functions
from contract.calls import BF16, FP16, FP32, bias, mask, normal, segments
from contract.cases import CAUSAL, DECODE, WITH_LSE, attention, everything, lengths, packed, pages, traced
from contract.checking import check

import jaxflash

# fmt: off
CASES = {
    "gemma": attention(421, heads=(8, 2), batch=(1,), d=512, **CAUSAL, sinks=True, **WITH_LSE),
    "many_rounds": attention(200, heads=(6, 6), batch=(7,), d=512, **CAUSAL),
    "shared_keys": attention(700, heads=(7, 1), batch=(1,), d=512, **CAUSAL, reproducible=True),
    "lengths": attention(150, 210, batch=(3,), d=512, dtype=FP16, **lengths([150, 0, 77], [131, 9, 0])),
    "everything": everything(150, 210, d=512),
    "overlapping_slices": attention(150, d=264, dv=320, local_window_size=(70, 9)),
    "overhanging_slices": attention(150, d=456, dv=392, **CAUSAL, softcap=30.0),
    "narrow_values": attention(150, d=512, dv=72, mask=mask("b1ts", 0.5, 64), scale=traced(0.05)),
    "narrow_keys": attention(150, d=40, dv=509, dropout_rate=0.2, segment_ids=segments(3)),
    "bias_in_order": attention(150, d=384, bias=bias("1nts", BF16), reproducible=True),
    "packed": packed([0, 0, 131, 132, 255], tail=21, d=512, **CAUSAL),
    "max_logit": attention(150, d=512, **CAUSAL, return_max_logit=True),
    "float32": attention(100, 130, d=512, dtype=FP32, **CAUSAL),
    "decode": attention(1, 1500, (8, 2), d=512, **DECODE, key_value_seq_lengths=[1500, 301], sinks=True),
    "paged": pages(40, [700, 0, 77], 16, heads=(8, 2), d=512, **WITH_LSE),
}
# fmt: on

pytestmark = pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.memcheck] * name.endswith(("lengths", "slices"))) for name in CASES],
)
def test_matches_the_oracle(implementation, name):
    check(CASES[name](), implementation)


@pytest.mark.parametrize("adds", [True, False])
def test_a_table_s_gradient_counts_each_score_once(implementation, adds):
    def make(table):
        def score_mod(s, b, h, q, k):
            return (s if adds else jax.nn.silu(s)) + table[h, (k - q) % 11]

        return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: q // 128 >= k // 128}

    functions.check(implementation, make, functions.inputs(200, 200, size=512, dtype=FP16), functions.normal(3, 4, 11))


@pytest.mark.parametrize("direction", [1, -1])
def test_both_slices_follow_a_rising_maximum(implementation, direction):
    call = attention(100, 900, heads=(2, 1), d=512, dtype=FP16)()
    call.arguments["query"][..., 0] = 16
    call.arguments["key"][..., 0] = np.linspace(-80, 80, 900)[::direction, None]
    check(call, implementation)


@pytest.mark.parametrize("size", [320, 512])
def test_a_full_card_gives_the_same_bits_every_time(implementation, size):
    rng = np.random.default_rng(0)
    arrays = jax.device_put([normal(rng, (2, 2048, heads, size), BF16) for heads in (8, 2, 2)])

    def attend(*arrays):
        return jaxflash.attention(*arrays, is_causal=True, reproducible=True, implementation=implementation)

    @jax.jit
    def both_passes(*arrays):
        out, pullback = jax.vjp(attend, *arrays)
        return out, *pullback(arrays[0])

    first = jax.device_get(both_passes(*arrays))
    for _ in range(4):
        for again, expected in zip(jax.device_get(both_passes(*arrays)), first, strict=True):
            assert again.tobytes() == expected.tobytes()
