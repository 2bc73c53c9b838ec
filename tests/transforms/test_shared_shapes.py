"""Calls of one shape share traced rules. None may see what belongs to another, so no test here clears a cache."""

import functools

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


def three_layers(attention):
    """Trains all of a call's inputs, then its query alone, then all again under `checkpoint`."""

    def loss(query, key, value):
        one = loss_of(attention)
        frozen = jax.lax.stop_gradient((key, value))
        return one(query, key, value) + one(2 * query, *frozen) + jax.checkpoint(one)(key, value, query)

    return jax.jit(jax.grad(loss, (0, 1, 2)))


def on_a_mesh(axis_type, arrays):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])):
        return three_layers(jaxflash.attention)(*jax.device_put(arrays, jax.P("data", None, "model")))


def exported(arrays):
    export = jax.export.export(three_layers(jaxflash.attention), disabled_checks=jaxflash.export_checks())
    return export(*arrays).call(*arrays)


def round_a_ring(arrays):
    def ring(*arrays, precision):
        local = functools.partial(jaxflash.ring_attention, axis_name="ring", precision=precision)
        mesh, tokens = jax.sharding.Mesh(jax.devices("cpu")[:2], "ring"), jax.P(None, "ring")
        return jax.shard_map(local, mesh=mesh, in_specs=tokens, out_specs=tokens)(*arrays)

    return three_layers(ring)(*arrays)


def packed(arrays):
    def varlen(*arrays, precision):
        flat = (array.reshape(12, 2, 4) for array in arrays)
        return jaxflash.attention_varlen(*flat, np.array([0, 6, 12]), precision=precision)

    return three_layers(varlen)(*arrays)


ROUTES = {
    "automatic mesh": functools.partial(on_a_mesh, jax.sharding.AxisType.Auto),
    "explicit mesh": functools.partial(on_a_mesh, jax.sharding.AxisType.Explicit),
    "export": exported,
    "ring": round_a_ring,
    "varlen": packed,
}
PLAIN_LAYERS = three_layers(plain)


@pytest.mark.parametrize("route", ROUTES)
def test_a_frozen_layer_takes_no_gradient_from_its_neighbours(route):
    arrays = tuple(np.random.default_rng(0).standard_normal((3, 2, 6, 2, 4), np.float32))
    np.testing.assert_allclose(jax.device_get(ROUTES[route](arrays)), PLAIN_LAYERS(*arrays), atol=1e-5)
