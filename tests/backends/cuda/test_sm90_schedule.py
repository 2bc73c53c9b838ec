"""The Hopper backward pass keeps the card busy, by its cost model."""

import statistics

import jax
import jax.numpy as jnp
import pytest

from jaxflash.backends.cuda import sm90
from jaxflash.backends.cuda.sm90 import uneven
from jaxflash.core.spec import Operands, Spec, Wanted


@pytest.mark.parametrize(
    "shape", [(3, 3000, 28, 4, 128), (2, 8192, 32, 8, 128), (1, 32768, 16, 4, 128), (4, 3186, 16, 2, 96)], ids=str
)
def test_a_few_heavy_tiles_are_cut_up(shape):
    mean, busiest = uneven.steps(uneven.Shape(*shape))
    assert mean <= busiest < mean / 0.85


@pytest.mark.parametrize("shape", [(7, 10352, 10, 2, 128), (3, 20000, 28, 4, 96), (4, 8192, 32, 4, 128)], ids=str)
def test_many_long_sums_take_a_few_heads_at_a_time(shape):
    """Taken all at once, they would fall out of L2."""
    batch, tokens, heads, kv_heads, size = shape
    arrays = (jax.ShapeDtypeStruct((batch, tokens, n, size), jnp.bfloat16) for n in (heads, kv_heads, kv_heads))
    assert sm90.backward(Spec(right=0), Operands(*arrays), 90, Wanted()).settings["keys_section"] == 1


@pytest.mark.slow
def test_no_random_shape_leaves_much_of_the_card_idle():
    found = uneven.search(400)
    assert found[0][0] > 0.7, found[0]
    assert statistics.mean(share for share, _ in found) > 0.93
