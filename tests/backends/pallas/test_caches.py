"""Pages, ragged batches and 8-bit caches, where the shared suite does not reach."""

import jax
import numpy as np
import pytest
import triton_compiler
from contract import steps, support
from contract.calls import BF16, FP32, bias, dense, segments
from contract.checking import Expected
from contract.running import program, run, traced_inputs
from contract.steps import E4M3, E5M2, INT8, step

import jaxflash
from jaxflash.backends.pallas import tiles

pytestmark = support.needs_pallas_triton

TREES = dict(sequences=[(3, 40), (9, 20)], draft_width=4, local_window_size=7, alibi_slopes=True, heads=(2, 1))


@pytest.mark.parametrize("device", ["gfx942", "NVIDIA H100"])
def test_a_step_lowers_to_one_kernel_in_32_bits(device):
    call = step(**TREES, d=40, layout="interleaved", layers=2, cache=E4M3, scales="token").call
    with jax.enable_x64():
        (kernel,) = triton_compiler.lower(device, program(call, "pallas"), traced_inputs(call)).values()
    source = triton_compiler.source(kernel)
    assert "tt.dot" in source and "xf64>" not in source and "xi64>" not in source


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
def test_every_byte_is_widened_exactly(dtype):
    from jaxflash.backends.pallas import cache  # which needs Pallas-Triton

    stored = np.arange(256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(jax.jit(cache.widen)(stored), stored.astype(FP32))


@pytest.mark.slow
def test_pages_are_read_in_slabs_of_the_head(monkeypatch):
    monkeypatch.setitem(tiles._INTERPRETED, "forward", tiles._INTERPRETED["forward"]._replace(slab=16))
    one = step(**TREES, d=40, layout="HND", cache=INT8, scales="head")
    Expected(one.dense).judge(run(one.call, "pallas"), "pallas")


@pytest.mark.slow
def test_a_layer_of_a_dense_cache_takes_segments_and_a_bias():
    call = dense(70, heads=(2, 1), d=16, wanted=(), segment_ids=segments(3), bias=bias("1nts"), local_window_size=20)

    def attend(key, value, **arguments):
        key, value = (jax.numpy.stack([steps.spoiled(x.shape, x.dtype), x]) for x in (key, value))
        return jaxflash.attention(key=key, value=value, layer=1, **arguments)

    Expected(call).judge(run(call, "pallas", attend), "pallas")


def test_an_8_bit_pool_that_32_bit_offsets_would_overflow_is_refused():
    def explain(pages):
        query, pool = jax.ShapeDtypeStruct((1, 1, 8, 128), BF16), jax.ShapeDtypeStruct((pages, 16, 8, 128), INT8)
        table = np.zeros((1, 4), np.int32)
        return jaxflash.explain(jaxflash.paged_attention, query, pool, pool, table, 9, implementation="pallas")

    assert explain(2**17).implementation == explain(2**18 + 1).implementation == "pallas"
    with pytest.raises(ValueError, match="between 2 and 4 GiB"):
        explain(2**18)
