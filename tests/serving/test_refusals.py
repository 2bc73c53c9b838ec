"""Wrong shapes are refused while tracing, and wrong numbers are reported under `checkify`."""

import re

import jax
import numpy as np
import pytest
from contract.calls import BF16
from contract.steps import E4M3, step
from jax.experimental import checkify

import jaxflash

pytestmark = pytest.mark.usefixtures("on_the_host")

STEP = step([(2, 40), (1, 9)], page_size=5, heads=(4, 2), d=8, spare_sequences=1).call.arguments
POOL, TABLE = STEP["key_pages"], STEP["page_table"]


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"layout": "HND"}, "it would fit the layout 'NHD'"),
        ({"key_pages": POOL[None], "value_pages": POOL[None]}, "with a layer, it would fit the layout 'NHD'"),
        ({"layout": "stacked", "value_pages": None}, "it would fit the layout 'interleaved'"),
        ({"layout": "interleaved"}, "value_pages must be None in the layout 'interleaved'"),
        ({"layout": "nhd"}, "layout must be one of 'NHD', 'HND'"),
        ({"value_pages": None}, "value_pages must be an array, unless value_size is given"),
        ({"value_pages": None, "value_size": 9}, "value_size must be from 1 to the head size 8"),
        ({"cu_seqlens_q": [0, 2, 3]}, "cu_seqlens_q must have the shape (4,)"),
        ({"key_scale": 0.5}, "key_scale goes with an 8-bit key only"),
        ({"key_pages": POOL.astype(E4M3)}, "value_pages must have the dtype of key_pages"),
        (
            {"key_pages": POOL.astype(E4M3), "value_pages": POOL.astype(E4M3), "key_scale": np.ones(4)},
            "key_scale must have the shape (), (2,) or (12, 5, 2)",
        ),
        ({"draft_mask": np.ones((6, 2), bool), "is_causal": False}, "draft_mask needs is_causal=True"),
        ({"draft_mask": np.ones((2, 2), bool)}, "draft_mask must have the shape (6, 2)"),
        ({"implementation": "blockwise"}, "does not offer ragged_paged_attention"),
    ],
)
def test_a_wrong_argument_is_named(wrong, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        jaxflash.ragged_paged_attention(**STEP | wrong)


def test_no_kernel_means_an_error_and_not_a_gather():
    wide = step([(1, 9)], d=2048).call.arguments
    with pytest.raises(ValueError, match=r"a call with ragged_paged_attention needs a kernel, but .* head size"):
        jaxflash.ragged_paged_attention(**wide)


def test_caches_cannot_be_differentiated():
    query, key = np.ones((3, 2, 8), BF16), np.ones((3, 2, 8), E4M3)
    for attend, primal in (
        (lambda query: jaxflash.ragged_paged_attention(**STEP | {"query": query}), STEP["query"]),
        (lambda query: jaxflash.attention(query, key, key), query),
        (lambda query: jaxflash.attention(query, query[None], query[None], layer=0), query),
    ):
        with pytest.raises(TypeError, match="forward only"):
            jax.vjp(attend, primal)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({}, None),
        ({"page_table": changed(TABLE, (1, 1), 12)}, "pages from 0 to 11, but does not for sequence 1"),
        ({"page_table": changed(TABLE, (0, 0), -1)}, "pages from 0 to 11, but does not for sequence 0"),
        ({"page_table": changed(TABLE, (0, 0), -1), "local_window_size": 33}, None),
        ({"key_value_seq_lengths": np.array([40, 46, 0])}, "at most the 45 keys of a row of page_table"),
        ({"cu_seqlens_q": np.array([0, 2, 1, 0])}, "must never fall, but does after sequence 1"),
        ({"cu_seqlens_q": np.array([0, 2, 7, 0])}, "must lie from 0 to 6"),
        ({"key_pages": POOL[None], "value_pages": POOL[None], "layer": 1}, "layer must be from 0 to 0"),
    ],
)
def test_checkify_reports_wrong_metadata(wrong, message):
    error, _ = checkify.checkify(lambda: jaxflash.ragged_paged_attention(**STEP | wrong))()
    assert message in error.get() if message else error.get() is None


def test_checkify_allows_for_pages_behind_a_traced_window():
    freed = STEP | {"page_table": changed(TABLE, (0, 0), -1)}
    checked = jax.jit(checkify.checkify(lambda left: jaxflash.ragged_paged_attention(**freed, local_window_size=left)))
    assert checked(33)[0].get() is None
    assert "for sequence 0" in checked(34)[0].get()


def test_checkify_reports_through_vmap_and_for_the_other_functions():
    lengths, starts = STEP["key_value_seq_lengths"][:2], STEP["cu_seqlens_q"][:3]
    new, tables = np.ones((3, 2, 8), BF16), np.stack([TABLE[:2], changed(TABLE[:2], (1, 1), -1)])
    for function in (
        lambda table: jaxflash.paged_attention(new[:2, None], POOL, POOL, table, lengths),
        lambda table: jaxflash.append_pages(POOL, POOL, new, new, table, lengths, starts),
    ):
        assert "for sequence 1" in checkify.checkify(jax.vmap(function))(tables)[0].get()


def test_without_checkify_a_program_has_no_effects():
    assert not jax.make_jaxpr(lambda: jaxflash.ragged_paged_attention(**STEP))().effects
