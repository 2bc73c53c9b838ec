"""Calls of one shape share traced rules. None may see what belongs to another, so no test here clears a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash

AGAIN = {
    "checkpoint": jax.checkpoint,
    "vmap": lambda loss: lambda *arrays: jax.vmap(loss)(*(array[None] for array in arrays)).sum(),
    "scan": lambda loss: lambda *arrays: jax.lax.map(lambda one: loss(*one), [array[None] for array in arrays]).sum(),
    "cond": lambda loss: lambda *arrays: jax.lax.cond(arrays[0].sum() < jnp.inf, loss, lambda *_: 0.0, *arrays),
}


def loss_of(attention):
    return lambda query, key, value: jnp.sin(attention(query, key, value, precision="highest")).sum()


def plain(query, key, value, precision):
    weights = jax.nn.softmax(jnp.einsum("btnd,bsnd->bnts", query, key, precision=precision) / 2)
    return jnp.einsum("bnts,bsnd->btnd", weights, value, precision=precision)


@pytest.mark.parametrize("again", AGAIN)
def test_a_call_that_wants_fewer_gradients_takes_none_from_the_next(again):
    # A length of its own, so that each case starts on rules that nothing has traced.
    arrays = jax.random.normal(jax.random.key(0), (3, 1, 8 + list(AGAIN).index(again), 2, 4))
    loss = loss_of(jaxflash.attention)
    jax.grad(loss, (0, 1, 2))(*arrays)
    jax.grad(loss, 0)(*arrays)
    gradients = jax.grad(AGAIN[again](loss), (0, 1, 2))(*arrays)
    np.testing.assert_allclose(gradients, jax.grad(loss_of(plain), (0, 1, 2))(*arrays), atol=1e-5)
