"""However a function spells its lookups, it reads the same elements, in linear memory, in every kind of call."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import check, inputs, normal, packed_calls

import jaxflash
from jaxflash import masks, scores

pytestmark = pytest.mark.usefixtures("on_the_host")
BOUNDS = np.int32([0, 9, 9, 24])

# Each reads a table `[sequences, heads, tokens]`. Some indices are negative or beyond it.
SPELLINGS = {
    "chained": lambda t, b, h, q, k: t[b][h][k] * t[b][h][q],
    "by distance": lambda t, b, h, q, k: t[b][h, 2 * (k - q)],
    "a row by the query": lambda t, b, h, q, k: t[q // 5 - 1][1][k],
    "a middle axis first": lambda t, b, h, q, k: t[:, q % 7][b][q ^ k],
    "a fixed element": lambda t, b, h, q, k: t[b][h][3] * k + t[k - q][0, 2],
    "a matrix of both tokens": lambda t, b, h, q, k: jnp.array([[q, t[b][h][k]], [t[b][h][q], k]])[0][1],
    "computed rows": lambda t, b, h, q, k: jnp.cumsum(t[b, h])[k] - jnp.tanh(t[b] * t[b][h][b])[0][q],
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("is_packed, reproducible", [(False, False), (True, False), (True, True)])
def test_values_and_gradients(name, is_packed, reproducible):
    def make(table):
        return {"score_mod": lambda s, *pair: s + 0.3 * SPELLINGS[name](table, *pair)}

    if is_packed:
        calls = packed_calls(BOUNDS, BOUNDS, reproducible=reproducible)
        check("cpu", make, inputs(24, 24, (), size=8), normal(3, 3, 4, 24), **calls)
    else:
        check("cpu", make, inputs(24, 24, size=8), normal(3, 3, 4, 24))


def every_kind_of_call(tokens):
    """Functions of a query `[tokens, 2, 8]`, ints `[5]` that stand for any metadata, and the options."""

    def ragged(x, ints, **options):
        pool, table = x.reshape(-1, 16, 2, 8), jnp.broadcast_to(ints[:4, None], (4, tokens // 16))
        return jaxflash.ragged_paged_attention(x, pool, pool, table, ints[1:], ints, **options)

    return {
        "dense": lambda x, ints, **options: jaxflash.attention(x, x, x, query_offset=ints[0], **options),
        "packed": lambda x, ints, **options: jaxflash.attention_varlen(x, x, x, ints, ints, **options),
        "ragged": ragged,
        "drafts": lambda x, ints, **options: ragged(x, ints, query_positions=jnp.resize(ints, tokens), **options),
    }


def traced(kind, tokens, spelling):
    def call(x, ints, table):
        return every_kind_of_call(tokens)[kind](x, ints, mask_mod=lambda *pair: spelling(table, *pair) > 0)

    return jax.jit(call).trace(jnp.zeros((tokens, 2, 8)), jnp.arange(5), jnp.zeros((4, 2, tokens)))


@pytest.mark.parametrize("kind", every_kind_of_call(0))
@pytest.mark.parametrize("name", SPELLINGS)
def test_memory_is_linear(name, kind):
    tokens = 8192
    with warnings.catch_warnings(action="error", category=UserWarning):
        compiled = traced(kind, tokens, SPELLINGS[name]).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * tokens


@pytest.mark.parametrize(
    "kind, spelling",
    [
        ("dense", lambda t, b, h, q, k: jnp.roll(t[0, 0], q)[k]),
        ("ragged", lambda t, b, h, q, k: jnp.searchsorted(t[b, h], q) - k),
    ],
)
def test_a_long_row_for_each_token_warns(kind, spelling):
    with pytest.warns(UserWarning, match=r"mask_mod makes an array of shape .*4096.* for each token at .*lookups.py"):
        traced(kind, 4096, spelling)


def test_ready_functions_combine_in_every_kind_of_call():
    marks = jnp.zeros((4, 64), int)
    mask = masks.any_of(masks.global_window(marks, 4), masks.bidirectional_spans(marks), masks.prefix_lm(marks[:, 0]))
    for call in every_kind_of_call(64).values():
        for buckets in (4, 32):
            options = {"mask_mod": mask, "score_mod": scores.t5_buckets(jnp.zeros((buckets, 2)))}
            out = jax.eval_shape(functools.partial(call, **options), jnp.zeros((64, 2, 8)), jnp.arange(5))
            assert out.shape == (64, 2, 8)


def test_the_sum_of_nothing_is_zero():
    def score_mod(s, b, h, q, k):
        nothing = q * k > jnp.zeros(0, int)
        return s * (nothing.sum() + 2 * nothing.any() + 3 * nothing.all())

    check("cpu", lambda: {"score_mod": score_mod}, inputs(24, 24, size=8))
