"""Brings a call's arrays into the one form that backends take. An ordinary call needs no operation for that."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash.arguments import functions, scales
from jaxflash.arguments.options import Options, clamp_offset, describe
from jaxflash.arguments.parsing import Arrays
from jaxflash.core import checks
from jaxflash.core.checks import Shape
from jaxflash.core.spec import MAX_OFFSET, MAX_WINDOW, Operands, Spec, total_offsets, wide_dtype
from jaxflash.transforms import faults

_INT32 = np.iinfo(np.int32)


def dense(options: Options, arrays: Arrays) -> tuple[Spec, Operands]:
    """A call of `attention`. Where it has no batch axis, the operands get one."""
    query, key, value = arrays[:3]
    checks.main_arrays(query, key, value)
    spec, operands = prepare(options, arrays, key.shape[-3])
    operands = operands._replace(**scales.dense(arrays))
    if query.ndim == 3:
        operands = jax.tree.map(lambda array: array[None], operands)
    spec, operands = with_functions(options, spec, operands, key.shape[-3])
    return spec, constant(operands, scales.FORWARD_ONLY) if key.dtype in checks.EIGHT_BITS else operands


def with_dropout_origin(operands: Operands, first_query: ArrayLike, first_key: ArrayLike) -> Operands:
    """Makes dropout count queries and keys from these indices, for a call that is one block of a longer one."""
    if operands.dropout_seeds is None:
        return operands
    word = jnp.arange(4)
    origin = jnp.where(word == 2, first_query, first_key).astype(jnp.uint32)
    return operands._replace(dropout_seeds=jnp.where(word < 2, operands.dropout_seeds, origin))


def uses_positions(spec: Spec, operands: Operands) -> bool:
    """Whether offsets make any difference."""
    return spec.left is not None or spec.right is not None or operands.alibi_slopes is not None


def int32(array: jax.Array) -> jax.Array:
    """Converts integers, clamping those that do not fit."""
    if not np.can_cast(array.dtype, np.int32):
        array = jnp.clip(array, max(_INT32.min, jnp.iinfo(array.dtype).min), _INT32.max)
    return array.astype(jnp.int32)


def constant(tree: Any, message: str) -> Any:
    """The same arrays, which raise `TypeError` if they are differentiated."""

    def refuse(*_: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(refuse)
    return identity(tree)


def prepare(options: Options, arrays: Arrays, keys: int, page_size: int | None = None) -> tuple[Spec, Operands]:
    """All of a call that does not depend on how its keys are stored."""
    scales.check(arrays)
    query = arrays.query
    batch, (queries, heads, head_size) = query.shape[:-3], query.shape[-3:]
    wide = wide_dtype(query.dtype)

    def optional(name: str, convert: Callable[..., Any], *sizes: Any) -> Any:
        array = getattr(arrays, name)
        return None if array is None else convert(name, array, *sizes)

    query_segments, key_segments = optional("segment_ids", _segments, batch, queries, keys) or (None, None)
    operands = Operands(
        *arrays[:3],
        bias=optional("bias", _bias, (*batch, heads, queries, keys), wide),
        mask=optional("mask", _per_pair, (*batch, heads, queries, keys), "the bool"),
        sinks=optional("sinks", _per_head, (*batch, heads), wide),
        alibi_slopes=optional("alibi_slopes", _slopes, (*batch, heads), wide),
        scale=optional("scale", _scale, (*batch, heads), wide),
        dropout_seeds=optional("dropout_rng", _seeds, (*batch, heads), options.dropout_rate),
        query_lengths=optional("query_seq_lengths", _per_entry, batch),
        key_lengths=optional("key_value_seq_lengths", _per_entry, batch),
        left_sides=optional("left_side", _side, batch),
        right_sides=optional("right_side", _side, batch),
        query_segments=query_segments,
        key_segments=key_segments,
        **scales.of_query(arrays),
    )
    offset, offsets = _offsets(options, operands, optional("query_offset", _per_entry, batch), keys)
    spec = Spec(
        scale=1.0 if arrays.scale is not None else options.scale or head_size**-0.5,
        left=options.left,
        right=options.right,
        softcap=options.softcap,
        dropout_rate=options.dropout_rate,
        highest_precision=options.highest_precision and query.dtype == jnp.float32,
        reproducible=options.reproducible,
        forward_mode=options.forward_mode,
        batch_invariant=options.batch_invariant,
        page_size=page_size,
        implementation=options.implementation,
        residuals=options.return_residual,
        wants_max_logit=options.return_max_logit,
        finite_residuals=options.finite_residuals,
    )
    if not uses_positions(spec, operands) and not options.has_functions:
        return spec, operands
    return dataclasses.replace(spec, offset=offset), operands._replace(offsets=offsets)


def with_functions(options: Options, spec: Spec, operands: Operands, keys: int) -> tuple[Spec, Operands]:
    if not options.has_functions:
        return spec, operands
    *batch, queries, heads, _ = operands.query.shape
    shift = spec.offset if operands.offsets is None else total_offsets(spec, operands.offsets)
    if not uses_positions(spec, operands):  # the expressions hold their own
        spec, operands = dataclasses.replace(spec, offset=0), operands._replace(offsets=None)
    return functions.attach(options, spec, operands, functions.Frame(tuple(batch), heads, queries, keys, shift))


def _offsets(options: Options, operands: Operands, traced: jax.Array | None, keys: int) -> tuple[int, jax.Array | None]:
    """The static and the traced part of the first query's position."""
    static = options.offset
    parts = [] if traced is None else [jnp.clip(traced, -MAX_OFFSET, MAX_OFFSET)]
    if options.bottom_right:
        queries = operands.query.shape[-3]
        if operands.key_lengths is None:
            static += keys
        else:
            parts.append(jnp.clip(operands.key_lengths, 0, keys))
        if operands.query_lengths is None:
            static -= queries
        else:
            parts.append(-jnp.clip(operands.query_lengths, 0, queries))
    return clamp_offset(static), sum(parts[1:], parts[0])[..., None] if parts else None


