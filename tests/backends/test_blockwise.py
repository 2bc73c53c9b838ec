"""The blockwise backend across the seams of its blocks, which the shared suite's short calls seldom reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close, attend, make, with_gradients

import jaxflash
from jaxflash.backends.blockwise import grid
from jaxflash.backends.reference import formula

pytestmark = pytest.mark.usefixtures("on_the_host")


@pytest.fixture
def blocks_of_four(monkeypatch):
    monkeypatch.setattr(grid, "CPU_BLOCK_TOKENS", 4)


def assert_as_the_reference(function, *arguments):
    names = ("blockwise", "reference")
    assert_close(*(jax.jit(functools.partial(function, name))(*arguments) for name in names))


def test_every_option_with_overlapping_last_blocks(blocks_of_four):
    arrays = make(queries=11, keys=14, bias=(1, 4), mask=(2, 1))
    assert_as_the_reference(lambda name, a: with_gradients(functools.partial(attend, implementation=name))(a), arrays)


@pytest.mark.slow
def test_packed_sequences_with_a_window_and_padding(blocks_of_four):
    arrays = make((), queries=19, keys=23, only=("sinks",))
    arrays |= {name: arrays[name].at[-2:].set(np.nan) for name in ("query", "key", "value")}
    bounds = np.array([0, 2, 2, 13, 17]), np.array([0, 9, 11, 12, 21])
    options = {"local_window_size": (3, 1), "align": "bottom_right", "return_residual": True}

    def packed(name, a):
        return jaxflash.attention_varlen(
            **a, cu_seqlens_q=bounds[0], cu_seqlens_k=bounds[1], implementation=name, **options
        )

    assert_as_the_reference(lambda name, a: with_gradients(functools.partial(packed, name))(a), arrays)


@pytest.mark.parametrize("page_size", [2, 6])
def test_pages(blocks_of_four, page_size):
    query, key, value = make(queries=5, keys=30, only=()).values()
    pools = [array.reshape(-1, page_size, 2, 8) for array in (key, value)]
    table, lengths = np.array([[3, 0, 7, 1, 9], [8, 2, 4, -5, 99]]), np.array([5 * page_size - 1, 3 * page_size])
    assert_as_the_reference(lambda name: jaxflash.paged_attention(query, *pools, table, lengths, implementation=name))


@pytest.mark.parametrize(
    "options, blocks",
    [
        ({"is_causal": True}, 10),
        ({"local_window_size": (2, 0)}, 7),
        ({"key_value_seq_lengths": np.array([5])}, 8),
        ({"segment_ids": np.arange(16)[None] // 8}, 8),
    ],
    ids=["causal", "window", "lengths", "segments"],
)
def test_hidden_blocks_are_skipped(blocks_of_four, monkeypatch, options, blocks):
    visits, forward = [], formula.forward

    def counted(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return forward(*arguments)

    monkeypatch.setattr(formula, "forward", counted)
    ones = np.ones((1, 16, 1, 3), np.float32)
    jax.jit(lambda x: jaxflash.attention(x, x, x, implementation="blockwise", **options))(ones).block_until_ready()
    jax.effects_barrier()
    assert len(visits) == blocks


def test_memory_is_linear():
    query = jax.ShapeDtypeStruct((1, 16384, 2, 64), jnp.float32)
    gradient = jax.grad(lambda x: jnp.sin(jaxflash.attention(x, x, x, implementation="blockwise")).sum())
    assert jax.jit(gradient).lower(query).compile().memory_analysis().temp_size_in_bytes < 8 * 4 * query.size
