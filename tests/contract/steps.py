"""Builds the step of a serving engine in NumPy: a ragged batch, its pools, and the dense call that it must equal."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from contract.calls import BF16, FP32, Call, normal

E4M3, E5M2, INT8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2), np.dtype(np.int8)
LAYOUTS = ("NHD", "HND", "head_major", "interleaved", "stacked")
GARBAGE = (-(2**31), -1, 0, 3, 10**6, 2**31 - 1)


@dataclass(frozen=True)
class Step:
    call: Call  # of `ragged_paged_attention`
    dense: Call  # of `attention`, on all sequences' true keys end to end, with a mask and a bias


def lay_out(layout, keys, values):
    """The two pools of a layout, from arrays `[pages, page size, heads, ...]`. `values` may be None."""
    if layout == "interleaved":
        return np.stack([keys, values], 3).reshape(*keys.shape[:2], -1, *keys.shape[3:]), None
    if layout == "stacked":
        return np.stack([keys, values], 1), None
    head_axis = {"NHD": 2, "HND": 1, "head_major": 0}[layout]
    return tuple(None if x is None else np.ascontiguousarray(np.moveaxis(x, 2, head_axis)) for x in (keys, values))


def spoiled(shape, dtype):
    return np.full(shape, 127 if dtype == INT8 else np.nan, dtype)


def stored(rng, shape, dtype, scales):
    """Numbers `[..., tokens, heads, size]` in `dtype`, their scale if that has 8 bits, and their true values."""
    if dtype.itemsize > 1:
        array = normal(rng, shape, dtype)
        return array, None, array.astype(np.float64)
    spread = 1 if scales is None else 32
    array = np.clip(spread * normal(rng, shape), -127, 127).astype(dtype)
    if scales is None:
        return array, None, array.astype(np.float64)
    scale_shape = {"tensor": (), "head": shape[-2:-1], "token": shape[:-1]}[scales]
    scale = np.asarray(rng.uniform(0.5, 1.5, scale_shape) / spread, FP32)
    return array, scale, array.astype(np.float64) * scale[..., None]


def random_tree(rng, nodes):
    """Which nodes each one sees (itself and its ancestors), and each one's depth."""
    sees = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        sees[node] |= sees[rng.integers(node)]
    return sees, sees.sum(-1) - 1