def _per_pair(name: str, array: jax.Array, full: Shape, kind: str) -> jax.Array:
    checks.dtype(name, array, kind)
    # Like `jax.nn`, an unbatched call takes a leading axis of size 1.
    if len(full) == 3 and array.ndim == 4 and array.shape[0] == 1:
        array = array[0]
    checks.broadcasts(name, array, full, "[..., heads, queries, keys]")
    return jnp.expand_dims(array, range(len(full) - array.ndim))


def _bias(name: str, array: jax.Array, full: Shape, wide: DTypeLike) -> jax.Array:
    array = _per_pair(name, array, full, "a float")
    return array.astype(array.dtype if array.dtype in (jnp.bfloat16, jnp.float16, jnp.float32) else wide)


def _per_head(name: str, array: jax.Array, full: Shape, wide: DTypeLike) -> jax.Array:
    checks.dtype(name, array, "a float")
    checks.broadcasts(name, array, full, "[..., heads]")
    return jnp.broadcast_to(array.astype(wide), full)


def _slopes(name: str, array: jax.Array, full: Shape, wide: DTypeLike) -> jax.Array:
    message = "alibi_slopes cannot be differentiated: pass them through jax.lax.stop_gradient, or use a bias"
    return constant(_per_head(name, array, full, wide), message)


def _scale(name: str, array: jax.Array, full: Shape, wide: DTypeLike) -> jax.Array:
    checks.dtype(name, array, "a float", "an integer")
    checks.shape(name, array, (), "a scalar")
    return jnp.broadcast_to(array.astype(wide), full)


def _per_entry(name: str, array: jax.Array, batch: Shape) -> jax.Array:
    checks.dtype(name, array, "an integer")
    if not batch and array.shape == (1,):
        array = array[0]
    if array.ndim:
        checks.shape(name, array, batch, "the batch axes of query")
    return jnp.broadcast_to(int32(array), batch)


def _side(name: str, array: jax.Array, batch: Shape) -> jax.Array:
    side = int32(array)
    faults.report(side < 0, f"local_window_size must not be negative, but its {name.replace('_', ' ')} is")
    return jnp.broadcast_to(jnp.clip(side, 0, MAX_WINDOW), batch)


def _segments(name: str, ids: tuple[jax.Array, ...], batch: Shape, queries: int, keys: int) -> tuple[jax.Array, ...]:
    if len(ids) == 1 and queries != keys:
        raise ValueError(f"{name} must be a pair for {queries} queries and {keys} keys, but got one array")
    for side, tokens, meaning in ((ids[0], queries, "one for each query"), (ids[-1], keys, "one for each key")):
        checks.dtype(name, side, "an integer")
        checks.shape(name, side, (*side.shape[:-1], tokens), meaning)
        checks.broadcasts(name, side, (*batch, tokens), "[..., tokens]")
    ids = tuple(jnp.broadcast_to(side, (*batch, side.shape[-1])) for side in ids)
    if keys and not all(np.can_cast(side.dtype, np.int32) for side in ids):
        return _ranks(ids[0], ids[-1]), _ranks(ids[-1], ids[-1])
    return int32(ids[0]), int32(ids[-1])


def _ranks(ids: jax.Array, key_ids: jax.Array) -> jax.Array:
    """Ids too wide for int32, renumbered by their place among the keys' ids so that no two collide."""
    common = jnp.uint64 if 8 in (ids.dtype.itemsize, key_ids.dtype.itemsize) else jnp.uint32
    known, sought = jnp.sort(key_ids.astype(common)), ids.astype(common)
    place = jnp.vectorize(jnp.searchsorted, signature="(s),(t)->(t)")(known, sought)
    is_known = jnp.take_along_axis(known, place, -1, mode="clip") == sought
    return jnp.where(is_known & (ids >= 0), place, -1).astype(jnp.int32)


def _seeds(name: str, rng: jax.Array, full: Shape, rate: float) -> jax.Array | None:
    if not jnp.issubdtype(rng.dtype, jax.dtypes.prng_key):
        try:
            rng = jax.random.wrap_key_data(rng)
        except TypeError as error:
            raise TypeError(f"{name} must be a PRNG key or an array of them, but got {describe(rng)}") from error
    checks.broadcasts(name, rng, full, "[..., heads]")
    if not rate:
        return None
    if rng.ndim == 0:
        words = jax.random.bits(rng, (*full, 2), jnp.uint32)
    else:
        draw = functools.partial(jax.random.bits, shape=(2,), dtype=jnp.uint32)
        for _ in rng.shape:
            draw = jax.vmap(draw)  # type: ignore[assignment]
        words = jnp.broadcast_to(draw(rng), (*full, 2))
    return jnp.concatenate([words, jnp.zeros_like(words)], axis=-1)
