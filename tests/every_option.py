"""A call with every array option, for the tests of transformations and meshes."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale")


def make(batch=(2,), heads=4, kv_heads=2, *, bias=None, mask=None, only=None, seed=0, queries=6, keys=10, size=8):
    """The array arguments by name. `bias` and `mask` are those arrays' batch and head axes."""
    random = np.random.default_rng(seed)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def integers(low, high, *shape):
        return random.integers(low, high, (*batch, *shape), np.int32)

    arrays = {
        "query": normal(*batch, queries, heads, size),
        "key": normal(*batch, keys, kv_heads, size),
        "value": normal(*batch, keys, kv_heads, size),
        "bias": normal(*((*batch, heads) if bias is None else bias), queries, keys),
        "mask": normal(*((*batch, heads) if mask is None else mask), queries, keys) > -1,
        "sinks": normal(heads),
        "alibi_slopes": np.abs(normal(heads)) / 4,
        "scale": np.float32(random.uniform(0.2, 0.4)) * np.ones((), np.float32),
        "query_seq_lengths": integers(queries - 2, queries + 1),
        "key_value_seq_lengths": integers(keys - 3, keys + 1),
        "query_offset": integers(-1, 2),
        "query_ids": integers(0, 2, queries),
        "key_ids": integers(0, 2, keys),
        "dropout_rng": random.integers(0, 2**32, 2, np.uint32),
    }
    names = arrays if only is None else ("query", "key", "value", *only)
    return {name: jnp.asarray(arrays[name]) for name in names}


def attend(arrays, implementation=None, **others):
    """`(out, L)`."""
    options = dict(arrays)
    if "query_ids" in options:
        options["segment_ids"] = options.pop("query_ids"), options.pop("key_ids")
    return jaxflash.attention(
        **options,
        **others,
        is_causal=True,
        align="bottom_right",
        dropout_rate=0.25 if "dropout_rng" in arrays else 0.0,
        return_residual=True,
        precision="highest",
        implementation=implementation,
    )


def loss(results):
    out, lse = results
    return jnp.sin(out).sum() + jnp.sin(jnp.maximum(lse, -9)).sum()


def with_gradients(function):
    """Makes a function of the arrays also return the gradients of `loss`."""

    def run(arrays):
        def objective(inputs):
            results = function({**arrays, **inputs})
            return loss(results), results

        gradients, results = jax.grad(objective, has_aux=True)({n: arrays[n] for n in DIFFERENTIABLE if n in arrays})
        return results, gradients

    return run


def assert_close(actual, expected):
    """For float32 results that differ in the order of their sums."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, left), right in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert (left.shape, left.dtype) == (right.shape, right.dtype)
        left, right = np.asarray(left), np.asarray(right)
        magnitude = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(
            left, right, 0, 2e-5 * magnitude, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )
