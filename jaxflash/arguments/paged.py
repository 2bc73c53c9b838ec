"""Checks pools of pages and their tables, and reduces the paged calls to a `Spec` and `Operands`."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.arguments import canonical, drafts, functions, options, parsing, scales, tables, varlen
from jaxflash.arguments.drafts import Draft
from jaxflash.arguments.options import Options
from jaxflash.arguments.parsing import Arrays
from jaxflash.core import checks
from jaxflash.core.checks import Shape
from jaxflash.core.paging import POOLED
from jaxflash.core.pool import LAYOUTS, Pool
from jaxflash.core.spec import MAX_ROWS, MAX_TOKENS, Operands, Spec

_SHAPES = {
    "NHD": "pages, page size, heads",
    "HND": "pages, heads, page size",
    "head_major": "heads, pages, page size",
    "interleaved": "pages, page size, 2 * heads",
    "stacked": "pages, 2, page size, heads",
}


class Storage(NamedTuple):
    """The static options that say how the cache is kept."""

    layout: str
    value_size: int | None
    is_one_pool: bool  # whether `value_pages` was None, so that `Arrays.value` is the pool of keys again


class Paging(NamedTuple):
    """The arrays that say where a call's keys are. Only a ragged call has the last two."""

    page_table: Any
    layer: Any
    cu_seqlens_q: Any = None
    num_seqs: Any = None


class Sequences(NamedTuple):
    """A ragged batch, with every number made safe."""

    starts: jax.Array  # [sequences + 1], which never decrease
    ids: jax.Array  # [tokens]: -1 before the first sequence, and one past the last after it
    lengths: jax.Array  # [tokens]: of each token's sequence, or 0 if none owns it
    offsets: jax.Array  # [tokens]: each token's position, less its index


def storage(layout: Any, value_size: Any, value_pages: Any) -> Storage:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, but got {options.describe(layout)}")
    if value_size is not None and not options.is_integer(value_size):
        raise TypeError(f"value_size must be a Python int or None, but got {options.describe(value_size)}")
    if value_size is not None and (value_pages is not None or "side" in LAYOUTS[layout]):
        raise ValueError("value_size needs value_pages=None, and the layout 'NHD', 'HND' or 'head_major'")
    return Storage(layout, None if value_size is None else int(value_size), value_pages is None)


def pools(key_pages: Any, value_pages: Any) -> tuple[Any, Any]:
    keys = parsing.array("key_pages", key_pages)
    return keys, keys if value_pages is None else parsing.array("value_pages", value_pages)


def paging(page_table: Any, layer: Any) -> Paging:
    return Paging(parsing.indices("page_table", page_table), None if layer is None else parsing.indices("layer", layer))


def ragged_paging(page_table: Any, layer: Any, cu_seqlens_q: Any, num_seqs: Any) -> Paging:
    return paging(page_table, layer)._replace(
        cu_seqlens_q=parsing.indices("cu_seqlens_q", cu_seqlens_q),
        num_seqs=None if num_seqs is None else parsing.indices("num_seqs", num_seqs),
    )


def batched(static: Options, kept: Storage, arrays: Arrays, where: Paging) -> tuple[Spec, Operands]:
    """A call of `paged_attention`."""
    pool = check_pools(kept, arrays, where.layer)
    batch, table = arrays.query.shape[:-3], where.page_table
    checks.shape("page_table", table, (*batch, *(table.shape[-1:] or (1,))), "a row for each batch entry")
    keys = check_table(pool, table)
    spec, operands = canonical.prepare(static, arrays, keys, pool.page_size)
    queries = arrays.query.shape[-3]
    new_tokens = queries if operands.query_lengths is None else jnp.minimum(operands.query_lengths, queries)
    tables.report_pages(pool, table, operands.key_lengths, new_tokens, _reach(static, arrays))
    call = _with_pools(spec, operands, pool, kept, arrays, where)
    return _forward_only("paged_attention", *canonical.with_functions(static, *call, keys))


