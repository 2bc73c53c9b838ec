"""`jaxflash.masks` and `jaxflash.scores`, each against a dense array that NumPy builds in another way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import inputs, normal

import jaxflash
from jaxflash import masks, scores

pytestmark = pytest.mark.usefixtures("on_the_host")
TOKENS = 48
CAUSAL, ONES = np.tri(TOKENS, dtype=bool), np.ones((TOKENS, TOKENS), bool)
CHOSEN = np.random.default_rng(0).random((2, 4, 6, 3)) < 0.5
GLOBAL = np.isin(np.arange(TOKENS), [0, 29])
SPANS = np.int32([-1] * 5 + [4] * 10 + [-1] * 9 + [0] * 20 + [1] * 4)


def squares(blocks, *sizes):
    return np.kron(blocks, np.ones(sizes)) > 0


def with_true(dense, *places):
    dense = dense.copy()
    for place in places:
        dense[place] = True
    return dense


def neighbours(shape, window):
    dense = np.zeros((*shape, *shape), bool)
    for centre in np.ndindex(shape):
        starts = (
            min(range(size - extent + 1), key=lambda start: abs(start + extent // 2 - at))
            for at, size, extent in zip(centre, shape, window, strict=True)
        )
        dense[centre][tuple(slice(start, start + extent) for start, extent in zip(starts, window, strict=True))] = True
    return dense.reshape(TOKENS, TOKENS)


def t5_bias(table, bidirectional, max_distance):
    """By the logarithm of T5's paper."""
    ahead = np.arange(TOKENS) - np.arange(TOKENS)[:, None]
    buckets = len(table) // (1 + bidirectional)
    distance, exact = abs(ahead) if bidirectional else (-ahead).clip(0), buckets // 2
    far = exact + (np.log(distance.clip(1) / exact) / np.log(max_distance / exact) * (buckets - exact) + 1e-9) // 1
    bucket = np.where(distance < exact, distance, far.clip(0, buckets - 1)) + bidirectional * buckets * (ahead > 0)
    return table[bucket.astype(int)].transpose(2, 0, 1)


def swin_bias(table, height, width):
    grid, places = table.reshape(2 * height - 1, 2 * width - 1, -1), list(np.ndindex(height, width))
    pairs = [grid[y - v + height - 1, x - u + width - 1] for (y, x), (v, u) in itertools.product(places, places)]
    return np.reshape(pairs, (TOKENS, TOKENS, -1)).transpose(2, 0, 1)


MASKS = {
    "prefix_lm": (
        lambda: masks.prefix_lm(np.int32([7, 30])),
        np.stack([with_true(CAUSAL, np.s_[:, :length]) for length in (7, 30)])[:, None],
    ),
    "chunks": (lambda: masks.chunks(12), squares(np.eye(4), 12, 12)),
    "global_window": (
        lambda: masks.global_window(GLOBAL, 3),
        with_true(np.triu(np.tril(ONES, 3), -3), GLOBAL, np.s_[:, GLOBAL]),
    ),
    "dilated": (lambda: masks.dilated(2, 5), sum(np.eye(TOKENS, k=step) for step in range(-10, 11, 5)) > 0),
    "image": (lambda: masks.neighbourhood((6, 8), (3, 5)), neighbours((6, 8), (3, 5))),
    "video": (lambda: masks.neighbourhood((3, 4, 4), (2, 3, 1)), neighbours((3, 4, 4), (2, 3, 1))),
    "blocks": (lambda: masks.blocks(CHOSEN, (8, 16)), squares(CHOSEN, 8, 16)),
    "bidirectional_spans": (
        lambda: masks.bidirectional_spans(SPANS),
        with_true(CAUSAL, np.s_[5:15, 5:15], np.s_[24:44, 24:44], np.s_[44:, 44:]),
    ),
    "block_diffusion": (
        lambda: masks.block_diffusion(24, 4),
        squares(np.block([[np.eye(6), np.tri(6, k=-1)], [np.zeros((6, 6)), np.tri(6)]]), 4, 4),
    ),
    "all_of and any_of": (
        lambda: masks.any_of(masks.chunks(16), masks.all_of(masks.prefix_lm(0), masks.chunks(24))),
        squares(np.eye(3), 16, 16) | (CAUSAL & squares(np.eye(2), 24, 24)),
    ),
}
T5, SWIN = normal(3, 16, 4), normal(4, 11 * 15, 4)
SCORES = {
    "t5 encoder": (lambda: scores.t5_buckets(T5, max_distance=32), t5_bias(T5, True, 32)),
    "t5 decoder": (lambda: scores.t5_buckets(T5, bidirectional=False, max_distance=40), t5_bias(T5, False, 40)),
    "swin": (lambda: scores.swin_table(SWIN, (6, 8)), swin_bias(SWIN, 6, 8)),
}


def assert_same_attention(function, dense):
    arrays = inputs(TOKENS, TOKENS, size=8)
    got = jax.jit(lambda *arrays: jaxflash.attention(*arrays, **function))(*arrays)
    dense = {name: np.broadcast_to(array, (2, 4, TOKENS, TOKENS)) for name, array in dense.items()}
    np.testing.assert_allclose(got, jaxflash.attention(*arrays, **dense), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    make, dense = MASKS[name]
    assert_same_attention({"mask_mod": make()}, {"mask": dense})


@pytest.mark.parametrize("name", SCORES)
def test_scores(name):
    make, dense = SCORES[name]
    assert_same_attention({"score_mod": make()}, {"bias": dense})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: masks.chunks(0), "size must be positive"),
        (lambda: masks.prefix_lm(np.zeros((2, 2), int)), "prefix_length must have the shape"),
        (lambda: masks.neighbourhood((4, 4), (5, 3)), "window must have a size"),
        (lambda: masks.blocks(np.ones(3), 8), "chosen must have the shape"),
        (lambda: scores.t5_buckets(jnp.zeros((2, 4))), "buckets for each direction"),
        (lambda: scores.swin_table(jnp.zeros((10, 4)), (2, 2)), "table"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
