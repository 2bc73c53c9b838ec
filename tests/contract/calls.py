"""Builds seeded calls of the public functions from a few sizes and options. Everything here is NumPy."""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

BF16, FP16, FP32 = np.dtype(bfloat16), np.dtype(np.float16), np.dtype(np.float32)
DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale")


@dataclass(frozen=True)
class Call:
    function: str  # its name in jaxflash
    arguments: dict  # arrays are traced, and the rest is static; `dropout_rng` is key data
    wanted: tuple[str, ...]  # the arguments to differentiate
    d_out: np.ndarray | None
    d_lse: np.ndarray | None

    @property
    def dtype(self):
        return self.arguments["query"].dtype


def normal(rng, shape, dtype=FP32):
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)


def _shape(axes, sizes):
    """The shape that letters spell: b for the batch axes, then n, t, s, or 1 for a broadcast axis."""
    return tuple(size for letter in axes for size in ((1,) if letter == "1" else sizes[letter]))


def bias(axes, dtype=FP32, hidden=0.0, fill=-np.inf):
    """A Gaussian bias, with a share of its entries set to `fill`."""

    def draw(rng, sizes):
        values = normal(rng, _shape(axes, sizes))
        return np.where(rng.random(values.shape) < hidden, np.float32(fill), values).astype(dtype)

    return draw


def mask(axes, visible=0.7, block=1):
    """A random mask, constant over squares of `block` tokens."""

    def draw(rng, sizes):
        values = rng.random(_shape(axes, sizes)) < visible
        for axis in range(-min(values.ndim, 2), 0):
            values = values.take(np.arange(values.shape[axis]) // block, axis)
        return values

    return draw


def segments(count, *, shuffled=False, padded=False, pair=False):
    """Ids of `count` documents of random lengths. Padding takes the id -1."""

    def one(rng, shape):
        documents = count + padded
        ids = np.empty(shape, np.int32)
        for entry in np.ndindex(shape[:-1]):
            ids[entry] = np.sort(rng.choice(documents, shape[-1], p=rng.dirichlet(np.full(documents, 2.0))))
        ids[ids == count] = -1
        return rng.permuted(ids, axis=-1) if shuffled else ids

    def draw(rng, sizes):
        ids = one(rng, _shape("bt", sizes))
        return (ids, one(rng, _shape("bs", sizes))) if pair else ids

    return draw


def _draw_option(name, option, rng, sizes):
    if callable(option):
        return option(rng, sizes)
    if isinstance(option, list):
        return np.array(option, np.float32 if name in ("sinks", "alibi_slopes") else np.int32)
    if name in ("sinks", "alibi_slopes") and isinstance(option, bool | str):
        shape = _shape("n" if option is True else option, sizes)
        # Sinks near the log of the usual sum take a real share of it.
        return 2 * normal(rng, shape) + 3 if name == "sinks" else np.exp2(rng.uniform(-8, -2, shape)).astype(FP32)
    if name == "dropout_rng":
        return rng.integers(2**32, size=(*_shape(option, sizes), 2), dtype=np.uint32)
    return option


def dense(t, s=None, heads=(4, 2), d=64, dv=None, batch=(2,), dtype=BF16, *, wanted=None, seed=0, **options):
    """An `attention` call, with NaN beyond its lengths and every gradient that is not left out of `wanted`.

    Options are `attention`'s own, with shorthands: a list for a traced array, the functions above, and True or axis
    letters for sinks and slopes. `return_residual=True` differentiates L too, unless `lse_cotangent=False`.
    """
    rng = np.random.default_rng(seed)
    s, dv = t if s is None else s, dv or d
    sizes = {"b": batch, "n": heads[:1], "t": (t,), "s": (s,)}
    has_lse_cotangent = options.pop("lse_cotangent", options.get("return_residual"))
    if options.get("dropout_rate"):
        options.setdefault("dropout_rng", "")
    arguments = {
        "query": normal(rng, (*batch, t, heads[0], d), dtype),
        "key": normal(rng, (*batch, s, heads[1], d), dtype),
        "value": normal(rng, (*batch, s, heads[1], dv), dtype),
        **{name: _draw_option(name, option, rng, sizes) for name, option in options.items()},
    }
    if wanted is None:
        wanted = tuple(name for name in DIFFERENTIABLE if isinstance(arguments.get(name), np.ndarray))
    d_out = normal(rng, (*batch, t, heads[0], dv), dtype) if wanted else None
    d_lse = normal(rng, (*batch, t, heads[0])) if wanted and has_lse_cotangent else None
    call = Call("attention", arguments, wanted, d_out, d_lse)
    _spoil_padding(call, arguments.get("query_seq_lengths", t), arguments.get("key_value_seq_lengths", s))
    return call


def _spoil_padding(call, query_lengths, key_lengths):
    query, key, value = (call.arguments[name] for name in ("query", "key", "value"))
    *batch, queries, _, _ = query.shape

    def beyond(lengths, tokens):
        return np.arange(tokens) >= np.broadcast_to(lengths, batch or (1,)).reshape(*batch, 1)

    spare_queries, spare_keys = beyond(query_lengths, queries), beyond(key_lengths, key.shape[-3])
    query[spare_queries] = key[spare_keys] = value[spare_keys] = np.nan
    if call.d_out is not None:
        call.d_out[spare_queries] = np.nan
    spare_pairs = spare_queries[..., None, :, None] | spare_keys[..., None, None, :]
    bias = call.arguments.get("bias")
    if bias is not None and bias.ndim == spare_pairs.ndim and np.all(np.greater_equal(bias.shape, spare_pairs.shape)):
        bias[np.broadcast_to(spare_pairs, bias.shape)] = np.nan


def varlen(query_starts, key_starts=None, tail=0, **options):
    """An `attention_varlen` call, with `tail` unused tokens of NaN. Other arguments are those of `dense`."""
    queries, keys = query_starts[-1], (key_starts or query_starts)[-1]
    offsets = {"cu_seqlens_q": query_starts} | ({"cu_seqlens_k": key_starts} if key_starts else {})
    call = dense(queries + tail, keys + tail, batch=(), **offsets, **options)
    _spoil_padding(call, queries, keys)
    return Call("attention_varlen", call.arguments, call.wanted, call.d_out, call.d_lse)


def paged(t, lengths, page_size, spare_entries=2, **options):
    """A `paged_attention` call over shuffled pages. Unused pages hold NaN, and unused table entries any number."""
    rng = np.random.default_rng(page_size)
    batch, entries = len(lengths), -(-max(lengths) // page_size) + spare_entries
    arguments = dense(
        t, entries * page_size, batch=(batch,), wanted=(), key_value_seq_lengths=lengths, **options
    ).arguments
    order = rng.permutation(batch * entries)
    for name in ("key", "value"):
        tokens = arguments.pop(name)
        arguments[f"{name}_pages"] = tokens.reshape(-1, page_size, *tokens.shape[2:])[order]
    table = np.argsort(order).reshape(batch, entries)
    is_unused = np.arange(entries) * page_size >= np.array(lengths)[:, None]
    garbage = rng.choice([-(2**31), -1, 0, batch * entries, 2**31 - 1], table.shape)
    arguments["page_table"] = np.where(is_unused, garbage, table).astype(np.int32)
    return Call("paged_attention", arguments, (), None, None)
