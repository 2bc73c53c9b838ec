"""Attention over parts of the keys, merged, is attention over all of them: gradients flow through L."""

import itertools

import pytest

import jaxflash
from contract.calls import dense
from contract.checking import check


def _in_parts(cuts):
    def attend(query, key, value, sinks=None, **options):
        parts = [
            jaxflash.attention(
                query,
                key[:, start:stop],
                value[:, start:stop],
                query_offset=-start,
                sinks=sinks if start == 0 else None,
                **options,
            )
            for start, stop in itertools.pairwise(cuts)
        ]
        return jaxflash.merge(*parts)

    return attend


@pytest.mark.essential
def test_two_halves(implementation):
    check(dense(128, return_residual=True), implementation, _in_parts([0, 64, 128]))


def test_parts_that_some_rows_cannot_see(implementation):
    check(dense(300, is_causal=True, sinks=True, return_residual=True), implementation, _in_parts([0, 140, 300]))