def layered(static: Options, arrays: Arrays, layer: jax.Array) -> tuple[Spec, Operands]:
    """A call of `attention` on one layer of a dense cache, which is a pool with one page for each batch entry."""
    query, batch = arrays.query, arrays.query.shape[:-3]
    for name in ("key", "value"):
        stacked = getattr(arrays, name)
        checks.rank(name, stacked, query.ndim + 1, "[layers, ..., tokens, heads, head size] where layer is given")
        checks.shape(name, stacked, (max(arrays.key.shape[0], 1), *stacked.shape[1:]), "with one or more layers")
        checks.limits(name, stacked.shape)
    checks.main_arrays(query, *(jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in arrays[1:3]))
    layer, pages, keys = _scalar("layer", layer), math.prod(batch), arrays.key.shape[-3]
    tables.report_layer(layer, arrays.key.shape[0])
    pool = Pool("NHD", pages, max(keys, 1), arrays.value.shape[-1], is_layered=True)
    spec, operands = canonical.prepare(static, arrays, keys, pool.page_size)
    for name, array in ({"key": arrays.key, "value": arrays.value} | scales.dense(arrays)).items():
        if name in POOLED:
            array = jnp.expand_dims(jax.lax.collapse(array, 0, -2), range(len(batch)))
        else:
            array = jnp.take(array, layer, 0, mode="clip")
        operands = operands._replace(**{name: array})
    table = jnp.arange(pages, dtype=jnp.int32).reshape(*batch, 1)[..., :keys]
    operands = operands._replace(page_table=table, layer=jnp.broadcast_to(layer, batch))
    call = dataclasses.replace(spec, pool=pool), operands if batch else jax.tree.map(lambda x: x[None], operands)
    return _forward_only("attention with a layer", *canonical.with_functions(static, *call, keys))


def ragged(static: Options, kept: Storage, arrays: Arrays, where: Paging, draft: Draft) -> tuple[Spec, Operands]:
    """A call of `ragged_paged_attention`, as a batch of one."""
    checks.rank("query", arrays.query, 3, "[tokens, heads, head size]")
    pool = check_pools(kept, arrays, where.layer)
    batch = sequences(pool, arrays.query.shape[0], arrays.key_value_seq_lengths, where, _reach(static, arrays))
    arrays, keys = arrays._replace(key_value_seq_lengths=None), check_table(pool, where.page_table)
    spec, operands = canonical.prepare(static, arrays, keys, pool.page_size)
    operands = operands._replace(
        query_starts=batch.starts,
        token_spans=jnp.stack([jnp.zeros_like(batch.lengths), batch.lengths], -1),
        offsets=batch.offsets,
        **drafts.operands(draft, spec, operands),
    )
    spec, operands = _with_pools(
        spec, operands, pool, kept, arrays, where._replace(page_table=where.page_table.ravel())
    )
    if static.has_functions:
        tokens, heads, _ = arrays.query.shape
        count = max(len(batch.starts) - 1, 1)
        ids = jnp.clip(batch.ids, 0, count - 1)[None]
        frame = functions.Frame((1,), heads, tokens, keys, batch.offsets[None], query_sequences=ids, sequences=count)
        spec, operands = functions.attach(static, spec, operands, drafts.with_positions(frame, draft, batch.starts))
    return _forward_only("ragged_paged_attention", spec, operands)


def sequences(pool: Pool, tokens: int, lengths: Any, where: Paging, reach: Any = 0) -> Sequences:
    """Checks a ragged batch, in which the call touches each sequence's new tokens and `reach` keys before them."""
    checks.rank("page_table", where.page_table, 2, "[sequences, pages of each]")
    count = where.page_table.shape[0]
    checks.dtype("key_value_seq_lengths", lengths, "an integer")
    checks.shape("key_value_seq_lengths", lengths, (count,), "one for each row of page_table")
    checks.dtype("cu_seqlens_q", where.cu_seqlens_q, "an integer")
    checks.shape("cu_seqlens_q", where.cu_seqlens_q, (count + 1,), "one more than the rows of page_table")
    keys, starts = check_table(pool, where.page_table), canonical.int32(where.cu_seqlens_q)
    last = count if where.num_seqs is None else jnp.maximum(_scalar("num_seqs", where.num_seqs), 0)
    is_live = jnp.arange(count + 1, dtype=jnp.int32) <= last
    tables.report_starts(starts, is_live[1:], tokens)
    starts = varlen.safe_boundaries("cu_seqlens_q", jnp.where(is_live, starts, 0), tokens)
    tables.report_pages(pool, where.page_table, lengths, jnp.diff(starts), reach)
    ids, lengths = varlen.sequence_ids(starts, tokens), jnp.clip(canonical.int32(lengths), 0, keys)
    # Both -1 and `count` index the zeros that padding adds. Such tokens see nothing, and take a neighbour's offset.
    offsets = jnp.pad(lengths - starts[1:], (0, 1))[jnp.clip(ids, 0, max(count - 1, 0))]
    return Sequences(starts, ids, jnp.pad(lengths, (0, 1))[ids], offsets)


