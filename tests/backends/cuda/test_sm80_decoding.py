"""Calls that reach the corners of how the portable kernels divide their work. They need an NVIDIA GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.calls import FP32, bias, dense, mask, paged
from contract.checking import Expected, check
from contract.running import run
from contract.steps import E4M3, E5M2, stored

import jaxflash

pytestmark = pytest.mark.parametrize("implementation", ["cuda_sm80"], indirect=True)

DECODE = {"is_causal": True, "align": "bottom_right", "wanted": ()}

CALLS = {
    # More entries than a warp has lanes, of which the long ones take nearly all the splits.
    "ragged_batch": lambda: dense(
        1,
        2000,
        (2, 1),
        batch=(40,),
        **DECODE,
        sinks=True,
        key_value_seq_lengths=[3, 0, 70, 9] * 9 + [2000, 5, 1500, 64],
    ),
    "more_blocks_than_one_wave": lambda: dense(1, 600, (16, 16), d=8, batch=(35,), wanted=()),
    "more_uneven_splits_than_blocks": lambda: dense(
        1, 900, (16, 16), d=8, batch=(30,), **DECODE, key_value_seq_lengths=list(range(30, 901, 30))
    ),
    "several_row_blocks": lambda: dense(13, 900, (24, 2), **DECODE, query_seq_lengths=[13, 6], return_residual=True),
    "splits_that_the_mask_empties": lambda: dense(
        2, 5000, (4, 2), batch=(1,), wanted=(), mask=mask("bn1s", 0.2, block=300), bias=bias("1n1s")
    ),
    "half_a_wave_of_pages": lambda: paged(1, [700, 65, 0, 333] * 4, 16, heads=(16, 16), d=96),
    "half_a_wave_of_drafts": lambda: paged(12, [500, 129, 12, 64] * 4, 8, heads=(32, 16), d=72),
    "pages_behind_the_window": lambda: paged(1, [2500, 900], 5, d=8, local_window_size=(700, 0)),
    "one_tile_of_keys_shared": lambda: dense(900, 100, (7, 1), batch=(1,)),
    "one_tile_of_keys_shared_in_order": lambda: dense(900, 100, (7, 1), batch=(1,), reproducible=True),
    "long_float32_sums": lambda: dense(17, 30000, (1, 1), d=32, batch=(1,), dtype=FP32, precision="highest"),
}


@pytest.mark.parametrize("name", CALLS)
def test_matches_the_oracle(name, implementation):
    check(CALLS[name](), implementation)


@pytest.mark.parametrize("cache", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("size, outlier", [(1, 1), (1, 2**15), (1, 2**16), (2**-22, 2**12), (2**-40, 0), (2**-90, 0)])
def test_an_fp8_cache_beside_queries_outside_float16s_range(cache, size, outlier, implementation):
    """They are turned into float16 where that loses nothing. The outlier meets only zeros, so the rest must count."""
    call, rng = dense(2, 300, d=128, wanted=(), scale=0.1 / size), np.random.default_rng(0)
    query = (call.arguments["query"].astype(FP32) * size).astype(call.arguments["query"].dtype)
    query[0, ..., 5] = outlier
    arguments, true = call.arguments | {"query": query}, call.arguments | {"query": query}
    for name in ("key", "value"):
        arguments[name], arguments[f"{name}_scale"], true[name] = stored(rng, true[name].shape, cache, "head")
    arguments["key"][..., 5] = true["key"][..., 5] = 0
    results = run(dataclasses.replace(call, arguments=arguments), implementation)
    Expected(dataclasses.replace(call, arguments=true)).judge(results, implementation)


def test_split_keys_give_the_same_bits_every_time(implementation):
    call = CALLS["ragged_batch"]()
    first, *others = (run(call, implementation)["out"] for _ in range(3))
    for other in others:
        np.testing.assert_array_equal(first, other)


def test_steps_of_a_scan_do_not_affect_each_other(implementation):
    """The lengths rise and fall, so each step finds the scratch as a different division of the keys left it."""
    arguments = dense(1, 3000, (8, 2), wanted=()).arguments
    lengths = jnp.array([[3000, 2000], [10, 3000], [0, 0], [700, 1], [3000, 3000]])

    @jax.jit
    def step(arguments, lengths):
        return jaxflash.attention(**arguments, key_value_seq_lengths=lengths, implementation=implementation)

    scanned = jax.jit(lambda arguments: jax.lax.map(lambda row: step(arguments, row), lengths))(arguments)
    np.testing.assert_array_equal(scanned, np.stack([step(arguments, row) for row in lengths]))
