"""Inputs that have broken other attention libraries."""

import os

import jax
import numpy as np
import pytest

import jaxflash
from contract import support
from contract.calls import BF16, FP32, Call, bias, dense, mask, paged, varlen
from contract.checking import Expected, check, servable_part
from contract.running import program, run, run_repeated, traced_inputs


@pytest.mark.essential
def test_rows_with_no_visible_key_are_zero(implementation):
    call = dense(8, heads=(1, 1), d=8, batch=(1,), mask=np.repeat(np.arange(8)[:, None] < 4, 8, axis=1))
    results = check(call, implementation)
    assert not results["out"][:, 4:].any()


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -1e9])
def test_hugely_negative_bias_row_gives_the_mean_value(implementation, fill):
    call = dense(128, heads=(1, 1), batch=(1,), bias=bias("11ts"), return_residual=True)
    call.arguments["bias"][..., 77, :] = fill
    results = check(call, implementation)
    mean = call.arguments["value"].astype(FP32).mean(axis=1)
    np.testing.assert_allclose(results["out"][:, 77].astype(FP32), mean, atol=2e-3)


@pytest.mark.parametrize(("dtype", "softcap"), [(BF16, 1e4), (BF16, 1e19), (FP32, 1e19), (FP32, 1e-30)], ids=str)
def test_extreme_softcaps_are_accurate(implementation, dtype, softcap):
    check(dense(40, heads=(1, 1), batch=(1,), dtype=dtype, softcap=softcap, wanted=("value",)), implementation)


def test_garbage_in_padding_is_as_with_fewer_keys(implementation):
    call = dense(8, heads=(1, 1), batch=(1,), key_value_seq_lengths=[5])
    assert np.isnan(call.arguments["key"][:, 5:].astype(FP32)).all()
    check(call, implementation)


@pytest.mark.parametrize("axes", ["bnts", "1nts", "s"])
def test_bias_gradient_has_the_shape_of_the_bias(implementation, axes):
    check(dense(64, heads=(4, 4), bias=bias(axes, BF16)), implementation)


def test_broadcast_mask(implementation):
    check(dense(32, heads=(4, 4), d=16, batch=(4,), mask=mask("b11s")), implementation)


def test_partial_vmap_equals_a_loop(implementation):
    def mapped(query, key, value, **options):
        return jax.vmap(lambda one: jaxflash.attention(one, key[0], value[0], **options))(query)

    call = dense(64, heads=(4, 4), batch=(3, 2), wanted=("query",))
    for name in ("key", "value"):
        call.arguments[name][1:] = call.arguments[name][0]
    check(call, implementation, mapped)


def test_causal_decode_sees_the_filled_slots(implementation):
    options = {"is_causal": True, "align": "bottom_right", "key_value_seq_lengths": [6]}
    call = dense(1, 8, (1, 1), 8, batch=(1,), wanted=(), **options)
    call.arguments["query"][:] = 0
    call.arguments["value"][0, :, 0] = np.eye(8)
    seen = check(call, implementation)["out"].ravel() > 0
    assert seen.tolist() == [True] * 6 + [False] * 2


def test_empty_sequences(implementation):
    query_starts, key_starts = [0, 0, 1208, 2048, 2048], [0, 2538, 4280, 5120, 8192]
    call = varlen(query_starts, key_starts, heads=(1, 1), d=256)
    results = run(call, implementation)
    for name in ("d_key", "d_value"):
        assert not results[name][:2538].any() and not results[name][5120:].any()
    for index in (1, 2):
        queries, keys = slice(*query_starts[index : index + 2]), slice(*key_starts[index : index + 2])
        tokens = {"out": queries, "query": queries, "key": keys, "value": keys}
        arguments = {name: call.arguments[name][tokens[name]] for name in call.wanted}
        sequence = Call("attention", arguments, call.wanted, call.d_out[queries], None)
        parts = {name: result[tokens[name.removeprefix("d_")]] for name, result in results.items()}
        Expected(sequence).judge(parts, implementation)


def test_unused_tail_is_zero(implementation):
    results = check(varlen([0, 5, 12], tail=4), implementation)
    assert not any(result[12:].any() for result in results.values())


def test_sinks_with_packing(implementation):
    call = varlen([0, 1], [0, 3], heads=(1, 1), sinks=[0.0])
    call.arguments["query"][:], call.arguments["value"][:], call.d_out[:] = 0, 1, 1
    results = run(call, implementation)
    np.testing.assert_array_equal(results["out"].astype(FP32), 0.75)
    np.testing.assert_allclose(results["d_sinks"], -0.1875 * 64, rtol=1e-5)


