"""Calls that reach each Hopper kernel and work order, against the oracle. The shared suite's shapes miss some."""

import dataclasses

import jax
import numpy as np
import pytest
from contract import cases
from contract.calls import BF16, FP16, bias, dense, mask, normal, segments
from contract.cases import CAUSAL, WITH_LSE, attention, lengths, traced
from contract.checking import check

import jaxflash
from jaxflash.backends.cuda.sm90 import traits

BAND = {"local_window_size": (127, 0), "sinks": True}
BLOCKS = mask("b1ts", 0.5, 128)

# fmt: off
CASES = {
    "band_runs": attention(1111, heads=(16, 2), **BAND, **WITH_LSE),
    "band_group_of_3": attention(700, heads=(3, 1), **BAND, dtype=FP16),
    "band_group_of_4_two_sided": attention(650, heads=(4, 1), local_window_size=(40, 70), d=48, dv=24),
    "band_group_of_7": attention(777, heads=(7, 1), **BAND),
    "band_group_of_11": attention(500, heads=(11, 1), local_window_size=(30, 0), sinks=True),
    "band_group_of_16": attention(450, heads=(16, 1), **BAND),
    "band_shorter_than_its_window": attention(90, heads=(8, 1), **BAND),
    "band_of_one_key": attention(130, heads=(8, 1), local_window_size=0, sinks=True),
    "band_lengths": attention(600, heads=(8, 1), batch=(3,), **BAND, **lengths([600, 301, 0], [420, 600, 7])),
    "band_packed": attention(900, heads=(8, 1), **BAND, segment_ids=segments(5, padded=True)),
    "band_offsets": attention(300, 500, heads=(8, 1), **BAND, query_offset=[190, -77]),
    "band_ungrouped_head_128": attention(700, heads=(2, 2), d=128, **BAND),
    "band_many_rounds": attention(300, heads=(32, 4), batch=(10,), **BAND),
    "long_keys": attention(2300, heads=(2, 1), batch=(1,), **CAUSAL, sinks=True),
    "many_rounds": attention(333, heads=(16, 16), batch=(7,), **CAUSAL),
    "many_rounds_head_128": attention(333, heads=(12, 12), batch=(9,), d=128, **CAUSAL),
    "many_rounds_head_256": attention(200, heads=(8, 8), batch=(9,), d=256, **CAUSAL),
    "many_rounds_irregular": attention(333, heads=(16, 8), batch=(7,), segment_ids=segments(3), mask=BLOCKS),
    "staged_bias": attention(300, 328, heads=(12, 12), batch=(6,), bias=bias("1nts", BF16, hidden=0.1)),
    "staged_bias_window": attention(400, 392, d=128, dtype=FP16, local_window_size=(99, 30), bias=bias("b1ts", FP16)),
    "staged_bias_lengths": attention(264, **CAUSAL, bias=bias("bnts", BF16), **lengths([264, 99], [201, 264])),
    "padded_bias_in_shares": attention(197, heads=(3, 3), batch=(40,), d=32, bias=bias("1nts", BF16, hidden=0.1)),
    "padded_bias_of_many_tiles": attention(700, 1101, heads=(4, 2), d=128, **CAUSAL, bias=bias("1nts", FP16)),
    "padded_bias_key_mask": attention(99, heads=(2, 2), batch=(9,), bias=bias("1nts", BF16), mask=mask("b11s", 0.8)),
    "padded_bias_few_keys_lengths": attention(130, 3, bias=bias("b1ts", BF16), **lengths([130, 99], [3, 2])),
    "mask_beside_summed_dq": attention(150, 1100, mask=BLOCKS),
    "dropout_beside_summed_dq": attention(150, 1100, dropout_rate=0.2, segment_ids=segments(2, pair=True)),
    "scale_beside_summed_dq": attention(150, 1100, scale=traced(-0.1), wanted=("query", "key", "value")),
    "bias_beside_summed_dq": attention(1048, heads=(2, 1), batch=(2, 2), **CAUSAL, bias=bias("nts", BF16), sinks=True),
    "summed_dq_lengths": attention(200, 1100, d=96, batch=(3,), **lengths([200, 65, 133], [1100, 700, 0])),
    "summed_dq_head_8": attention(130, 1100, d=8),
    "summed_dq_head_72_lengths": attention(200, 1100, d=72, **lengths([200, 65], [700, 1100])),
    "summed_dq_head_80": attention(1100, heads=(3, 1), batch=(1,), d=80, **CAUSAL),
    "summed_dq_head_112": attention(130, 1100, d=112, dtype=FP16),
    "summed_dq_head_128": attention(1100, heads=(6, 2), d=128, **CAUSAL, dtype=FP16, sinks=True),
    "summed_dq_packed": attention(1300, heads=(8, 2), d=128, **CAUSAL, segment_ids=segments(4, padded=True)),
    "summed_dq_many_rounds": attention(130, 1030, heads=(8, 8), batch=(4,), d=128),
    "summed_dq_paired": attention(1030, heads=(13, 13), batch=(2,), **CAUSAL, wanted=("query", "key")),
    "summed_dq_wider_values": attention(140, 1100, d=40, dv=128, **CAUSAL, align="bottom_right"),
    "summed_dq_head_192": attention(2100, heads=(2, 1), batch=(1,), d=192, dv=128, **CAUSAL, sinks=True),
    "summed_dq_head_136_many_rounds": attention(60, 2100, heads=(5, 5), d=136, dv=64, wanted=("query", "key")),
    "summed_dq_head_160_lengths": attention(200, 2100, d=160, dv=96, dtype=FP16, **lengths([200, 65], [0, 1900])),
    "summed_dq_alibi": attention(1100, heads=(4, 2), batch=(1,), d=128, alibi_slopes=True),
    "summed_dq_softcap": attention(1100, heads=(4, 2), batch=(1,), d=128, **CAUSAL, softcap=3.0, sinks=True),
    "summed_dq_softcap_packed": attention(1100, batch=(1,), d=128, dtype=FP16, softcap=50.0, segment_ids=segments(3)),
    "summed_dq_softcap_head_64": attention(150, 1100, softcap=30.0, **lengths([150, 99], [1100, 700])),
    "summed_dq_dropout": attention(150, 250, d=128, dropout_rate=0.3),
    "softcap_head_256": attention(300, d=256, **CAUSAL, softcap=5.0),
    "alibi_ungrouped": attention(333, 400, heads=(3, 3), d=128, alibi_slopes=True, **lengths([333, 131], [400, 77])),
    "alibi_ungrouped_offsets": attention(150, 400, heads=(2, 2), alibi_slopes=True, query_offset=[50, -10]),
    "alibi_head_256": attention(300, d=256, alibi_slopes=True),
    "softcap_too_large_to_factor": attention(300, **CAUSAL, softcap=200.0),
    "last_jobs_shared": attention(1030, heads=(64, 16), batch=(1,), wanted=("key", "value")),
    "last_jobs_shared_in_order": attention(700, heads=(16, 1), batch=(1,), **CAUSAL, d=96, reproducible=True),
    "negative_scale_head_128": attention(140, 1100, d=128, scale=-0.1),
    "sorted_jobs_packed": attention(1500, heads=(12, 6), batch=(3,), **CAUSAL, segment_ids=segments(4, padded=True)),
    "sorted_jobs_lengths": attention(300, 1100, heads=(6, 6), batch=(3,), **lengths([300, 9, 201], [640, 0, 1100])),
    "fixed_order_long_keys": attention(1200, heads=(4, 2), **CAUSAL, reproducible=True, sinks=True),
    "mask_head_128": attention(300, 700, d=128, local_window_size=(400, 200), mask=mask("bnts", 0.5, 64)),
    "staged_bias_reproducible": attention(200, 264, d=96, bias=bias("11ts", BF16), reproducible=True, dropout_rate=0.1),
}
# fmt: on

pytestmark = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


@pytest.fixture
def large_tiles(monkeypatch):
    """Gives a small call the tiles of one that fills the card many times."""
    monkeypatch.setattr(traits, "_TINY_ROWS", 0)


@pytest.fixture(params=["small", "large"])
def either_tiles(request):
    if request.param == "large":
        request.getfixturevalue("large_tiles")


def with_arguments(call, **arguments):
    return dataclasses.replace(call, arguments=call.arguments | arguments)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.memcheck) if name.endswith(("lengths", "of_7")) else name for name in CASES],
)
def test_path(implementation, name, large_tiles):
    check(CASES[name](), implementation)


@pytest.mark.parametrize("name", cases.CASES)
def test_the_shared_suite_in_large_tiles(implementation, name, large_tiles):
    check(dataclasses.replace(cases.CASES[name](), wanted=()), implementation)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_keep_outgrowing_the_kept_maximum(implementation, either_tiles, dtype, direction):
    call = dense(200, 900, heads=(2, 1), dtype=dtype)
    query, key = call.arguments["query"].copy(), call.arguments["key"].copy()
    query[..., 0] = 8
    key[..., 0] = np.linspace(-60, 60, 900)[::direction, None]
    check(with_arguments(call, query=query, key=key), implementation)


@pytest.mark.parametrize("shift", [-300, -90, -36, -30, 30, 36, 90, 300])
def test_a_band_of_scores_far_from_zero(implementation, shift):
    """The narrow-window kernel subtracts no maximum while it can do without, which is up to about 33 either way."""
    call = attention(300, heads=(8, 1), local_window_size=(127, 0))()
    query, key = call.arguments["query"].copy(), call.arguments["key"].copy()
    query[:, ::3, :, 0] = 8
    key[..., 0] = shift
    check(with_arguments(call, query=query, key=key), implementation)


