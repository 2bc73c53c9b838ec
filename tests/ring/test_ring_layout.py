"""The ring's schedule against a count of every pair of tokens, and the zigzag layout."""

import itertools

import jax
import numpy as np
import pytest

import jaxflash
from jaxflash.ring.schedule import Ring

ZIGZAG_OF_FOUR = np.array([0, 1, 14, 15, 2, 3, 12, 13, 4, 5, 10, 11, 6, 7, 8, 9])


def hops_of(ring):
    return [hop for trip in ring.trips() for hop in trip]


@pytest.mark.parametrize(("devices", "chunks"), list(itertools.product([1, 2, 5, 8], [1, 2])))
def test_the_schedule_visits_every_visible_pair_once_and_skips_the_hidden(devices, chunks):
    for sizes, window in itertools.product([(3, 3), (2, 5)], itertools.product([None, 0, 1, 3, 4, 11], repeat=2)):
        ring = Ring("ring", devices, chunks, *sizes, *window)
        distance = np.subtract.outer(*(np.arange(devices * chunks * size) for size in sizes))
        left, right = (np.inf if side is None else side for side in window)
        visible = (distance <= left) & (-distance <= right)
        visits = np.zeros(visible.shape, int)
        for pair, device, hop in itertools.product(ring.pairs(), range(devices), [0, *hops_of(ring)]):
            block = tuple(
                slice(start, start + n) for start, n in zip(ring.starts(pair, device, hop), sizes, strict=True)
            )
            assert ring.sees(pair, device, hop) == visible[block].any()
            visits[block] += 1
        assert (visits[visible] == 1).all()


@pytest.mark.parametrize(
    ("chunks", "window", "hops"),
    [
        (1, (None, 0), [*range(1, 8)]),
        (1, (16, 0), [1]),
        (1, (17, 1), [1, 2, -1]),
        (2, (4, 0), [1, -1]),
        (1, (0, 0), []),
    ],
)
def test_keys_travel_no_further_than_the_window_reaches(chunks, window, hops):
    assert hops_of(Ring("ring", 8, chunks, 16, 16, *window)) == hops


def test_zigzag_gives_every_device_two_causal_pairs_at_every_hop():
    ring = Ring("ring", 8, 2, 4, 4, None, 0)
    assert (sum(ring.sees(pair, *ring.cases(range(1, 8))) for pair in ring.pairs()) == 2).all()


def test_zigzag_of_a_whole_array_and_of_shards():
    mesh = jax.make_mesh((4,), ("ring",), devices=jax.devices("cpu")[:4])
    tokens = jax.device_put(np.arange(16)[None], jax.NamedSharding(mesh, jax.P(None, "ring")))

    def there_and_back(tokens, **where):
        reordered = jaxflash.to_zigzag(tokens, **where)
        return reordered, jaxflash.from_zigzag(reordered, **where)

    in_shards = jax.shard_map(lambda x: there_and_back(x, axis_name="ring"), mesh=mesh, out_specs=jax.P(None, "ring"))
    for reordered, restored in (
        there_and_back(np.arange(16), devices=4, axis=-1),
        there_and_back(tokens, devices=4),
        jax.jit(in_shards)(tokens),
    ):
        np.testing.assert_array_equal(np.ravel(reordered), ZIGZAG_OF_FOUR)
        np.testing.assert_array_equal(np.ravel(restored), np.arange(16))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "either devices"),
        ({"devices": "ring"}, ValueError, "positive int"),
        ({"devices": 0}, ValueError, "positive int"),
        ({"devices": True}, ValueError, "positive int"),
        ({"devices": 4}, ValueError, "multiple of 8 tokens"),
        ({"devices": 2, "axis": 2}, ValueError, "axis 2"),
        ({"devices": 2, "axis": None}, TypeError, "axis must be an int"),
        ({"devices": 2, "x": {"tokens": np.zeros((1, 12))}}, TypeError, "x must be an array"),
    ],
)
def test_bad_zigzag_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxflash.to_zigzag(**{"x": np.zeros((1, 12))} | arguments)
