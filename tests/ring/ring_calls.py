"""Runs one call round a ring and on the whole sequence, with its gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash

TOKENS_SPLIT = jax.P(None, "ring")
_PER_TOKEN = ("query", "key", "value", "segment_ids")
_DIFFERENTIABLE = ("query", "key", "value", "sinks", "scale")


def random_arrays(queries, keys, dtype=np.float32):
    random = np.random.default_rng(0)
    shapes = {"query": (2, queries, 4, 8), "key": (2, keys, 2, 8), "value": (2, keys, 2, 5), "sinks": (4,)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: array.astype(dtype) if name in _PER_TOKEN else array for name, array in arrays.items()}


def specs(arrays):
    return {name: TOKENS_SPLIT if name in _PER_TOKEN else jax.P() for name in arrays}


def on_ring(mesh, layout="contiguous", **options):
    """`ring_attention` as a function of a dict of whole arrays, in their natural order."""

    def attend(arrays):
        enter, leave = (
            functools.partial(jax.tree.map, functools.partial(reorder, axis_name="ring"))
            if layout == "zigzag"
            else lambda tree: tree
            for reorder in (jaxflash.to_zigzag, jaxflash.from_zigzag)
        )
        arrays = {name: enter(array) if name in _PER_TOKEN else array for name, array in arrays.items()}
        return leave(jaxflash.ring_attention(**arrays, axis_name="ring", layout=layout, **options))

    return lambda arrays: jax.shard_map(attend, mesh=mesh, in_specs=(specs(arrays),), out_specs=TOKENS_SPLIT)(arrays)


def unsplit(**options):
    return lambda arrays: jaxflash.attention(**arrays, implementation="reference", **options)


def with_gradients(function):
    def run(arrays):
        moving = {name: array for name, array in arrays.items() if name in _DIFFERENTIABLE}
        result, pull_back = jax.vjp(lambda moving: function(arrays | moving), moving)
        return result, *pull_back(jax.tree.map(lambda x: jnp.cos(jnp.maximum(x, -9)), result))

    return jax.jit(run)


def assert_close(actual, expected, tolerance=2e-5):
    def check(path, actual, expected):
        actual, expected = np.float32(actual), np.float32(expected)
        size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, tolerance * size, equal_nan=False, err_msg=str(path))

    jax.tree.map_with_path(check, actual, expected)
