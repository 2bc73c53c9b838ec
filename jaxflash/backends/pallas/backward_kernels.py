"""The backward kernels. Each recomputes the probabilities and owns its results, so none needs atomic additions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.backends.pallas import ranges, tiles
from jaxflash.backends.pallas.instance import (
    Instance,
    Ref,
    Tokens,
    Variant,
    Vectors,
    outer_mask,
    query_grid,
    query_instance,
    spread_heads,
    store,
)
from jaxflash.backends.pallas.ranges import Integer, divide
from jaxflash.backends.pallas.scores import Block, drop, exp, keep_scale, matmul, scale_of
from jaxflash.core.spec import Operands


class Rows(NamedTuple):
    """What the kernels need of each query. The statistics are float32 `[B, N, T]`, padded to whole tiles."""

    d_out: Any  # [B, T, N, Dv]
    delta: Any
    lse: Any  # finite
    row_max: Any
    shift: Any  # see `scores.folded_shift`; None if no block folds


def _load_rows(refs: Rows, queries: Tokens, head: Integer) -> Rows:
    statistics = (None if ref is None else ref[queries.batch, head, queries.span] for ref in refs[1:])
    return Rows(queries.vectors(refs.d_out, head), *statistics)


class _Recomputed(NamedTuple):
    """One block of the softmax, and of its gradient."""

    block: Block
    probabilities: jax.Array
    cap_slope: jax.Array | None
    mod_slope: jax.Array | None
    keeps: jax.Array | None

    def d_scores(self, rows: Rows, value: Vectors) -> jax.Array:
        """The gradient of the scores before `score_mod`, whose slope at a hidden pair may be NaN."""
        d_probabilities = drop(self.block.products(rows.d_out, value), self.keeps)
        d_probabilities *= keep_scale(self.block.instance.variant.spec)
        d_scores = self.probabilities * (d_probabilities - self.block.by_query(rows.delta))
        return d_scores if self.mod_slope is None else jnp.where(d_scores == 0, d_scores, d_scores * self.mod_slope)

    def d_products(self, rows: Rows, value: Vectors) -> jax.Array:
        """The gradient of `scale * q.k`."""
        d_scores = self.d_scores(rows, value)
        return d_scores if self.cap_slope is None else d_scores * self.cap_slope


def _recompute(block: Block, query: Vectors, key: Vectors, rows: Rows) -> _Recomputed:
    variant, scores = block.instance.variant, block.scores(query, key)
    if block.folds:
        probabilities = scores.folded_weights(variant, block.by_query(rows.shift))
    else:
        probabilities = exp(variant, (scores.values - block.by_query(rows.row_max)) - block.by_query(rows.lse))
    return _Recomputed(block, probabilities, scores.cap_slope, scores.mod_slope, block.keeps())


def _dq_kernel(variant: Variant, refs: Operands, range_table: Ref, row_refs: Rows, results: tuple[Ref, Ref]) -> None:
    instance, kv_head, head = query_instance(variant, refs, range_table)
    queries = instance.held
    query, rows = queries.vectors(refs.query, head), _load_rows(row_refs, queries, head)

    def step(keys: Tokens, is_edge: bool, _: Integer, total: jax.Array) -> jax.Array:
        key, value = keys.vectors(refs.key, kv_head), keys.vectors(refs.value, kv_head)
        softmax = _recompute(Block(instance, queries, keys, head, is_edge), query, key, rows)
        return total + matmul(variant, softmax.d_products(rows, value), key.whole)

    unscaled = instance.walk(step, jnp.zeros(query.whole.shape, jnp.float32), head)
    d_query, d_scale = results
    if d_query is not None:
        queries.store(d_query, head, unscaled * scale_of(instance, head))
    if d_scale is not None:
        per_query = (unscaled * query.whole.astype(jnp.float32)).sum(axis=1) * variant.spec.scale
        store(d_scale, (instance.batch, queries.span, head), per_query, queries.in_bounds)


def query_and_scale(variant: Variant, operands: Operands, rows: Rows, query: bool, scale: bool) -> tuple[Any, Any]:
    """The gradients of the query and of the traced scale, or None for either that is not asked for."""
    shape = operands.query.shape
    results = (
        jax.ShapeDtypeStruct(shape, operands.query.dtype) if query else None,
        jax.ShapeDtypeStruct(shape[:-1], jnp.float32) if scale else None,
    )
    d_query, d_scale = variant.launch(_dq_kernel, query_grid(variant, operands), results, operands, rows)
    return d_query, d_scale.sum(axis=1) if scale else None


def _dkv_kernel(variant: Variant, refs: Operands, range_table: Ref, row_refs: Rows, results: tuple[Ref, Ref]) -> None:
    slots = jax.tree.leaves(results)[0].shape[2]
    kv_heads, heads_per_slot = refs.key.shape[2], refs.query.shape[2] // slots
    kv_head, slot = spread_heads(pl.program_id(0), kv_heads, slots // kv_heads)
    # Under a causal mask the first keys have the most work, and they start first.
    instance = Instance(variant, refs, range_table, pl.program_id(2), pl.program_id(1))
    keys = instance.held
    key, value = keys.vectors(refs.key, kv_head), keys.vectors(refs.value, kv_head)

    def step(queries: Tokens, is_edge: bool, head: Integer, totals: tuple[Any, Any]) -> tuple[Any, Any]:
        d_key, d_value = totals
        query, rows = queries.vectors(refs.query, head), _load_rows(row_refs, queries, head)
        softmax = _recompute(Block(instance, queries, keys, head, is_edge), query, key, rows)
        if d_value is not None:
            d_value += matmul(variant, drop(softmax.probabilities, softmax.keeps), rows.d_out.whole)
        if d_key is not None:
            d_products = softmax.d_products(rows, value)
            if refs.scale is not None:  # it may differ between the heads summed here
                d_products *= refs.scale[instance.batch, head]
            d_key += matmul(variant, d_products, query.whole)
        return d_key, d_value

    pairs = zip(results, (key.whole, value.whole), strict=True)
    zeros: Any = tuple(None if ref is None else jnp.zeros(x.shape, jnp.float32) for ref, x in pairs)
    totals = instance.walk(step, zeros, slot * heads_per_slot, repeats=heads_per_slot)
    for ref, total, factor in zip(results, totals, (variant.spec.scale, keep_scale(variant.spec)), strict=True):
        if ref is not None:
            keys.store(ref, slot, total * factor)


def key_and_value(variant: Variant, operands: Operands, rows: Rows, key: bool, value: bool) -> tuple[Any, Any]:
    """The gradients of the key and of the value, or None for either that is not asked for."""
    batch, keys, kv_heads, _ = operands.key.shape
    group, tile_count = operands.query.shape[2] // kv_heads, pl.cdiv(keys, variant.tiles.keys)
    # One instance sums over a whole group of heads, unless that leaves too few instances: then several share it.
    least_parts = min(group, pl.cdiv(tiles.instances_to_fill(variant.target), batch * tile_count * kv_heads))
    parts = next(count for count in range(least_parts, group + 1) if group % count == 0)

    def partial_sums(x: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, keys, kv_heads * parts, x.shape[3]), jnp.float32 if parts > 1 else x.dtype)

    def add_parts(x: jax.Array) -> jax.Array:
        return x.reshape(batch, keys, kv_heads, parts, -1).sum(axis=3).astype(operands.key.dtype)

    results = (partial_sums(operands.key) if key else None, partial_sums(operands.value) if value else None)
    sums = variant.launch(_dkv_kernel, (kv_heads * parts, tile_count, batch), results, operands, rows)
    return jax.tree.map(add_parts, sums) if parts > 1 else sums


def _dbias_kernel(variant: Variant, refs: Operands, range_table: Ref, row_refs: Rows, d_bias: Ref) -> None:
    full_shape, kept_shape = (*variant.batch_shape, refs.query.shape[2]), d_bias.shape[:-2]
    summed_shape = tuple(full // kept for full, kept in zip(full_shape, kept_shape, strict=True))
    key_tile, query_tile, kept = pl.program_id(0), pl.program_id(1), ranges.coordinates(pl.program_id(2), kept_shape)
    sums_queries, group = d_bias.shape[-2] == 1, refs.query.shape[2] // refs.key.shape[2]

    def instance_at(coordinates: list[Integer]) -> Instance:
        batch = sum(at * math.prod(variant.batch_shape[axis + 1 :]) for axis, at in enumerate(coordinates[:-1]))
        return Instance(variant, refs, range_table, batch, key_tile)

    def add_head(n: Integer, total: jax.Array) -> jax.Array:
        coordinates = [a + b for a, b in zip(kept, ranges.coordinates(n, summed_shape), strict=True)]
        instance, head = instance_at(coordinates), coordinates[-1]
        keys, (kv_head, _) = instance.held, divide(head, group)

        def add_tile(tile: Integer, total: jax.Array) -> jax.Array:
            queries = instance.queries(tile)
            query, rows = queries.vectors(refs.query, head), _load_rows(row_refs, queries, head)
            softmax = _recompute(
                Block(instance, queries, keys, head, True), query, keys.vectors(refs.key, kv_head), rows
            )
            return total + softmax.d_scores(rows, keys.vectors(refs.value, kv_head))

        first, end = instance.range.first, instance.range.end
        if not sums_queries:
            first, end = lax.max(first, query_tile), lax.min(end, query_tile + 1)
        return lax.fori_loop(first, end, add_tile, total)

    zeros = jnp.zeros((variant.tiles.keys, variant.tiles.queries), jnp.float32)
    total = lax.fori_loop(np.int32(0), np.int32(math.prod(summed_shape)), add_head, zeros)
    instance = instance_at(kept)
    keys, queries = instance.held, instance.queries(query_tile)
    if sums_queries:
        store(d_bias, (*kept, 0, keys.span), total.sum(axis=1), keys.in_bounds)
    else:
        store(d_bias, (*kept, queries.span, keys.span), total.T, outer_mask(queries.in_bounds, keys.in_bounds))


def bias(variant: Variant, operands: Operands, rows: Rows) -> jax.Array:
    """The float32 gradient of a bias that varies along the keys. Any axis it broadcasts over may be left unsummed."""
    assert operands.bias is not None
    *leading, queries, keys = operands.bias.shape
    if queries == 1:
        # So small a result would give too few instances, and a row for each head costs little.
        leading = [*variant.batch_shape, operands.query.shape[2]]
    grid = (pl.cdiv(keys, variant.tiles.keys), pl.cdiv(queries, variant.tiles.queries), math.prod(leading))
    result = jax.ShapeDtypeStruct((*leading, queries, keys), jnp.float32)
    return variant.launch(_dbias_kernel, grid, result, operands, rows)
