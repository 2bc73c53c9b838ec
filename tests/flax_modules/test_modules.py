"""The NNX and Linen modules: against Flax's own, against the reference, and through the KV cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxflash.flax

BATCH, TOKENS, FEATURES, HEADS = 2, 10, 32, 4
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((BATCH, TOKENS, FEATURES), np.float32)
SEGMENT_IDS = np.int32([[0] * 3 + [1] * 7, [0] * 8 + [-1] * 2])
assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5)


def random_like(shapes):
    return jax.tree.map(lambda leaf: (0.2 * RANDOM.standard_normal(leaf.shape)).astype(leaf.dtype), shapes)


class Nnx:
    """A module as pure functions, so that each test serves both frameworks."""

    def __init__(self, module=jaxflash.flax.nnx.MultiHeadAttention, **arguments):
        self.make = lambda: module(HEADS, FEATURES, decode=False, keep_rngs=False, rngs=nnx.Rngs(0), **arguments)

    def parameters(self):
        return random_like(jax.eval_shape(lambda: nnx.to_pure_dict(nnx.state(self.make(), nnx.Param))))

    def apply(self, parameters, *inputs, seed=0, **options):
        layer = self.make()
        nnx.update(layer, parameters)
        return layer(*inputs, rngs=nnx.Rngs(seed), **options)

    def cache(self, capacity):
        layer = self.make()
        layer.init_cache((BATCH, capacity, FEATURES))
        return nnx.to_pure_dict(nnx.state(layer, nnx.Cache))

    def decode(self, parameters, cache, x, **options):
        layer = self.make()
        layer.init_cache((BATCH, 1, FEATURES))
        nnx.update(layer, parameters | cache)
        return layer(x, decode=True, **options), nnx.to_pure_dict(nnx.state(layer, nnx.Cache))


class Linen:
    def __init__(self, module=jaxflash.flax.linen.MultiHeadAttention, **arguments):
        self.make = functools.partial(module, HEADS, **arguments)

    def _init(self, x, **arguments):
        return self.make(**arguments, deterministic=True).init(jax.random.key(0), x)

    def parameters(self):
        return random_like(jax.eval_shape(self._init, X)["params"])

    def apply(self, parameters, *inputs, seed=0, **options):
        return self.make().apply({"params": parameters}, *inputs, rngs={"dropout": jax.random.key(seed)}, **options)

    def cache(self, capacity):
        return self._init(jnp.zeros((BATCH, capacity, FEATURES)), decode=True)["cache"]

    def decode(self, parameters, cache, x, **options):
        out, state = self.make(decode=True).apply({"params": parameters, "cache": cache}, x, mutable="cache", **options)
        return out, state["cache"]


STOCK = {Nnx: nnx.MultiHeadAttention, Linen: linen.MultiHeadAttention}


@pytest.fixture(params=[Nnx, Linen])
def framework(request):
    return request.param


def shift_by_position(x, positions):
    return x + jnp.sin(positions)[..., None, None]


GPT_OSS = {"num_kv_heads": 2, "use_sinks": True, "is_causal": True, "local_window_size": (3, 0)}


def with_gradients(function, parameters):
    out, pull_back = jax.vjp(function, parameters)
    return out, pull_back(jnp.cos(out))


def test_stock_parameters_give_the_same_outputs_and_gradients(framework):
    arguments = {"qkv_features": 64, "out_features": 5, "normalize_qk": True}
    ours, stock = framework(**arguments), framework(STOCK[framework], **arguments)
    mask = (RANDOM.random((BATCH, 1, TOKENS, 7)) < 0.7).astype(np.float32)
    mask[..., 0] = 1

    @jax.jit
    def run(parameters):
        return [
            with_gradients(lambda p, layer=layer: layer.apply(p, X, X[:, :7], X[:, 3:], mask=mask), parameters)
            for layer in (ours, stock)
        ]

    parameters = stock.parameters()
    assert jax.tree.map(np.shape, ours.parameters()) == jax.tree.map(np.shape, parameters)
    jax.tree.map(assert_close, *run(parameters))


@pytest.mark.slow
def test_forward_mode_gives_the_tangent_of_the_stock_module(framework):
    layers = framework(forward_mode=True), framework(STOCK[framework])
    primals, tangents = (layers[1].parameters(), X), (layers[1].parameters(), X[::-1])
    jax.tree.map(assert_close, *jax.jit(lambda: [jax.jvp(layer.apply, primals, tangents) for layer in layers])())


def test_options_and_learned_sinks_match_the_reference(framework):
    options = {"is_causal": True, "local_window_size": (3, 0), "softcap": 4.0, "scale": 0.3}
    slopes = (0.5, 0.25, 0.125, 0.0)
    layer = framework(num_kv_heads=2, use_sinks=True, use_bias=False, alibi_slopes=slopes, **options)

    def by_hand(parameters):
        heads = jaxflash.attention(
            *(jnp.einsum("btf,fnd->btnd", X, parameters[name]["kernel"]) for name in ("query", "key", "value")),
            sinks=parameters["sinks"],
            alibi_slopes=jnp.array(slopes),
            segment_ids=SEGMENT_IDS,
            implementation="reference",
            **options,
        )
        return jnp.einsum("btnd,ndf->btf", heads, parameters["out"]["kernel"])

    @jax.jit
    def run(parameters):
        ours = with_gradients(lambda p: layer.apply(p, X, segment_ids=SEGMENT_IDS), parameters)
        return ours, with_gradients(by_hand, parameters)

    parameters = layer.parameters()
    assert parameters["key"]["kernel"].shape == (FEATURES, 2, FEATURES // HEADS)
    jax.tree.map(assert_close, *run(parameters))


def test_integer_slopes_are_read_as_floats(framework):
    parameters = framework().parameters()
    whole, real = (framework(alibi_slopes=slopes) for slopes in ((2, 1, 1, 0), (2.0, 1.0, 1.0, 0.0)))
    np.testing.assert_array_equal(whole.apply(parameters, X), real.apply(parameters, X))


def test_dropout_follows_the_key_and_deterministic(framework):
    layer = framework(dropout_rate=0.5)

    @jax.jit
    def run(parameters):
        dropped = [layer.apply(parameters, X, deterministic=False, seed=seed) for seed in (0, 0, 1)]
        return *dropped, layer.apply(parameters, X, deterministic=True), framework().apply(parameters, X)

    first, again, other, deterministic, plain = run(layer.parameters())
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other, atol=0.01)
    assert_close(deterministic, plain)


@pytest.mark.parametrize(("given", "expected"), [({}, "default"), ({"precision": "highest"}, "highest")])
def test_a_calls_precision_overrides_the_constructors(framework, given, expected):
    seen = []

    def record(query, key, value, *, precision, **options):
        seen.append(precision)
        return query

    layer = framework(precision="default", attention_fn=record)
    jax.eval_shape(lambda p: layer.apply(p, X, **given), layer.parameters())
    assert seen[-1] == expected


def decode_each(layer, parameters, cache, x):
    def step(cache, token):
        out, cache = layer.decode(parameters, cache, token[:, None])
        return cache, out[:, 0]

    return jax.lax.scan(step, cache, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def poisoned(cache):
    return cache | {name: jnp.full_like(cache[name], jnp.nan) for name in ("cached_key", "cached_value")}


def test_prefill_and_decode_match_one_pass_and_never_read_empty_slots(framework):
    layer = framework(**GPT_OSS, alibi_slopes=(0.5, 0.25, 0.125, 0.0), position_encoding=shift_by_position)

    @jax.jit
    def run(parameters):
        first, cache = layer.decode(parameters, poisoned(layer.cache(16)), X[:, :3])
        second, cache = layer.decode(parameters, cache, X[:, 3:6])
        rest = decode_each(layer, parameters, cache, X[:, 6:])
        return jnp.concatenate([first, second, rest], axis=1), layer.apply(parameters, X)

    assert_close(*run(layer.parameters()), equal_nan=False)


def test_prompts_of_different_lengths_each_continue_from_their_own_end(framework):
    layer = framework(**GPT_OSS, position_encoding=shift_by_position)
    lengths = np.int32([2, 6])
    next_three = np.arange(BATCH)[:, None], lengths[:, None] + np.arange(3)

    @jax.jit
    def run(parameters):
        prompts = np.where(np.arange(6)[:, None] < lengths[:, None, None], X[:, :6], np.nan)
        _, cache = layer.decode(parameters, poisoned(layer.cache(9)), prompts, query_seq_lengths=lengths)
        return decode_each(layer, parameters, cache, X[next_three]), layer.apply(parameters, X)[next_three]

    assert_close(*run(layer.parameters()), equal_nan=False)


def test_decoding_with_a_mask_matches_stock_flax_and_its_cache(framework):
    ours, stock = framework(), framework(STOCK[framework])
    mask = np.float32([1, 0, 1, 1, 1])[None, None, None]

    @jax.jit
    def run(parameters, cache):
        return [layer.decode(parameters, cache, X[:, :1], mask=mask) for layer in (ours, stock)]

    cache = random_like(jax.eval_shape(lambda: stock.cache(5))) | {"cache_index": np.int32(3)}
    jax.tree.map(assert_close, *run(stock.parameters(), cache))


def test_a_full_cache_gives_nan_under_jit_and_raises_outside_it(framework):
    layer = framework()
    parameters = layer.parameters()
    cache = jax.jit(lambda: layer.cache(3))()
    out = np.asarray(jax.jit(functools.partial(decode_each, layer))(parameters, cache, X[:, :5]))
    assert np.isfinite(out[:, :3]).all()
    assert np.isnan(out[:, 3:]).all()
    with pytest.raises(ValueError, match="holds 3 tokens, but this call needs 4"):
        layer.decode(parameters, cache | {"cache_index": jnp.int32(3)}, X[:, :1])


@pytest.mark.parametrize("index", [np.int32(3), np.int32([3, 5])], ids=["one index", "one for each sequence"])
def test_a_decode_step_copies_no_cache(index):
    layer = Nnx(**GPT_OSS, qkv_features=256)
    # So long that the 32 MB of cuBLAS's workspace do not count.
    cache = jax.eval_shape(lambda: layer.cache(2**18)) | {"cache_index": index}
    step = jax.jit(layer.decode, donate_argnums=1).lower(layer.parameters(), cache, X[:, :1]).compile()
    assert step.memory_analysis().temp_size_in_bytes < cache["cached_key"].size


def test_ragged_decoding_on_an_explicit_mesh():
    layer = Linen(is_causal=True)

    def run(parameters, x):
        cache = layer.make(decode=True).init(jax.random.key(0), x)["cache"]
        _, cache = layer.decode(parameters, cache, x[:, :4], query_seq_lengths=np.int32([3, 3]))
        return layer.decode(parameters, cache, x[:, 3:4])[0], layer.apply(parameters, x)[:, 3:4]

    parameters = layer.parameters()
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])):
        assert_close(*jax.jit(run)(parameters, jax.device_put(X, jax.P("batch"))))


def test_the_cache_and_the_output_take_the_modules_dtype(framework):
    layer = framework(dtype=jnp.bfloat16, use_sinks=True)
    out, cache = jax.eval_shape(lambda p: layer.decode(p, layer.cache(4), X[:, :1]), layer.parameters())
    assert out.dtype == cache["cached_key"].dtype == cache["cached_value"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:, :1], {"sow_weights": True}, "sow_weights"),
        (X[:, :1], {"return_residual": True}, "return_residual"),
        (X[:, :1], {"dropout_rate": 0.5}, "dropout_rate cannot be given"),
        (X[:, :1], {"broadcast_dropout": False}, "broadcast_dropout cannot be given"),
        (X[:, :1], {"input_positions": np.arange(1)}, "position_encoding"),
        (X[:, :1], {"query_offset": 1}, "query_offset cannot be given"),
        (X[:, :1], {"key_value_seq_lengths": np.int32([1, 1])}, "key_value_seq_lengths cannot be given"),
        (X[:, :1], {"query_seq_lengths": np.int32([1])}, r"query_seq_lengths must be integers of shape \(2,\)"),
        (X[:, :1], {"segment_ids": SEGMENT_IDS[:, :1]}, "segment_ids must be a pair"),
        (X[:, :1], {"inputs_k": X[:, :2]}, "1 queries and 2 keys"),
        (X[:, :1], {"inputs_v": X[:, :1]}, "without inputs_k"),
        (X[:1, :1], {}, "only the length may differ"),
        (X, {}, "holds 4 tokens"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_bad_decode_calls_raise(framework, x, options, message):
    layer = framework()
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda p: layer.decode(p, layer.cache(4), x, **options), layer.parameters())


def test_bad_head_counts_raise(framework):
    with pytest.raises(ValueError, match="num_kv_heads"):
        framework(num_kv_heads=3).parameters()


def test_nnx_takes_its_dropout_key_from_rngs_alone():
    with pytest.raises(ValueError, match="dropout_rng cannot be given"):
        jax.eval_shape(lambda: Nnx().make()(X, dropout_rng=jax.random.key(0)))


def test_nnx_needs_a_cache_to_decode():
    with pytest.raises(ValueError, match="init_cache"):
        jax.eval_shape(lambda: Nnx().make()(X, decode=True))