def check_table(pool: Pool, table: jax.Array) -> int:
    """How many keys one of its rows holds."""
    checks.dtype("page_table", table, "an integer")
    keys = table.shape[-1] * pool.page_size
    if pool.page_size == 0 or (pool.pages == 0 and keys):
        raise ValueError(
            f"key_pages must hold at least one page of one token, but got ({pool.pages}, {pool.page_size}) of those"
        )
    checks.at_most("page_table", keys, MAX_TOKENS, "tokens in a row")
    return keys


def check_pools(kept: Storage, arrays: Arrays, layer: Any, query_name: str = "query") -> Pool:
    """Checks the pools against each other and against the query."""
    query, keys, values = arrays[:3]
    if kept.is_one_pool != ("side" in LAYOUTS[kept.layout] or kept.value_size is not None):
        expected = "an array, unless value_size is given," if kept.is_one_pool else "None"
        raise ValueError(f"value_pages must be {expected} in the layout {kept.layout!r}")
    checks.rank("query", query, max(query.ndim, 3), "[..., tokens, heads, head size]")
    is_layered, one_layer = layer is not None, keys.shape[layer is not None :]
    sizes = _sizes(kept.layout, one_layer)
    if sizes is None or (sizes["head"] and query.shape[-2] % sizes["head"]):
        raise ValueError(
            f"key_pages must have the shape [{'layers, ' * is_layered}{_SHAPES[kept.layout]}, head size] in the layout "
            f"{kept.layout!r}, with heads that divide the {query.shape[-2]} of {query_name}, but got {keys.shape}"
            + _hint(keys.shape, is_layered, query.shape[-2], kept)
        )
    checks.shape("value_pages", values, (*keys.shape[:-1], *values.shape[-1:]), "that of key_pages, but for the size")
    tokens = (sizes["page"] * sizes["slot"], sizes["head"])
    as_tokens = (jax.ShapeDtypeStruct((*tokens, pool.shape[-1]), pool.dtype) for pool in (keys, values))
    checks.shape("key_pages", keys, (*keys.shape[:-1], query.shape[-1]), f"with the head size of {query_name}")
    checks.main_arrays(query, *as_tokens, paged=True)
    checks.at_most("key_pages", math.prod(keys.shape[:-1]), MAX_ROWS, "rows (of one head of one token)")
    if is_layered and keys.shape[0] == 0:
        raise ValueError(f"key_pages must hold at least one layer, but got the shape {keys.shape}")
    if is_layered:
        tables.report_layer(_scalar("layer", layer), keys.shape[0])
    if kept.value_size is not None and not 0 < kept.value_size <= keys.shape[-1]:
        raise ValueError(f"value_size must be from 1 to the head size {keys.shape[-1]}, but got {kept.value_size}")
    return Pool(kept.layout, sizes["page"], sizes["slot"], kept.value_size or values.shape[-1], is_layered)


def check_new_tokens(kept: Storage, arrays: Arrays, new: dict[str, jax.Array], layer: Any) -> tuple[Storage, Pool]:
    """Checks what `append_pages` is to write against the pools. With no new values, those lie in the keys."""
    for name, tokens in new.items():
        checks.rank(name, tokens, 3, "[tokens, heads, head size]")
        checks.dtype(name, tokens, "a float")
    if ("value" not in new) != (kept.is_one_pool and "side" not in LAYOUTS[kept.layout]):
        raise ValueError("value must be None exactly where the pool holds keys alone, and value_pages is None")
    count, heads, size = new["key"].shape
    if "value" not in new:
        kept = kept._replace(value_size=size)
    dtype = jnp.float32 if arrays.key.dtype in checks.EIGHT_BITS else arrays.key.dtype
    pool = check_pools(kept, arrays._replace(query=jax.ShapeDtypeStruct((count, heads, size), dtype)), layer, "key")
    for name, tokens in new.items():
        expected = count, heads_of(pool, arrays.key), size if name == "key" else pool.value_size
        checks.shape(name, tokens, expected, "with the heads and size of its pool")
    for name, scale in (("key_scale", arrays.key_scale), ("value_scale", arrays.value_scale)):
        if scale is not None and scale.ndim > 1 and scale.dtype != jnp.float32:
            raise TypeError(f"{name} must be float32 to be filled in, but got {scale.dtype}")
    return kept, pool


