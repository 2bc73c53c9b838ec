"""`score_mod` and `mask_mod` in the Flax modules."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxflash.flax
from jaxflash import masks

TOKENS = 6
X = np.random.default_rng(0).standard_normal((2, TOKENS, 16), np.float32)
TABLE = np.random.default_rng(1).standard_normal((8, 2), np.float32)
DISTANCE = np.subtract.outer(np.arange(TOKENS), np.arange(TOKENS))


def test_one_function_serves_training_and_decoding():
    functions = {"score_mod": lambda s, b, h, q, k: s + jnp.sin(q + 2.0 * k + h), "mask_mod": masks.chunks(4)}
    layer = jaxflash.flax.nnx.MultiHeadAttention(2, 16, is_causal=True, rngs=nnx.Rngs(0), **functions)
    whole = layer(X, decode=False)
    unmodified = jaxflash.flax.nnx.MultiHeadAttention(2, 16, is_causal=True, rngs=nnx.Rngs(0))(X, decode=False)
    assert not np.allclose(whole, unmodified, atol=1e-2)
    layer.init_cache(X.shape)
    steps = [layer(X[:, start : start + 3], decode=True) for start in (0, 3)]
    np.testing.assert_allclose(jnp.concatenate(steps, 1), whole, atol=1e-5)


def test_a_linen_module_learns_a_table():
    module = jaxflash.flax.linen.MultiHeadAttention
    variables = jax.jit(module(2).init)(jax.random.key(0), X)

    def by_function(table):
        return module(2, score_mod=lambda s, b, h, q, k: s + table[(q - k) % 8, h]).apply(variables, X).var()

    def by_bias(table):
        return module(2).apply(variables, X, bias=table[DISTANCE % 8].transpose(2, 0, 1)).var()

    got, expected = (jax.jit(jax.grad(loss))(TABLE) for loss in (by_function, by_bias))
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(got, expected, atol=1e-6)
