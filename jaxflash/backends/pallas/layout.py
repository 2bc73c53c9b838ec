"""Brings operands into the form that the kernels index: one batch axis, and integers that are safe to use."""

import math

import jax
import jax.numpy as jnp

from jaxflash.backends.pallas import tiles
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Spec, total_offsets


def merge_batch(x: jax.Array, batch_rank: int) -> jax.Array:
    return x.reshape(math.prod(x.shape[:batch_rank]), *x.shape[batch_rank:])


def pad_tokens(x: jax.Array, fill: int = 0) -> jax.Array:
    """Pads the last axis to whole tiles, so that kernels load from it aligned and without a mask."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % tiles.LARGEST)], constant_values=fill)


def real_tokens(count: int, lengths: jax.Array | None, segments: jax.Array | None) -> jax.Array | None:
    """Which of `[B, count]` tokens are not padding, or None if all are."""
    real = None if lengths is None else jnp.arange(count, dtype=jnp.int32) < lengths[:, None]
    if segments is None:
        return real
    return segments[:, :count] >= 0 if real is None else real & (segments[:, :count] >= 0)


def _mark_padding(segments: jax.Array, lengths: jax.Array | None, mark: int) -> jax.Array:
    real = real_tokens(segments.shape[1], lengths, segments)
    assert real is not None
    return pad_tokens(jnp.where(real, segments, mark), mark)


def prepare(spec: Spec, operands: Operands) -> Operands:
    """The operands as kernels take them.

    Bias, mask and captured arrays keep their batch axes, which may broadcast. Offsets include `spec.offset`. Segment
    ids include the lengths, and mark padding with -1 among queries and -2 among keys, so comparing them settles both.
    """
    batch_rank, mask = operands.query.ndim - 3, operands.mask
    if mask is not None and 2**31 < mask.size <= 2**32:
        # Pallas indexes an array of up to 2**32 bytes with signed 32-bit integers. Wider elements get 64-bit ones.
        mask = mask.astype(jnp.int16)
    flat = jax.tree.map(lambda x: merge_batch(x, batch_rank), operands._replace(bias=None, mask=None, captured=()))
    flat = flat._replace(bias=operands.bias, mask=mask, captured=operands.captured)

    if flat.query_lengths is not None:
        flat = flat._replace(query_lengths=jnp.clip(flat.query_lengths, 0, flat.query.shape[1]))
    if flat.key_lengths is not None:
        flat = flat._replace(key_lengths=jnp.clip(flat.key_lengths, 0, paging.capacity(spec, flat)))
    if flat.offsets is not None:
        offsets = total_offsets(spec, flat.offsets)
        flat = flat._replace(offsets=offsets if offsets.shape[1] == 1 else pad_tokens(offsets))
    if flat.query_segments is not None:
        flat = flat._replace(
            query_segments=_mark_padding(flat.query_segments, flat.query_lengths, -1),
            key_segments=_mark_padding(flat.key_segments, flat.key_lengths, -2),
            query_lengths=None,
            key_lengths=None,
        )
    return flat