@pytest.mark.memcheck
def test_disordered_offsets_stay_in_bounds(implementation):
    call = varlen([0, 50, 100, 150, 200, 250], is_causal=True, align="bottom_right")
    call.arguments["cu_seqlens_q"] = np.array([-7, 2**31 - 1, 30, -(2**31), 251, 100], np.int32)
    results = run(call, implementation)
    assert all(np.isfinite(result.astype(FP32)).all() for result in results.values())


@pytest.mark.memcheck
def test_wild_page_numbers_are_clamped(implementation):
    pool = dense(2, 16, batch=(6,)).arguments
    arguments = {
        "query": pool["query"][:2],
        "key_pages": pool["key"],
        "value_pages": pool["value"],
        "page_table": np.array([[-1, 2**31 - 1, 3], [6, -(2**31), 2**27]], np.int32),
        "key_value_seq_lengths": np.array([2**31 - 1, 49], np.int32),
    }
    check(Call("paged_attention", arguments, (), None, None), implementation)


@pytest.mark.essential
@pytest.mark.parametrize("queries", [1, 20])
def test_pages_behind_the_window_may_be_reused(implementation, queries):
    call = paged(queries, [300, 100], 8, heads=(2, 1), local_window_size=(50, 0))
    for row, length in zip(call.arguments["page_table"], (300, 100), strict=True):
        for name in ("key_pages", "value_pages"):
            call.arguments[name][row[: (length - queries - 50) // 8]] = np.nan
    check(call, implementation)


def test_reproducible_gradients_repeat_bit_for_bit(implementation):
    tokens = 2048 if support.runs_on_gpu(implementation) else 200
    call = dense(tokens, heads=(8, 8), d=128, reproducible=True)
    if (call := servable_part(call, implementation)) is None:
        return
    evaluate, inputs = jax.jit(program(call, implementation)), jax.device_put(traced_inputs(call))
    first = jax.device_get(evaluate(inputs))
    for repeat in range(1, 3 if support.is_emulated(implementation) else 30):
        again = jax.device_get(evaluate(inputs))
        changed = [name for name in first if not np.array_equal(first[name].view(np.uint8), again[name].view(np.uint8))]
        assert not changed, f"run {repeat} changed {changed}"


def test_command_buffers_change_nothing(implementation):
    if not support.runs_on_gpu(implementation):
        pytest.skip("command buffers exist on a GPU only")

    def layers(query, key, value, **options):
        hidden = jaxflash.attention(query, key, value, **options)
        hidden = jaxflash.attention(hidden, key, value, **options)
        return hidden + jaxflash.attention(hidden[:, -1:], key, value, **options, align="bottom_right")

    call = dense(300, is_causal=True, reproducible=True)
    lowered = jax.jit(program(call, implementation, layers)).lower(traced_inputs(call))
    plain, captured = (
        lowered.compile({"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1})
        for commands in ("", "FUSION,CUSTOM_CALL")
    )
    batches = [jax.device_put(traced_inputs(dense(300, seed=seed))) for seed in range(3)]  # at different addresses
    for inputs in batches * 2:
        np.testing.assert_equal(jax.device_get(captured(inputs)), jax.device_get(plain(inputs)))


def _check_repeated(call, implementation, copies):
    expected = Expected(call)
    for extreme in run_repeated(call, implementation, copies):
        expected.judge(extreme, implementation)


def _skip_unless_room(implementation, gigabytes):
    if support.is_emulated(implementation):
        pytest.skip("too large to emulate")
    if support.runs_on_gpu(implementation):
        room = (support.device(implementation).memory_stats() or {}).get("bytes_limit", 0)
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    if room < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of memory")


def test_8300_single_tokens(implementation):
    """Padded to whole tiles, these have more than 2**31 elements."""
    _skip_unless_room(implementation, 1)
    _check_repeated(dense(1, heads=(16, 16), d=128, batch=(5,)), implementation, 1660)


def test_80000_sequences(implementation):
    """More than a CUDA grid has rows."""
    _skip_unless_room(implementation, 1)
    _check_repeated(dense(16, heads=(1, 1), batch=(5,), is_causal=True), implementation, 16000)


# With three entries to a copy, an offset that wraps at a power of two lands on different data.
LARGE = {
    "queries": (40, lambda: dense(1024, 16, (4, 1), 128, batch=(3,)), 1370),
    "keys": (40, lambda: dense(32, 1024, (4, 4), 128, batch=(3,)), 1370),
    "cache": (10, lambda: dense(1, 1024, (4, 4), 128, batch=(3,), wanted=()), 1370),
    "bias": (24, lambda: dense(1024, heads=(1, 1), batch=(3,), bias=bias("bnts", BF16), mask=mask("bnts")), 685),
}


@pytest.mark.large
@pytest.mark.parametrize("array", LARGE)
def test_more_than_2_to_the_31_elements(implementation, array):
    gigabytes, build, copies = LARGE[array]
    _skip_unless_room(implementation, gigabytes)
    _check_repeated(build(), implementation, copies)
