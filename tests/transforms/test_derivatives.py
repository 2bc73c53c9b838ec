"""Forward mode and higher derivatives, under JAX's other transformations. tests/contract checks their accuracy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import DIFFERENTIABLE, assert_close, attend, make
from jax.test_util import check_grads

import jaxflash

pytestmark = pytest.mark.filterwarnings("error::jaxflash.FallbackWarning")
slow = pytest.mark.slow

ours = functools.partial(attend, forward_mode=True)
reference = functools.partial(attend, implementation="reference")


def direction_of(arrays, seed=1):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(arrays[name].shape, np.float32) for name in DIFFERENTIABLE if name in arrays}


def along(function, direction):
    """The derivative of a function of the arrays."""
    return lambda arrays: jax.jvp(lambda x: function(arrays | x), ({n: arrays[n] for n in direction},), (direction,))[1]


def gradient(function, names=DIFFERENTIABLE):
    """Of the sum of the sines of its results."""

    def total(inputs, arrays):
        return sum(jnp.sin(jnp.maximum(leaf, -9)).sum() for leaf in jax.tree.leaves(function(arrays | inputs)))

    return lambda arrays: jax.grad(total)({name: arrays[name] for name in names if name in arrays}, arrays)


def in_modes(modes, arrays):
    """Differentiates a function once for each letter, forward or reverse, from the innermost on."""

    def transform(function):
        for seed, mode in enumerate(modes):
            function = along(function, direction_of(arrays, seed)) if mode == "f" else gradient(function)
        return function

    return transform


def assert_as_the_reference(transform, arrays):
    assert_close(*(jax.jit(transform(function))(arrays) for function in (ours, reference)))


ARRAYS = make()
FEW = make(only=("sinks",))


@pytest.mark.parametrize("modes", ["f", "rf", *(pytest.param(m, marks=slow) for m in ("ff", "fr", "rr"))])
def test_every_option(modes):
    assert_as_the_reference(in_modes(modes, ARRAYS), ARRAYS)


@pytest.mark.parametrize("modes", ["f", *(pytest.param(m, marks=slow) for m in ("fr", "rf", "rr"))])
def test_what_score_mod_closes_over_moves_too(modes):
    arrays = make(only=(), queries=300, keys=270) | {"table": jnp.linspace(-1, 1, 36).reshape(4, 9), "heat": 0.7}
    direction = direction_of(arrays) | {"table": jnp.cos(arrays["table"] * 5), "heat": 0.3}

    def derivative(attention):
        def function(arrays):
            def score_mod(score, batch, head, query, key):
                return jnp.tanh(score * arrays["heat"]) * 3 + jnp.sin(arrays["table"][head, (query - key) % 9])

            return attention(arrays["query"], arrays["key"], arrays["value"], score_mod)

        for mode in modes:
            function = along(function, direction) if mode == "f" else gradient(function, tuple(direction))
        return jax.jit(function)(arrays)

    def plain(query, key, value, score_mod):
        scores = jnp.einsum("btnd,bsnd->bnts", query, key.repeat(2, 2), precision="highest") / 8**0.5
        scores = score_mod(scores, *jnp.indices(scores.shape, sparse=True))
        weights = jax.nn.softmax(jnp.where((jnp.arange(300)[:, None] + jnp.arange(270)) % 3 > 0, scores, -jnp.inf))
        return jnp.einsum("bnts,bsnd->btnd", weights, value.repeat(2, 2), precision="highest")

    def flash(query, key, value, score_mod):
        options = {"score_mod": score_mod, "mask_mod": lambda batch, head, query, key: (query + key) % 3 > 0}
        return jaxflash.attention(query, key, value, forward_mode=modes[0] == "f", **options)

    for found, expected in zip(*(jax.tree.leaves(derivative(one)) for one in (flash, plain)), strict=True):
        assert jnp.linalg.norm(found - expected) <= 1e-4 * jnp.linalg.norm(expected)


@slow
@pytest.mark.usefixtures("on_the_host")
def test_every_mix_of_two_modes_matches_differences_in_float64():
    with jax.enable_x64():
        query, key, value, sinks = (np.asarray(x, np.float64) for x in make((), 2, 1, only=("sinks",), size=3).values())
        options = {"is_causal": True, "softcap": 2.0, "return_residual": True, "forward_mode": True}
        options["implementation"] = "blockwise"  # kernels take no float64
        function = jax.jit(lambda *arrays: jaxflash.attention(*arrays[:3], sinks=arrays[3], **options))
        check_grads(function, (query, key, value, sinks), order=2, eps=1e-5)


@slow
@pytest.mark.parametrize("modes", ["rrr", "ffr", "rff"])
def test_third_derivatives(modes):
    assert_as_the_reference(in_modes(modes, FEW), FEW)


def test_eager_jvp_and_linearize():
    direction = direction_of(FEW)
    results, linear = jax.linearize(ours, FEW)
    assert_close(jax.jvp(ours, (FEW,), (direction,)), (results, linear(direction)))
    assert_close(linear(direction), jax.jit(along(reference, direction))(FEW))


@pytest.mark.parametrize("name", ["bias", pytest.param("key", marks=slow), pytest.param("scale", marks=slow)])
def test_jacfwd(name):
    arrays = make((), only=("bias", "scale"), bias=(1,), queries=3, keys=4)
    assert_as_the_reference(lambda f: lambda a: jax.jacfwd(lambda x: f(a | {name: x}))(a[name]), arrays)


@slow
def test_vmap_over_queries_with_a_shared_bias_that_moves():
    arrays = make(only=("bias",), bias=(1, 4))
    direction = direction_of(arrays)

    def transform(function):
        second = gradient(along(function, direction))
        return lambda a: jax.vmap(lambda query: second(a | {"query": query}))(jnp.stack([a["query"], -a["query"]]))

    assert_as_the_reference(transform, arrays)


@slow
@pytest.mark.parametrize("policy", [None, jaxflash.remat_policy], ids=["recomputed", "kept"])
def test_gradient_through_a_jvp_of_checkpointed_layers_in_a_scan(policy):
    def transform(function):
        def layers(arrays):
            layer = jax.checkpoint(lambda query, _: function(arrays | {"query": query}), policy=policy)
            return jax.lax.scan(layer, arrays["query"], length=2)

        return gradient(along(layers, direction_of(FEW)))

    assert_as_the_reference(transform, FEW)


@pytest.mark.parametrize("policy", [None, jaxflash.remat_policy], ids=["recomputed", "kept"])
def test_a_plain_gradient_runs_the_same_kernels_either_way(policy):
    def calls(function):
        program = gradient(jax.checkpoint(function, policy=policy), ("key", "sinks"))
        return re.findall(r"custom_call @(jaxflash_\w+)\(.*?\) (.*)", jax.jit(program).lower(FEW).as_text())

    assert calls(ours) == calls(attend)
    assert len(calls(ours)) == 2 + (policy is None)


@pytest.mark.usefixtures("on_the_host")
def test_a_detached_tangent_needs_no_second_derivative():
    def meanflow(function):
        def regress(arrays):
            results, tangents = jax.jvp(function, (arrays,), (direction_of(FEW),))
            return results[0] - jax.lax.stop_gradient(tangents[0])

        return gradient(regress)

    assert_as_the_reference(meanflow, FEW)
    assert_close(meanflow(ours)(FEW), jax.jit(meanflow(ours))(FEW))
    text = jax.jit(meanflow(ours)).lower(FEW).as_text()
    assert len(re.findall(r"custom_call @jaxflash|stablehlo.while", text)) == 3


@pytest.mark.parametrize("names, products", [(("query", "key", "value"), 5), (("query",), 3), (("value",), 2)])
def test_a_tangent_that_is_zero_costs_no_product(names, products):
    arrays = make(only=(), queries=600, keys=600)  # with one block, XLA would share the forward pass's scores
    function = along(functools.partial(ours, implementation="blockwise"), {name: arrays[name] for name in names})
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU, XLA turns some products into other operations
        assert jax.jit(function).lower(arrays).compile().as_text().count(" dot(") == 2 + products


@pytest.mark.parametrize("modes", ["f", "rf", *(pytest.param(m, marks=slow) for m in ("rr", "fr", "rrf"))])
def test_memory_is_linear(modes):
    # Its scores would take 2048 times as much, and a fixed workspace such as cuBLAS's is small beside it.
    query = jax.ShapeDtypeStruct((1, 131072, 2, 64), jnp.float32)

    def function(arrays):
        return jaxflash.attention(**arrays, is_causal=True, forward_mode=modes[0] == "f")

    for mode in modes:
        function = gradient(function) if mode == "r" else functools.partial(lambda f, a: along(f, a)(a), function)
    compiled = jax.jit(function).lower(dict.fromkeys(("query", "key", "value"), query)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 4 * 3 ** len(modes) * 4 * query.size / 2


def test_a_jvp_without_the_flag_is_refused_in_the_words_that_the_manual_quotes():
    with pytest.raises(TypeError, match=re.escape("can't apply forward-mode autodiff (jvp) to a custom_vjp function")):
        jax.jvp(attend, (FEW,), (FEW,))


def test_the_flag_must_be_a_bool():
    with pytest.raises(TypeError, match="forward_mode must be a Python bool"):
        attend(FEW, forward_mode="yes")


def test_slopes_stay_constants():
    arrays = make(only=("alibi_slopes",))
    with pytest.raises(TypeError, match="alibi_slopes cannot be differentiated"):
        jax.jvp(ours, (arrays,), (arrays,))


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}], ids=["no queries", "no keys"])
def test_empty_arrays(sizes):
    arrays = make(only=("sinks",), **sizes)
    assert_as_the_reference(lambda f: gradient(along(f, direction_of(arrays))), arrays)


@pytest.mark.usefixtures("on_the_host")
@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=slow), pytest.param("manual", marks=slow)])
def test_meshes(kind):
    arrays = make(only=("bias", "sinks"), bias=(1, 4), kv_heads=1)
    direction = direction_of(arrays)
    specs = {"query": jax.P("data", None, "heads"), "key": jax.P("data"), "value": jax.P("data")}
    specs |= {"bias": jax.P(None, "heads"), "sinks": jax.P("heads")}
    axis_type = jax.sharding.AxisType.Auto if kind == "auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("data", "heads"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])

    def derivatives(function, arrays, direction):
        return gradient(along(function, direction))(arrays), along(gradient(function), direction)(arrays)

    expected = jax.jit(functools.partial(derivatives, reference))(arrays, direction)
    function = jax.shard_map(ours, in_specs=(specs,), out_specs=specs["query"]) if kind == "manual" else ours
    with jax.set_mesh(mesh):
        placed = jax.device_put((arrays, direction), (specs, specs))
        compiled = jax.jit(functools.partial(derivatives, function)).lower(*placed).compile()
        assert_close(compiled(*placed), expected)
    assert "all-gather" not in compiled.as_text()
