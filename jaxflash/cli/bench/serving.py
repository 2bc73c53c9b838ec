"""The inputs and calls of the cases that are one step of a serving engine."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash.cli.bench.cases import Step
from jaxflash.core.pool import LAYOUTS

Inputs = dict[str, Any]

_DENSE = ("query", "key", "value")
# FlashAttention-3's JAX wrapper leaves the number of splits to its caller. One long sequence needs them.
_FA3_SPLITS, _FA3_SPLITS_BEYOND = 8, 32768


def random_shapes(step: Step) -> Inputs:
    """`key` and `value` hold the true values of all sequences end to end, from which the pools are made."""
    query = jax.ShapeDtypeStruct((int(_sequences(step)[0].sum()), step.heads, step.head_size), jnp.dtype(step.dtype))
    key = jax.ShapeDtypeStruct((int(_pages(step).sum()) * step.page, step.kv_heads, step.head_size), query.dtype)
    d_out = jax.ShapeDtypeStruct((*query.shape[:2], step.output_size), query.dtype)
    return {"query": query, "key": key, "d_out": d_out} | ({} if step.value_size else {"value": key})


def with_pools(step: Step, arrays: Inputs) -> Inputs:
    """Adds the `pools` of the case, their `scales`, and as `plain_pools` the same values in the default form."""
    order, plain, stored, scales = np.argsort(_page_order(step)), [], [], []
    for name in ("key", "value")[: 1 if step.value_size else 2]:
        pages = arrays[name].reshape(-1, step.page, *arrays[name].shape[1:])[order]
        kept, scale = jaxflash.quantize(pages, jnp.dtype(step.cache)) if step.cache else (pages, None)
        plain.append(pages if scale is None else (kept.astype(jnp.float32) * scale[:, None]).astype(pages.dtype))
        stored.append(kept)
        scales.append(scale)
    axes = LAYOUTS[step.layout]
    if "side" in axes:
        stored = [jnp.stack(stored, axes.index("side"))]
    if step.layout == "interleaved":
        stored = [jax.lax.collapse(stored[0], 2, 4)]
    elif "side" not in axes:
        stored = [jnp.moveaxis(pool, 2, axes.index("head")) for pool in stored]
    return arrays | {"plain_pools": (*plain, None)[:2], "pools": (*stored, None)[:2], "scales": (*scales, None)[:2]}


def integers(step: Step) -> Inputs:
    queries, keys = _sequences(step)
    pages = _pages(step)
    table = np.zeros((len(keys), pages.max()), int)
    table[np.arange(pages.max()) < pages[:, None]] = _page_order(step)
    return {"page_table": table, "lengths": keys, "starts": np.cumsum([0, *queries])}


def pairs(step: Step) -> int:
    """How many of them are visible to one head."""
    queries, keys = _sequences(step)
    return int((queries * keys - queries * (queries - 1) // 2).sum())


def ours(step: Step, implementation: str | None) -> Callable[[Inputs], jax.Array]:
    options: Inputs = {"layout": step.layout, "value_size": step.value_size}
    options |= {"batch_invariant": step.batch_invariant, "implementation": implementation}

    def attend(inputs: Inputs) -> jax.Array:
        given: dict[str, Any] = options | dict(zip(("key_scale", "value_scale"), inputs["scales"], strict=True))
        keys, values = inputs["pools"]
        cache = keys, values, inputs["page_table"], inputs["lengths"]
        if step.is_ragged:
            return jaxflash.ragged_paged_attention(inputs["query"], *cache, inputs["starts"], **given)
        query = inputs["query"].reshape(step.batch, -1, step.heads, step.head_size)
        return jax.lax.collapse(jaxflash.paged_attention(query, *cache, **given), 0, 2)

    return attend


def control(step: Step, implementation: str | None) -> Callable[[Inputs], jax.Array]:
    """What `Step.baseline` names."""

    def dense(inputs: Inputs) -> jax.Array:
        query, key, value = (inputs[name].reshape(step.batch, -1, *inputs[name].shape[1:]) for name in _DENSE)
        options: Inputs = {"key_value_seq_lengths": inputs["lengths"]} if step.tokens % step.page else {}
        options |= {"is_causal": True, "align": "bottom_right", "implementation": implementation}
        return jax.lax.collapse(jaxflash.attention(query, key, value, **options), 0, 2)

    def paged(query: jax.Array, pools: Any, table: jax.Array, lengths: jax.Array) -> jax.Array:
        return jaxflash.paged_attention(query, pools[0], pools[1], table, lengths, implementation=implementation)

    def copy(inputs: Inputs) -> jax.Array:
        """Reads and writes half of the cache's bytes each, so it moves as many as attention must read."""
        return -inputs["key"][: len(inputs["key"]) // (2 if step.value_size else 1)]

    return {"dense": dense, "paged": _group_by_group(step, paged), "copy": copy}[step.baseline]


def fa3(step: Step) -> Callable[[Inputs], jax.Array]:
    function = importlib.import_module("flash_attn3_jax").flash_mha_with_kvcache

    def paged(query: jax.Array, pools: Any, table: jax.Array, lengths: jax.Array) -> jax.Array:
        splits = _FA3_SPLITS if len(query) == 1 and step.tokens > _FA3_SPLITS_BEYOND else 1
        return function(query, *pools, cache_seqlens=lengths, page_table=table, is_causal=True, num_splits=splits)

    return _group_by_group(step, paged)


def _group_by_group(step: Step, paged: Callable[..., jax.Array]) -> Callable[[Inputs], jax.Array]:
    """One call for each group of like sequences, on the plain pools."""

    def attend(inputs: Inputs) -> jax.Array:
        outs, sequence, token = [], 0, 0
        for count, queries, keys in step.groups:
            query = inputs["query"][token : token + count * queries].reshape(count, queries, step.heads, -1)
            table, lengths = (inputs[name][sequence : sequence + count] for name in ("page_table", "lengths"))
            out = paged(query, inputs["plain_pools"], table[:, : -(-keys // step.page)], lengths)
            outs.append(jax.lax.collapse(out, 0, 2))
            sequence, token = sequence + count, token + count * queries
        return jnp.concatenate(outs)

    return attend


def _sequences(step: Step) -> tuple[np.ndarray, np.ndarray]:
    """How many queries and keys each one has."""
    counts, queries, keys = np.array(step.groups).T
    return np.repeat(queries, counts), np.repeat(keys, counts)


def _pages(step: Step) -> np.ndarray:
    return -(-_sequences(step)[1] // step.page)


def _page_order(step: Step) -> np.ndarray:
    return np.random.default_rng(0).permutation(_pages(step).sum())