def check_scales(pool: Pool, kept: Storage, arrays: Arrays) -> dict[str, jax.Array]:
    """The scales of "key" and "value": each one number, one for each head, or one for each row of the pool."""
    scales.check(arrays._replace(query_scale=None))
    found, heads, rows = scales.given(arrays), heads_of(pool, arrays.key), arrays.key.shape[:-1]
    for side, scale in found.items():
        if scale.shape not in ((), (heads,), rows):
            raise ValueError(f"{side}_scale must have the shape (), {(heads,)} or {rows}, but got {scale.shape}")
    if found and kept.is_one_pool and (kept.value_size or max(scale.ndim for scale in found.values()) > 1):
        if arrays.value_scale is not None:
            raise ValueError("value_scale must be None here: key_scale covers all of the one pool")
        found["value"] = found["key"]
    return found


def heads_of(pool: Pool, stored: jax.Array) -> int:
    return stored.shape[pool.is_layered + LAYOUTS[pool.layout].index("head")] // (1 + (pool.layout == "interleaved"))


def layer_of(where: Paging) -> jax.Array | None:
    return None if where.layer is None else _scalar("layer", where.layer)


def _reach(static: Options, arrays: Arrays) -> Any:
    if arrays.left_side is not None:
        return jnp.clip(canonical.int32(arrays.left_side), 0, MAX_TOKENS)
    return MAX_TOKENS if static.left is None else static.left


def _scalar(name: str, array: jax.Array) -> jax.Array:
    checks.dtype(name, array, "an integer")
    if array.shape not in ((), (1,)):
        raise ValueError(f"{name} must be one integer, but got the shape {array.shape}")
    return canonical.int32(array).reshape(())


def _sizes(layout: str, shape: Shape) -> dict[str, int] | None:
    """What the axes of one layer mean, or None if it cannot be in this layout."""
    if layout == "interleaved":
        if len(shape) != 4 or shape[2] % 2:
            return None
        shape = (*shape[:2], shape[2] // 2, 2, shape[3])
    sizes = dict(zip(LAYOUTS[layout], shape, strict=False))
    return sizes if len(shape) == len(LAYOUTS[layout]) + 1 and sizes.get("side", 2) == 2 else None


def _hint(shape: Shape, is_layered: bool, heads: int, kept: Storage) -> str:
    def fitting(shape: Shape) -> str:
        has_sides = kept.is_one_pool and kept.value_size is None
        found = {layout: _sizes(layout, shape) for layout, axes in LAYOUTS.items() if ("side" in axes) == has_sides}
        names = [name for name, sizes in found.items() if sizes and sizes["head"] and heads % sizes["head"] == 0]
        return " or ".join(map(repr, names))

    if names := fitting(shape[is_layered:]):
        return f"; it would fit the layout {names}"
    if names := fitting(shape[not is_layered :]):
        return f"; {'without' if is_layered else 'with'} a layer, it would fit the layout {names}"
    return ""


def _with_pools(
    spec: Spec, operands: Operands, pool: Pool, kept: Storage, arrays: Arrays, where: Paging
) -> tuple[Spec, Operands]:
    batch, layer = arrays.query.shape[:-3], layer_of(where)

    def merge(stored: jax.Array) -> jax.Array:
        return jnp.expand_dims(pool.merge(stored), range(len(batch)))

    operands = operands._replace(
        key=merge(arrays.key),
        value=merge(arrays.value),
        page_table=canonical.int32(where.page_table),
        layer=None if layer is None else jnp.broadcast_to(layer, batch),
        **scales.pooled(check_scales(pool, kept, arrays), (*batch, heads_of(pool, arrays.key)), merge),
    )
    if pool.layout != "NHD" or pool.is_layered or kept.is_one_pool:
        spec = dataclasses.replace(spec, pool=pool, latent=kept.value_size is not None)
    return spec, operands if batch else jax.tree.map(lambda array: array[None], operands)


def _forward_only(name: str, spec: Spec, operands: Operands) -> tuple[Spec, Operands]:
    return spec, canonical.constant(operands, f"{name} is forward only: it cannot be differentiated")
