"""Dropout's pattern is the reference's, and behaves like independent coin flips."""

import numpy as np
import pytest

from contract.calls import dense
from contract.checking import dropout_pattern, servable_part

RATE = 0.25
SIGMAS = 5


def _call(**options):
    return dense(300, 256, wanted=(), dropout_rate=RATE, **options)


def _assert_share(events, probability):
    assert abs(events.mean() - probability) < SIGMAS * np.sqrt(probability * (1 - probability) / events.size)


@pytest.mark.essential
def test_pattern_is_the_references_and_random(implementation):
    if servable_part(_call(), implementation) is None:
        return
    kept = dropout_pattern(_call(), implementation)
    np.testing.assert_array_equal(kept, dropout_pattern(_call()))
    _assert_share(kept, 1 - RATE)
    for axis, size in enumerate(kept.shape):
        # Neighbours along the batch, the heads, the queries and the keys are independent.
        even, odd = (kept.take(np.arange(start, size, 2), axis) for start in (0, 1))
        _assert_share(even & odd, (1 - RATE) ** 2)
    for axis in (-1, -2):
        variance = kept.sum(axis).var() / (kept.shape[axis] * RATE * (1 - RATE))
        assert abs(variance - 1) < SIGMAS * np.sqrt(2 * kept.shape[axis] / kept.size)


def test_another_key_gives_an_independent_pattern():
    _assert_share(dropout_pattern(_call(seed=0)) & dropout_pattern(_call(seed=1)), (1 - RATE) ** 2)


def test_broadcast_keys_share_their_pattern():
    kept = dropout_pattern(_call(dropout_rng="1n"))
    np.testing.assert_array_equal(kept[0], kept[1])
    _assert_share(kept[0, 0] & kept[0, 1], (1 - RATE) ** 2)
