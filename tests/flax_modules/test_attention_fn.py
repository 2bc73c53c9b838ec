"""`jaxflash.flax.dot_product_attention` inside Flax's own modules."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxflash
from jaxflash.flax import dot_product_attention

X = np.random.default_rng(0).standard_normal((2, 3, 6, 16), np.float32)
HEADS = X.reshape(2, 3, 6, 2, 8)
CAUSAL = np.tril(np.ones((2, 3, 1, 6, 6), np.float32))
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


@functools.cache
def linen_variables():
    return jax.jit(linen.MultiHeadAttention(2).init)(jax.random.key(0), X)


def test_linen_gives_the_same_outputs_and_gradients_with_a_float_mask_and_two_batch_axes():
    def run(**arguments):
        def loss(variables):
            out = linen.MultiHeadAttention(2, **arguments).apply(variables, X, mask=CAUSAL)
            return jnp.sin(out).mean(), out

        return jax.grad(loss, has_aux=True)(linen_variables())

    linen_variables()
    jax.tree.map(assert_close, *jax.jit(lambda: (run(attention_fn=dot_product_attention), run()))())


def test_nnx_gives_the_same_outputs_with_grouped_heads_and_is_causal():
    def run(**arguments):
        layer = nnx.MultiHeadAttention(4, 16, num_kv_heads=2, decode=False, rngs=nnx.Rngs(0), **arguments)
        return layer(X[0], is_causal=True)

    assert_close(*jax.jit(lambda: (run(attention_fn=dot_product_attention), run()))())


def test_flaxs_own_decode_step_sees_the_whole_cache_despite_is_causal():
    layer = linen.MultiHeadAttention(
        2, decode=True, attention_fn=functools.partial(dot_product_attention, is_causal=True)
    )
    variables = linen_variables()

    def step(cache, token):
        out, cache = layer.apply(variables | cache, token[..., None, :], mutable="cache")
        return cache, out[..., 0, :]

    @jax.jit
    def run():
        _, out = jax.lax.scan(step, {"cache": layer.init(jax.random.key(0), X)["cache"]}, np.moveaxis(X, -2, 0))
        return jnp.moveaxis(out, 0, -2), linen.MultiHeadAttention(2).apply(variables, X, mask=CAUSAL)

    assert_close(*run())


def test_options_reach_attention():
    options = {"sinks": np.float32([1, -1]), "local_window_size": (2, 0), "softcap": 3.0}
    out = dot_product_attention(HEADS, HEADS, HEADS, precision=("default", "highest"), **options)
    assert_close(out, jaxflash.attention(HEADS, HEADS, HEADS, implementation="reference", **options))


def test_inputs_are_promoted_as_in_flax():
    def dtype_of(**arguments):
        attend = functools.partial(dot_product_attention, **arguments)
        return jax.eval_shape(attend, HEADS.astype(jnp.bfloat16), HEADS, HEADS).dtype

    assert dtype_of() == jnp.float32
    assert dtype_of(dtype=jnp.bfloat16) == jnp.bfloat16


@pytest.mark.parametrize(
    ("broadcast", "make_key"), [(True, jax.random.key), (True, jax.random.PRNGKey), (False, jax.random.key)]
)
def test_broadcast_dropout_shares_one_pattern(broadcast, make_key):
    zeros = np.zeros((2, 16, 2, 16), np.float32)
    one_hot = zeros + np.eye(16, dtype=np.float32)[:, None]
    weights = dot_product_attention(
        zeros, zeros, one_hot, broadcast_dropout=broadcast, dropout_rng=make_key(0), dropout_rate=0.5
    )
    patterns = (np.asarray(weights) > 0).transpose(0, 2, 1, 3).reshape(4, -1)
    assert 0.35 < patterns.mean() < 0.65
    assert len(np.unique(patterns, axis=0)) == (1 if broadcast else 4)


def test_a_seed_in_place_of_a_key_is_named():
    with pytest.raises(TypeError, match="dropout_rng must be a PRNG key"):
        dot_product_attention(HEADS, HEADS, HEADS, dropout_rng=0, dropout_rate=0.5)


def test_linen_passes_on_what_must_raise():
    def trace(layer, **arguments):
        jax.eval_shape(functools.partial(layer.apply, **arguments), linen_variables(), X)

    module = functools.partial(linen.MultiHeadAttention, 2, attention_fn=dot_product_attention)
    with pytest.raises(ValueError, match="sow_weights"):
        trace(module(), sow_weights=True)
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        trace(module(qk_attn_weights_einsum_cls=lambda: jnp.einsum))


@pytest.mark.parametrize(
    ("name", "option"),
    [("local_window_size", 2), ("alibi_slopes", np.ones(2)), ("input_positions", np.arange(1))],
)
def test_a_decode_step_refuses_what_needs_a_position(name, option):
    with pytest.raises(ValueError, match=name):
        dot_product_attention(HEADS[:, :, :1], HEADS, HEADS, mask=np.ones(6), **{name: option})


def test_jaxflash_imports_without_flax_and_says_how_to_get_it():
    script = "import sys; sys.modules['flax'] = None; import jaxflash; print('imported'); import jaxflash.flax"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout == "imported\n"
    assert "jaxflash[flax]" in result.stderr
