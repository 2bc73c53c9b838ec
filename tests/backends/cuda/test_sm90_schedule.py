"""The Hopper backward pass keeps the card busy, by its cost model."""

import statistics

import pytest

from jaxflash.backends.cuda.sm90 import uneven


@pytest.mark.parametrize(
    "shape", [(3, 3000, 28, 4, 128), (2, 8192, 32, 8, 128), (1, 32768, 16, 4, 128), (4, 3186, 16, 2, 96)], ids=str
)
def test_a_few_heavy_tiles_are_cut_up(shape):
    mean, busiest = uneven.steps(uneven.Shape(*shape))
    assert mean <= busiest < mean / 0.85


@pytest.mark.slow
def test_no_random_shape_leaves_much_of_the_card_idle():
    found = uneven.search(400)
    assert found[0][0] > 0.7, found[0]
    assert statistics.mean(share for share, _ in found) > 0.93
