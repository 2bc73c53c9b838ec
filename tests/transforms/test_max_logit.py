"""`return_max_logit` and traced windows under JAX's transformations, on meshes and round the ring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxflash

pytestmark = pytest.mark.usefixtures("on_the_host")
ARRAYS = QUERY, KEY, VALUE = tuple(np.random.default_rng(0).standard_normal((3, 2, 12, 2, 4), np.float32))


def plain(query, key, value, left):
    distance = np.arange(12)[:, None] - np.arange(12)
    scores = jnp.where((distance >= 0) & (distance <= left), jnp.einsum("btnd,bsnd->bnts", query, key) / 2, -jnp.inf)
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), value), jax.lax.stop_gradient(scores.max((2, 3)))


def ours(query, key, value, left, attend=jaxflash.attention, **options):
    return attend(query, key, value, is_causal=True, local_window_size=(left, 0), return_max_logit=True, **options)


def results(attend, left=3):
    """The largest scores are part of the loss, and must add nothing to its gradient."""

    def loss(arrays, left):
        out, largest = attend(*arrays, left)
        return jnp.sin(out).sum() + (largest**2).sum(), (out, largest)

    return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(ARRAYS, left))


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5, strict=True), found, expected)


def on_a_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])

    def attend(query, key, value, left):
        place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return ours(*place((query, key, value), jax.P("data", None, "model")), left)

    with jax.set_mesh(mesh):
        return results(attend)


def round_a_ring(*arguments):
    local = functools.partial(ours, attend=jaxflash.ring_attention, axis_name="ring")
    mesh, tokens = jax.sharding.Mesh(jax.devices("cpu")[:3], "ring"), jax.P(None, "ring")
    return jax.shard_map(local, mesh=mesh, in_specs=(*[tokens] * 3, jax.P()), out_specs=(tokens, jax.P()))(*arguments)


ROUTES = {
    "jit": lambda: results(ours),
    "checkpoint": lambda: results(jax.checkpoint(ours, policy=jaxflash.remat_policy)),
    "vmap": lambda: results(jax.vmap(ours, (0, 0, 0, None))),
    "forward mode": lambda: results(functools.partial(ours, forward_mode=True)),
    "automatic mesh": lambda: on_a_mesh(jax.sharding.AxisType.Auto),
    "explicit mesh": lambda: on_a_mesh(jax.sharding.AxisType.Explicit),
    "ring": lambda: results(round_a_ring),
}


@pytest.fixture(scope="module")
def expected():
    with jax.default_device(jax.devices("cpu")[0]):
        return results(plain)


@pytest.mark.parametrize("route", ROUTES)
def test_results_and_gradients(route, expected):
    assert_close(ROUTES[route](), expected)


def test_the_tangent_of_the_largest_score_is_zero():
    def tangents(attend):
        return jax.jit(lambda left: jax.jvp(lambda query: attend(query, KEY, VALUE, left), (QUERY,), (KEY,)))(3)

    assert_close(tangents(functools.partial(ours, forward_mode=True)), tangents(plain))


def test_each_layer_of_a_scan_and_each_entry_of_a_vmap_has_its_own_window():
    lefts = np.array([2, 2**31 - 1, 0], np.int32)
    expected = jax.jit(jax.vmap(functools.partial(plain, *ARRAYS)))(lefts)
    assert_close(jax.lax.map(functools.partial(ours, *ARRAYS), lefts), expected)
    assert_close(jax.vmap(functools.partial(ours, *ARRAYS))(lefts), expected)


@pytest.mark.parametrize("form", [lambda side: side, lambda side: (side, 2), lambda side: jnp.stack([side, side])])
def test_a_traced_window_has_the_forms_of_a_static_one(form):
    found = jax.jit(lambda side: jaxflash.attention(*ARRAYS, local_window_size=form(side)))(np.uint8(2))
    assert_close(found, jaxflash.attention(*ARRAYS, local_window_size=2))


def test_a_negative_traced_side_is_zero_and_checkify_reports_it():
    checked = jax.jit(checkify.checkify(functools.partial(ours, *ARRAYS)))
    error, (out, _) = checked(-1)
    assert "local_window_size must not be negative, but its left side is" in error.get()
    assert_close(out, VALUE)
    assert checked(0)[0].get() is None


@pytest.mark.parametrize("window", [np.float32(2), np.ones((2, 2), np.int32), np.ones(3, np.int32), np.True_])
def test_a_bad_traced_window_is_named(window):
    with pytest.raises((TypeError, ValueError), match="local_window_size must be an int or a pair"):
        jax.jit(lambda window: jaxflash.attention(*ARRAYS, local_window_size=window))(window)


def test_largest_scores_that_nothing_reads_are_not_computed():
    def program(**options):
        return jax.jit(lambda query: jaxflash.attention(query, KEY, VALUE, **options)[0]).lower(QUERY).as_text()

    assert "tensor<2x12x2xf32>" not in program(return_max_logit=True)


def test_rows_with_no_key_are_no_fault_to_debug_infs():
    def largest(query):
        return jaxflash.attention(query, KEY, VALUE, is_causal=True, query_offset=-1, return_max_logit=True)[1].sum()

    with jax.debug_infs(True):
        assert np.isfinite(jax.value_and_grad(largest)(QUERY)[0])
