"""Calls whose work is divided on the device, beyond the ragged batches of the shared suite. They need an NVIDIA GPU."""

import numpy as np
import pytest
from contract.calls import FP16, dense, mask, paged, segments
from contract.checking import Expected, check
from contract.running import run
from contract.steps import E4M3, INT8, step

from jaxflash.masks import chunks

pytestmark = pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)

CHUNK = {"is_causal": True, "align": "bottom_right", "return_residual": True}

CALLS = {
    "chunk_over_a_long_cache": lambda: dense(64, 5000, (8, 2), d=128, batch=(1,), wanted=(), **CHUNK, sinks=True),
    "chunks_with_lengths_and_gradients": lambda: dense(
        90, 2500, (2, 1), **CHUNK, key_value_seq_lengths=[2500, 40], query_seq_lengths=[90, 17]
    ),
    "splits_that_the_mask_empties": lambda: dense(20, 4000, (4, 2), batch=(1,), wanted=(), mask=mask("bn1s", 0.2, 300)),
    "splits_of_segments": lambda: dense(100, 3000, (3, 1), wanted=(), segment_ids=segments(3, pair=True)),
    "paged_prefill": lambda: paged(200, [2100, 333], 16, d=128, heads=(8, 2), sinks=True),
    "paged_prefill_with_a_cap": lambda: paged(200, [2100, 333], 16, d=128, softcap=50.0),
    "splits_with_alibi": lambda: dense(64, 5000, (8, 2), batch=(1,), wanted=(), **CHUNK, alibi_slopes=True),
    "pages_of_four": lambda: paged(70, [300, 71], 4, d=72, dtype=FP16, local_window_size=100),
    "pages_wider_than_a_tile": lambda: paged(70, [900, 400], 384, d=256),
    "more_entries_than_the_decode_kernel_splits": lambda: paged(1, [9] * 299 + [2500], 64, d=8, heads=(2, 1)),
}
STEPS = {
    "more_tiles_than_listing_threads": dict(sequences=[(1, 2), (0, 0), (2, 3)] * 400 + [(1, 1500)], heads=(2, 1), d=16),
    "group_wider_than_a_tile": dict(sequences=[(1, 1200), (3, 40)], heads=(136, 1), d=16),
    "splits_of_a_mask_mod": dict(
        sequences=[(1, 9000), (50, 5000)], heads=(4, 1), mask_mod=lambda b, h, q, k: (k > 2999) & (k // 128 % 3 != b)
    ),
    "chunks_of_unlike_sequences": dict(
        sequences=[(1, 3000), (1, 70), (130, 1100), (2, 513), (17, 17)], heads=(8, 2), d=128, mask_mod=chunks(512)
    ),
    "splits_of_eight_bits": dict(sequences=[(1, 2500), (40, 2100)], cache=E4M3, scales="token", sinks=True),
    "eight_bit_prefill": dict(
        sequences=[(300, 1300), (1, 900), (70, 70)], heads=(8, 2), d=128, cache=E4M3, scales="head"
    ),
    "eight_bit_rows_in_a_window": dict(
        sequences=[(150, 1000), (1, 700)], d=80, cache=INT8, scales="token", layout="stacked", local_window_size=300
    ),
    "wide_eight_bit_rows": dict(sequences=[(90, 600)], d=256, dtype=FP16, cache=INT8, scales="token", softcap=20.0),
    "eight_bits_and_a_mask_mod": dict(
        sequences=[(90, 1200)], d=64, cache=E4M3, scales="token", mask_mod=lambda b, h, q, k: k // 100 % 3 == 0
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_call_matches_the_oracle(name, implementation):
    check(CALLS[name](), implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", STEPS)
def test_step_matches_the_oracle(name, implementation):
    one = step(**STEPS[name])
    Expected(one.dense).judge(run(one.call, implementation), implementation)


def test_the_order_of_the_list_does_not_reach_the_result(implementation):
    call = step([(1, 1500), (70, 2000), (2, 700)] * 3, d=32).call
    first, *others = (run(call, implementation)["out"] for _ in range(4))
    for other in others:
        np.testing.assert_array_equal(first, other)