@pytest.mark.parametrize("size, cap", [(128, 50.0), (64, 30.0)])
@pytest.mark.parametrize("direction", [1, -1])
def test_capped_scores_on_both_sides_of_where_a_polynomial_stands_in(
    implementation, either_tiles, size, cap, direction
):
    """Each warp's rows have a level of their own, which some keys leave far behind."""
    call = dense(512, 700, heads=(1, 1), d=size, softcap=cap, scale=1 / 8, **WITH_LSE)
    query, key = call.arguments["query"].copy(), call.arguments["key"].copy()
    query[..., 0], key[..., 0] = np.repeat(np.linspace(-cap, cap, 32), 16)[:, None], 8
    query[..., 1], key[..., 1] = 8, 0
    key[0, [70, 200, 330, 460], 0, 1] = direction * cap * np.float32([3, 1.3, 0.7, 0.2])
    check(with_arguments(call, query=query, key=key), implementation)
    key[1, 300, 0, 1] = direction * 1e20
    check(dataclasses.replace(with_arguments(call, query=query, key=key), wanted=()), implementation)


@pytest.mark.parametrize("slopes", [(0.01, 1.3), (-0.02, -1.3), (0, 50)], ids=str)
def test_alibi_of_either_sign_and_any_steepness(implementation, either_tiles, slopes):
    call = dense(300, 700, heads=(2, 1), d=128, query_offset=350, **WITH_LSE)
    check(with_arguments(call, alibi_slopes=np.float32(slopes)), implementation)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_row_maxima_on_both_sides_of_where_the_reference_is_folded(implementation, dtype):
    call = dense(192, 400, heads=(2, 1), dtype=dtype, **WITH_LSE)
    levels = np.repeat(np.float32([-3000, -258, -250, 250, 258, 3000]), 32)
    ramp = np.linspace(12, 0, 400, dtype=np.float32)  # the walk starts at the last key
    check(with_arguments(call, bias=levels[:, None] + ramp), implementation)


@pytest.mark.parametrize(
    "size, has_bias, options",
    [
        (64, True, {}),
        (64, False, CAUSAL),
        (64, False, {"local_window_size": (127, 0)}),
        (128, False, {}),
        (256, False, {}),
    ],
)
def test_a_full_card_gives_the_same_bits_every_time(implementation, size, has_bias, options):
    """A buffer that is refilled too soon shows only under load, and then differently in each run."""
    rng = np.random.default_rng(0)
    arrays = [normal(rng, (4, 2048, heads, size), BF16) for heads in (16, 2, 2)]
    arrays = jax.device_put(arrays + [normal(rng, (1, 1, 2048, 2048), BF16)] * has_bias)

    @jax.jit
    def both_passes(*arrays):
        out, pullback = jax.vjp(lambda *arrays: jaxflash.attention(*arrays, reproducible=True, **options), *arrays)
        return out, *pullback(arrays[0])

    first = jax.device_get(both_passes(*arrays))
    for _ in range(8):
        for again, expected in zip(jax.device_get(both_passes(*arrays)), first, strict=True):
            assert again.tobytes() == expected.tobytes()
