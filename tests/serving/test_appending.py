"""`append_pages` and `quantize`."""

import jax
import ml_dtypes
import numpy as np
import pytest
from contract import steps
from contract.calls import BF16, FP32, normal
from contract.steps import E4M3, E5M2, INT8

import jaxflash

# Of eight tokens, the first and the last belong to no sequence. The fourth sequence is beyond `num_seqs`.
TABLE = np.array([[4, 1, -1], [9, 9, 9], [0, 5, 2], [3, 3, 3]], np.int32)
METADATA = TABLE, np.array([5, 7, 7, 2], np.int32), np.array([1, 5, 5, 7, 8], np.int32)
TOKENS, PAGES, SLOTS = [1, 2, 3, 4, 5, 6], [4, 4, 1, 1, 5, 2], [1, 2, 0, 1, 2, 0]
KEY, VALUE = normal(np.random.default_rng(0), (2, 8, 2, 4))


def written(rows, fill):
    """A pool `[pages, page size, ...]` that holds the rows of the owned tokens."""
    pool = np.full((6, 3, *rows.shape[1:]), fill, rows.dtype)
    pool[PAGES, SLOTS] = np.asarray(rows)[TOKENS]
    return pool


def filled(pools, fill):
    return jax.tree.map(lambda pool: np.full_like(pool, fill), pools)


def assert_equal(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), other, strict=True)


@pytest.mark.parametrize("layout", steps.LAYOUTS)
def test_owned_tokens_reach_their_slots_in_one_layer(layout):
    layer = steps.lay_out(layout, written(KEY.astype(BF16), 7), written(VALUE.astype(BF16), 7))
    expected = jax.tree.map(lambda other, one: np.stack([other, one, other]), filled(layer, 7), layer)
    got = jaxflash.append_pages(*filled(expected, 7), KEY, VALUE, *METADATA, num_seqs=3, layout=layout, layer=1)
    assert_equal(got, expected)


@pytest.mark.parametrize("layout", ["HND", "interleaved", "stacked"])
def test_scales_for_each_token_are_filled_in(layout):
    (key, key_scale), (value, value_scale) = (jaxflash.quantize(array, INT8, "token") for array in (KEY, VALUE))
    pools = steps.lay_out(layout, written(key, 7), written(value, 7))
    scales = steps.lay_out(layout, written(key_scale, 7), written(value_scale, 7))
    old = dict(zip(("key_scale", "value_scale"), filled(scales, 7), strict=True))
    got = jaxflash.append_pages(*filled(pools, 7), KEY, VALUE, *METADATA, num_seqs=3, layout=layout, **old)
    assert_equal(got, (*pools, *scales))


def test_given_scales_divide_and_large_values_saturate():
    scale = np.array([2.0**-9, 0.25], FP32)
    expected = written(np.clip(KEY / scale[:, None], -448, 448).astype(E4M3), 7)
    got = jaxflash.append_pages(filled(expected, 7), None, KEY, None, *METADATA, num_seqs=3, key_scale=scale)
    assert_equal(got, (expected, None))


def test_under_vmap_each_pool_gets_its_own_tokens():
    """This is also the scatter that other platforms run."""
    expected = [steps.lay_out("stacked", written(sign * KEY, 7), written(VALUE, 7))[0] for sign in (1, -1)]

    def append(pool, key):
        return jaxflash.append_pages(pool, None, key, VALUE, *METADATA, num_seqs=3, layout="stacked")[0]

    assert_equal(jax.vmap(append)(np.stack(filled(expected, 7)), np.stack([KEY, -KEY])), np.stack(expected))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "wrong",
    [
        *({"page_table": TABLE + shift} for shift in (7, -10)),
        *({"layer": layer} for layer in (2, -1)),
        {"num_seqs": -5},
        {"key_value_seq_lengths": np.array([0, 0, -(2**31), 0])},
    ],
)
def test_a_token_with_no_place_in_the_pool_is_dropped(wrong):
    pools = (np.full((2, 6, 3, 2, 4), 7, BF16),) * 2
    arguments = dict(zip(("page_table", "key_value_seq_lengths", "cu_seqlens_q"), METADATA, strict=True))
    assert_equal(jaxflash.append_pages(*pools, KEY, VALUE, **arguments | {"layer": 0, "num_seqs": 3} | wrong), pools)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
@pytest.mark.parametrize(("per", "shape"), [("head", (2,)), ("token", (8, 2)), ("tensor", ())])
def test_quantize_uses_the_whole_range_and_rounds_to_nearest(dtype, per, shape):
    stored, scale = map(np.asarray, jaxflash.quantize(KEY, dtype, per))
    assert (stored.dtype, scale.dtype, scale.shape) == (dtype, FP32, shape)
    largest = 127 if dtype == INT8 else ml_dtypes.finfo(dtype).max
    assert np.all(np.abs(stored.astype(FP32)).max({"head": (0, 2), "token": 2, "tensor": None}[per]) == largest)
    exact = KEY / scale[..., None]
    half_step = 0.5 if dtype == INT8 else np.abs(exact) * float(ml_dtypes.finfo(dtype).eps) / 2
    assert np.all(np.abs(stored.astype(FP32) - exact) <= 1.001 * half_step)


def test_quantize_keeps_zeros_finite():
    stored, scale = jaxflash.quantize(np.zeros((3, 2, 4), BF16), E4M3, "token")
    assert not np.asarray(stored, FP32).any() and np.all(scale == 1)
