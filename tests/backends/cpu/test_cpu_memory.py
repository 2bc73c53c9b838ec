"""How much memory the kernels take, and which of it they read. NaN marks what they must not read."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from contract.calls import FP32, dense

import jaxflash

# The kernels' working memory is on the heap, where XLA's own accounting cannot see it.
PEAK_GROWTH = """
import re, jax, numpy as np, jaxflash

def peak_kib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

x = jax.device_put(np.ones((1, 16384, 1, 16), np.float32), jax.devices("cpu")[0])
gradient = jax.grad(lambda x: jaxflash.attention(x, x, x, is_causal=True, implementation="cpu").sum())
compiled = jax.jit(gradient).lower(x).compile()
before = peak_kib()
compiled(x).block_until_ready()
print((peak_kib() - before) * 1024 / x.nbytes)
"""


pytestmark = pytest.mark.usefixtures("on_the_host")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_a_few_copies_of_the_input(monkeypatch):
    monkeypatch.setenv("JAXFLASH_CPU_THREADS", "8")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    copies = float(subprocess.run([sys.executable, "-c", PEAK_GROWTH], capture_output=True, check=True).stdout)
    assert copies < 24  # the scores would be 1024


HIDDEN = np.arange(512) // 128 == 2
HIDERS = {
    "mask": {"mask": ~HIDDEN},
    "segments": {"segment_ids": (np.zeros((2, 40), np.int32), np.tile(HIDDEN.astype(np.int32), (2, 1)))},
}


@pytest.mark.parametrize("hider", HIDERS)
def test_hidden_tiles_are_skipped_in_both_passes(hider):
    query, key, value = dense(40, 512, d=16, dtype=FP32).arguments.values()

    @jax.jit
    @jax.value_and_grad
    def results(arrays):
        return jaxflash.attention(*arrays, **HIDERS[hider], implementation="cpu").sum()

    spoiled = [np.where(HIDDEN[:, None, None], np.nan, array) for array in (key, value)]
    clean = jax.device_get(results((query, key, value)))
    assert np.isfinite(clean[0])
    np.testing.assert_equal(jax.device_get(results((query, *spoiled))), clean)


def attend_to_pages(pages, table, length, **options):
    query = np.ones((1, 1, 2, pages.shape[-1]), FP32)
    table, lengths = np.array([table], np.int32), np.array([length], np.int32)
    return np.asarray(jaxflash.paged_attention(query, pages, pages, table, lengths, implementation="cpu", **options))


def test_pages_behind_the_window_are_not_read():
    pages = np.stack([np.full((5, 1, 8), fill, FP32) for fill in (np.nan, 2)])
    np.testing.assert_array_equal(attend_to_pages(pages, [0, 0, 0, 1, 1], 25, local_window_size=(9, 0)), 2)


def test_wild_page_numbers_and_lengths_are_clamped():
    pages = dense(5, batch=(3,), heads=(1, 1), d=8, dtype=FP32).arguments["key"]
    wild = attend_to_pages(pages, [-(2**31), 2**31 - 1, 3, -1], 2**31 - 1)
    np.testing.assert_array_equal(wild, attend_to_pages(pages, [0, 2, 2, 0], 20))
