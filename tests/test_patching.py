"""`patch_jax_nn`, and Keras through it."""

import functools
import os

import jax
import numpy as np
import pytest

import jaxflash

os.environ["KERAS_BACKEND"] = "jax"

X = np.random.default_rng(0).standard_normal((2, 24, 16), np.float32)


def test_the_patch_holds_until_it_is_closed():
    original = jax.nn.dot_product_attention

    def program(implementation):
        attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
        return jax.jit(attend).lower(X, X, X).as_text()

    with jaxflash.patch_jax_nn():
        assert all("custom_call @jaxflash" in program(name) for name in (None, "xla", "cudnn"))
        assert "custom_call @jaxflash" not in program("reference")
    assert jax.nn.dot_product_attention is original


@pytest.mark.parametrize(
    ("layer", "sizes", "options"),
    [
        ("MultiHeadAttention", {"num_heads": 2, "key_dim": 8}, {"use_causal_mask": True}),
        (
            "GroupQueryAttention",
            {"head_dim": 4, "num_query_heads": 4, "num_key_value_heads": 2},
            {"attention_mask": np.broadcast_to(np.arange(24) % 5 < 3, (2, 24, 24))},
        ),
    ],
)
def test_keras_trains_on_the_kernels(layer, sizes, options):
    import keras

    layer = getattr(keras.layers, layer)(**sizes)
    layer.build(X.shape, X.shape)
    weights = [weight.value for weight in layer.trainable_variables]

    def step():
        def loss(weights):
            return jax.numpy.sin(layer.stateless_call(weights, [], X, X, **options)[0]).sum()

        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(jax.value_and_grad(loss)).lower(weights)
        return lowered.as_text().count("custom_call @jaxflash"), jax.tree.leaves(lowered.compile()(weights))

    with jaxflash.patch_jax_nn():
        kernels, found = step()
    stock_kernels, expected = step()
    assert (kernels, stock_kernels) == (2, 0)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
