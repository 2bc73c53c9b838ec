"""Paths of these kernels that the shared suite's quick sample does not reach."""

import jax
import numpy as np
import pytest
from contract import support
from contract.calls import bias, dense
from contract.checking import check, check_wide_heads_round_little

from jaxflash.backends.pallas import tiles

pytestmark = support.needs_pallas_triton


def test_a_bias_that_is_constant_along_keys_has_a_closed_form_gradient():
    options = {"sinks": [-np.inf, 1.0], "query_seq_lengths": [9, 4], "return_residual": True}
    check(dense(9, 11, (2, 1), d=16, bias=bias("b1t1"), wanted=("bias",), **options), "pallas")


def test_full_tiles_that_are_not_adjacent_are_masked_apart():
    ids = np.array([[0, 0, 1, 1, 0, 0]], np.int32).repeat(32, axis=1)
    check(dense(192, heads=(1, 1), d=16, batch=(1,), segment_ids=ids, wanted=()), "pallas")


def test_dot_products_in_slabs_of_the_head(monkeypatch):
    """As on Radeon cards. The last slab of a query is cut short, and padding holds NaN."""
    for kernel, row in tiles._INTERPRETED.items():
        monkeypatch.setitem(tiles._INTERPRETED, kernel, row._replace(slab=16))
    check(dense(21, 23, (2, 1), d=40, dv=32, query_seq_lengths=[21, 4], key_value_seq_lengths=[9, 23]), "pallas")


def test_wide_heads_round_little(on_the_host):
    check_wide_heads_round_little("pallas")


@pytest.mark.parametrize("d", [8, pytest.param(64, marks=pytest.mark.slow)])
def test_64_bit_mode(d):
    options = {"is_causal": True, "query_offset": [3, -2], "key_value_seq_lengths": [20, 7], "sinks": True}
    with jax.enable_x64():
        check(dense(20, heads=(2, 1), d=d, bias=bias("1nts"), return_residual=True, **options), "pallas")


def test_64_bit_mode_with_whole_rows_and_a_part_of_a_tile():
    with jax.enable_x64():
        check(dense(72, heads=(2, 2), batch=(1,), wanted=()), "pallas")
