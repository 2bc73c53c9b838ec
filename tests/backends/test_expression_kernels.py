"""The CPU kernels' interpreter of `score_mod` and `mask_mod` on every instruction set, and Pallas's evaluation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import assert_close, inputs, normal, results
from contract.random_functions import TABLES, random_mask, random_score

import jaxflash
from jaxflash.backends import cpu

pytestmark = pytest.mark.usefixtures("on_the_host")
slow = pytest.mark.slow
PALLAS = pytest.param("pallas", marks=slow)
KERNELS = ["avx512", "avx2", "portable", PALLAS]


@pytest.fixture
def attend(request, monkeypatch):
    """`attention` on Pallas, or on the CPU kernels with an instruction set and five threads."""
    if request.param == "pallas":
        yield functools.partial(jaxflash.attention, implementation="pallas", precision="highest")
        return
    if request.param != "cpu":
        if request.param not in cpu.instruction_sets():
            pytest.skip(f"this processor lacks {request.param}")
        monkeypatch.setenv("JAXFLASH_CPU_ISA", request.param)
    monkeypatch.setenv("JAXFLASH_CPU_THREADS", "5")
    jax.clear_caches()  # the variables are read while lowering
    yield functools.partial(jaxflash.attention, implementation="cpu")
    jax.clear_caches()


reference = functools.partial(jaxflash.attention, implementation="reference")

FUNCTIONS = [
    *(jnp.floor, jnp.round, jnp.sqrt, jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, jax.lax.erf, jnp.sin, jnp.cos),
    lambda x: jnp.minimum(jnp.log(x), 1),
    lambda x: jnp.maximum(1, jnp.log(x)),
    lambda x: jnp.arctan2(x, 2 - x),
    lambda x: abs(x) ** jnp.tanh(x),
    lambda x: 1 / (1 + jnp.exp(x)),
    lambda x: x.astype(jnp.int32) // 7 * 1.0,
    lambda x: x.astype(jnp.int32) % 1_000_003 * 1.0,
]


def test_the_reference_gives_the_function_an_exact_zero():
    zeros = np.zeros((1, 1, 1), np.float32)
    _, lse = reference(zeros, zeros, zeros, score_mod=lambda score, *_: jnp.sign(score), return_residual=True)
    assert abs(lse.item()) < 1e-30


@pytest.mark.parametrize("attend", KERNELS, indirect=True)
def test_each_operation_rounds_like_float32(attend):
    """With one key, L is the new score. Each head tries one function."""
    sizes = np.concatenate([np.geomspace(1e-12, 2e9, 150), np.arange(0, 12, 0.25), [88.5, 89, 2**23 - 0.5]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)

    def score_mod(score, batch, head, query, key):
        return jnp.select([head == at for at in range(len(FUNCTIONS))], [one(score) for one in FUNCTIONS])

    ones = np.ones((1, 1, 1), np.float32)
    query = np.broadcast_to(x[:, None, None], (len(x), len(FUNCTIONS), 1))
    found = attend(query, ones, ones, score_mod=score_mod, return_residual=True)[1]
    expected = np.array(jax.jit(lambda x: jnp.stack([one(x) for one in FUNCTIONS], 1))(x))
    expected[expected == np.inf] = np.nan  # as in any softmax
    # The error of exp grows with its argument, whose own rounding does as much.
    rtol = 6e-7 + 1e-7 * np.minimum(np.abs(x), 90)[:, None]
    wrong = np.argwhere(~np.isclose(found, expected, rtol, atol=1e-30, equal_nan=True))
    assert not wrong.size, [(at, x[row], float(found[row, at]), expected[row, at]) for row, at in wrong]


def _random(seed):
    return lambda *tables: {"score_mod": random_score(seed, tables), "mask_mod": random_mask(seed)}


@pytest.mark.parametrize(
    ("attend", "seed"),
    [
        pytest.param(kernel, seed, marks=[slow] * (seed > 2))
        for seed, kernel in enumerate(["avx512", "avx2", "portable"] * 3 + ["pallas"])
    ],
    indirect=["attend"],
)
def test_random_functions(attend, seed):
    arrays = inputs(150, 200)
    expected = results(reference, _random(seed), arrays, TABLES)
    assert_close(results(attend, _random(seed), arrays, TABLES), expected, np.float32)


@pytest.mark.parametrize("attend", ["cpu", PALLAS], indirect=True)
def test_gradients_beside_a_bias_for_each_row_repeat_their_bits(attend):
    def make(bias, sinks, table):
        def score_mod(score, batch, head, query, key):
            return jnp.tanh(score) * table[head, (key - query) % 50]

        options = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "softcap": 2.0, "is_causal": True}
        return {"score_mod": score_mod, "bias": bias, "sinks": sinks, **options}

    # One KV head, so that the threads share its rows and keys.
    arrays = normal(0, 1, 200, 3, 16), normal(1, 1, 200, 1, 16), normal(2, 1, 200, 1, 16)
    tables = normal(3, 3, 200, 1), normal(4, 3), normal(5, 3, 50)
    found = results(attend, make, arrays, tables)
    assert_close(found, results(reference, make, arrays, tables), np.float32)
    if attend.keywords["implementation"] == "cpu":
        np.testing.assert_equal(*jax.device_get((results(attend, make, arrays, tables), found)))


@pytest.mark.parametrize("attend", ["cpu", PALLAS], indirect=True)
def test_hidden_tiles_are_never_read(attend):
    """They hold NaN here, which a product with zero weights would spread. There are more than 64 tiles."""

    def make():
        return {"mask_mod": lambda batch, head, query, key: (key < 128 - query) | (key >= 4352 + query * head)}

    query, key, value = (np.array(array) for array in inputs(40, 4500, (1,), size=8))
    expected = results(reference, make, (query, key, value), ())
    key[:, 128:4352] = value[:, 128:4352] = np.nan
    assert_close(results(attend, make, (query, key, value), ()), expected, np.float32)