def step(
    sequences,
    page_size=16,
    heads=(4, 2),
    d=64,
    dv=None,
    dtype=BF16,
    *,
    cache=None,
    scales=None,
    layout="NHD",
    layers=None,
    value_size=None,
    spare_tokens=3,
    spare_sequences=0,
    draft_width=None,
    seed=0,
    **options,
):
    """A step whose `sequences` are pairs of new tokens and length. What it must not read is NaN or any number.

    `cache` is the dtype of the pools, and `scales` "tensor", "head" or "token". With `draft_width`, sequences that have
    so few new tokens are random trees. `sinks` and `alibi_slopes` may be True. `score_mod` must add to the score.
    """
    rng = np.random.default_rng(seed)
    counts, lengths = np.array(sequences, np.int32).reshape(-1, 2).T
    starts, firsts = (np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32) for sizes in (counts, lengths))
    tokens, keys = starts[-1] + spare_tokens, firsts[-1]
    query = normal(rng, (tokens, heads[0], d), dtype)
    query[starts[-1] :] = np.nan
    key, key_scale, true_key = stored(rng, (keys, heads[1], d), cache or dtype, scales)
    value, value_scale, true_value = stored(rng, (keys, heads[1], dv or d), cache or dtype, scales)
    if value_size:
        value, value_scale, true_value = None, None, true_key[..., :value_size]

    used = -(-lengths // page_size)
    table = rng.choice(GARBAGE, (len(counts) + spare_sequences, used.max(initial=0) + 1)).astype(np.int32)
    pages = rng.permutation(used.sum() + 2)
    table[: len(counts)][np.arange(table.shape[1]) < used[:, None]] = pages[2:]
    owner = np.repeat(np.arange(len(counts)), lengths)
    index = np.arange(keys) - firsts[owner]

    def pools(*sides):
        paged = [None if x is None else spoiled((len(pages), page_size, *x.shape[1:]), x.dtype) for x in sides]
        for pool, rows in zip(paged, sides, strict=True):
            if pool is not None:
                pool[table[owner, index // page_size], index % page_size] = rows
        return [pool if pool is None or not layers else _as_layer(pool, layers) for pool in lay_out(layout, *paged)]

    def with_garbage(metadata):
        return np.append(metadata, rng.choice(GARBAGE, spare_sequences)).astype(np.int32)

    for name in ("sinks", "alibi_slopes"):
        if options.get(name) is True:
            options[name] = np.asarray(rng.uniform(*((0, 4) if name == "sinks" else (0.01, 0.2)), heads[0]), FP32)
    arguments = dict(zip(("key_pages", "value_pages"), pools(key, value), strict=True))
    arguments |= {"query": query, "page_table": table, "layout": layout, "value_size": value_size, **options}
    arguments |= {"key_value_seq_lengths": with_garbage(lengths), "cu_seqlens_q": with_garbage(starts)}
    both_scales = pools(key_scale, value_scale) if scales == "token" else (key_scale, value_scale)
    arguments |= dict(zip(("key_scale", "value_scale"), both_scales, strict=True))
    if layers:
        arguments["layer"] = np.array(layers - 2, np.int32)
    if spare_sequences:
        arguments["num_seqs"] = np.array(len(counts), np.int32)

    visible, bias = np.zeros((heads[0], tokens, keys), bool), np.zeros((heads[0], tokens, keys))
    drafts, positions = rng.random((tokens, draft_width or 0)) < 0.5, np.zeros(tokens, np.int32)
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        rows, columns = slice(*starts[sequence : sequence + 2]), slice(*firsts[sequence : sequence + 2])
        older, key_positions = length - count, np.arange(length)
        follows = key_positions <= older + np.arange(count)[:, None]
        if draft_width and count <= draft_width:
            follows[:, older:], depths = random_tree(rng, count)
            drafts[rows, :count], key_positions[older:] = follows[:, older:], older + depths
        positions[rows] = np.append(np.arange(older, 0), key_positions[max(older, 0) :])
        found = _scores_of(options, sequence, heads[0], positions[rows], key_positions, follows)
        visible[:, rows, columns], bias[:, rows, columns] = found
    if draft_width:
        arguments |= {"draft_mask": drafts, "query_positions": positions}

    kept = {name: options[name] for name in ("scale", "softcap", "sinks", "return_residual") if name in options}
    dense = {"query": query, "key": true_key, "value": true_value, "mask": visible, "bias": bias, **kept}
    return Step(Call("ragged_paged_attention", arguments, (), None, None), Call("attention", dense, (), None, None))


def _as_layer(pool, layers):
    stack = spoiled((layers, *pool.shape), pool.dtype)
    stack[layers - 2] = pool
    return stack


def _scores_of(options, sequence, heads, query_positions, key_positions, follows):
    """Which of a sequence's pairs `[heads, queries, keys]` are visible, and what is added to their scores."""
    head, query, key = np.ix_(np.arange(heads), query_positions, key_positions)
    window = options.get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = follows | (not options.get("is_causal", True))
    if left is not None:
        visible = visible & (query - key <= left)
    if right is not None:
        visible = visible & (key - query <= right)
    if "mask_mod" in options:
        visible = visible & options["mask_mod"](sequence, head, query, key)
    bias = -options.get("alibi_slopes", np.zeros(heads))[head] * np.abs(query - key)
    if "score_mod" in options:
        bias = options["score_mod"](bias, sequence, head, query, key)
    return visible, bias
