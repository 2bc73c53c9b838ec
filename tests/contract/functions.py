"""Judges calls with `score_mod` and `mask_mod` against plain attention, which applies them to every pair by vmap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash.arguments import drafts, paged, parsing

# Of the error's norm, as a share of the result's. Tables' gradients are sums that cancel, and get four times this.
TOLERANCES = {"float32": 3e-5, "float16": 1.5e-3, "bfloat16": 1e-2}


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def ragged_call(query, pool, table, lengths, starts, mask_mod, positions=None):
    """The spec and operands that a backend gets for a causal ragged call, whose keys and values are both `pool`."""
    options, arrays = parsing.parse(query, pool, pool, key_value_seq_lengths=lengths, mask_mod=mask_mod, is_causal=True)
    where = paged.ragged_paging(table, None, starts, None)
    return paged.ragged(options, paged.storage("NHD", None, pool), arrays, where, drafts.parse(None, positions))


def inputs(queries, keys, batch=(2,), heads=4, kv_heads=2, size=32, dtype=np.float32):
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return tuple(normal(seed, *batch, *shape, size, dtype=dtype) for seed, shape in enumerate(shapes))


def on_every_pair(function, batch, heads, positions, keys, *scores):
    """The function's results `[batch, heads, queries, keys]`, for positions `[batch, queries]`."""
    indices = (
        batch[:, None, None, None],
        jnp.arange(heads)[:, None, None],
        positions[:, None, :, None],
        jnp.arange(keys),
    )
    return jnp.vectorize(function)(*jnp.broadcast_arrays(*scores, *indices))


def plain(query, key, value, score_mod=None, mask_mod=None, *, first_batch=0, **options):
    """Attention on `[B, T, N, D]` in float32, with the few options that the tests combine with the functions."""
    query, key, value = (jnp.asarray(array, jnp.float32) for array in (query, key, value))
    (batch, queries, heads, size), keys = query.shape, key.shape[1]
    key, value = (jnp.repeat(array, heads // key.shape[2], 2) for array in (key, value))
    positions = jnp.arange(queries) + jnp.broadcast_to(options.pop("query_offset", 0), batch)[:, None]
    pairs = first_batch + jnp.arange(batch), heads, positions, keys
    distance = positions[:, None, :, None] - jnp.arange(keys)

    scores = jnp.einsum("btnd,bsnd->bnts", query, key, precision="highest") * options.pop("scale", size**-0.5)
    if cap := options.pop("softcap", None):
        scores = cap * jnp.tanh(scores / cap)
    scores += options.pop("bias", 0) - jnp.reshape(options.pop("alibi_slopes", 0), (-1, 1, 1)) * abs(distance)
    visible = (
        (scores > -jnp.inf) & options.pop("mask", True) & ((distance >= 0) | (not options.pop("is_causal", False)))
    )
    visible &= abs(distance) <= options.pop("local_window_size", 2**30)
    visible &= jnp.arange(keys) < jnp.reshape(options.pop("key_value_seq_lengths", keys), (-1, 1, 1, 1))
    if (ids := options.pop("segment_ids", None)) is not None:
        visible &= ids[:, None, :, None] == ids[:, None, None, :]
    assert not options
    if mask_mod:
        visible &= on_every_pair(mask_mod, *pairs)
    if score_mod:
        scores = on_every_pair(score_mod, *pairs, jnp.where(visible, scores, 0))
    weights = jax.nn.softmax(scores, where=visible & (scores > -jnp.inf))
    return jnp.einsum("bnts,bsnd->btnd", weights, value, precision="highest")


def packed_calls(query_bounds, key_bounds, align="top_left", **fixed):
    """The `attend` and `oracle` of `check` for packed sequences. The oracle takes them one by one."""

    def oracle(query, key, value, **options):
        outs = []
        spans = (map(slice, ends, ends[1:]) for ends in (query_bounds, key_bounds))
        for number, (queries, keys) in enumerate(zip(*spans, strict=True)):
            offset = len(key[keys]) - len(query[queries]) if align == "bottom_right" else 0
            arrays = query[None, queries], key[None, keys], value[None, keys]
            outs.append(plain(*arrays, **options, first_batch=number, query_offset=offset)[0])
        return jnp.concatenate(outs)

    bounds = {"cu_seqlens_q": query_bounds, "cu_seqlens_k": key_bounds}
    return {"attend": functools.partial(jaxflash.attention_varlen, **bounds, align=align, **fixed), "oracle": oracle}


def results(attend, make, arrays, tables, differentiate=True):
    """The output of `attend(*arrays, **make(*tables))`, and the gradients of all its float arrays."""
    moving = [place for place, table in enumerate(tables) if np.asarray(table).dtype.kind == "f"]

    def run(arrays, tables):
        def call(arrays, moved):
            given = [moved.get(place, table) for place, table in enumerate(tables)]
            return attend(*arrays, **make(*given)).astype(jnp.float32)

        moved = {place: tables[place] for place in moving}
        if not differentiate:
            return {"out": call(arrays, moved)}
        out, pull_back = jax.vjp(call, arrays, moved)
        d_arrays, d_tables = pull_back(normal(9, *out.shape, dtype=jnp.bfloat16).astype(np.float32))
        named = dict(zip(("d_query", "d_key", "d_value"), d_arrays, strict=True))
        return {"out": out, **named, **{f"d_table{place}": gradient for place, gradient in d_tables.items()}}

    return jax.tree.map(lambda array: np.asarray(array, np.float64), jax.jit(run)(arrays, tables))


def assert_close(got, expected, dtype):
    __tracebackhide__ = True
    errors = {
        name: np.linalg.norm(got[name] - exact) / (np.linalg.norm(exact) or 1) for name, exact in expected.items()
    }
    allowed = TOLERANCES[np.dtype(dtype).name]
    assert all(error <= allowed * (4 if "table" in name else 1) for name, error in errors.items()), errors


def check(implementation, make, arrays, *tables, attend=jaxflash.attention, oracle=plain, differentiate=True):
    """`make(*tables)` gives the call's options."""
    got = results(functools.partial(attend, implementation=implementation), make, arrays, tables, differentiate)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = results(oracle, make, tuple(array.astype(np.float32) for array in arrays), tables, differentiate)
    assert_close(got, expected, arrays[0].dtype)
