"""Cuts one batch entry into splash attention's blocks, and lists those that can hold a visible pair.

Splash's own mask classes make those lists on the host, by looking at every pair. These come from each block's least
and greatest position and id, on the device, so that traced offsets, lengths and segment ids skip blocks too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from jaxflash.core.spec import Operands, Spec, total_offsets

LANES = 128
_BLOCK_TOKENS = 512
# A list lives in the TPU's scalar memory, at three bytes an entry.
_MOST_ENTRIES = 2**16
_INT32 = np.iinfo(np.int32)


class Side(NamedTuple):
    """The queries or the keys, padded to so many `blocks` of `size` tokens."""

    blocks: int
    size: int

    @classmethod
    def of(cls, tokens: int, largest: int) -> "Side":
        count = -(-tokens // largest)
        return cls(count, -(-tokens // (count * LANES)) * LANES)

    @property
    def tokens(self) -> int:
        return self.blocks * self.size

    def bounds(self, values: jax.Array, is_live: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each block's least and greatest value among its live tokens. With none, the least is the greater."""
        values, is_live = values.reshape(self), is_live.reshape(self)
        return values.min(1, where=is_live, initial=_INT32.max), values.max(1, where=is_live, initial=_INT32.min)


class Blocks(NamedTuple):
    queries: Side
    keys: Side
    window: int | None  # its left and right sides together, where that bounds how many blocks see each other

    @classmethod
    def of(cls, spec: Spec, operands: Operands) -> "Blocks":
        # The interpreter's small blocks let short tests span several.
        largest = _BLOCK_TOKENS if spec.platform == "tpu" else LANES
        is_diagonal = operands.offsets is None or operands.offsets.shape[-1] == 1
        window = spec.left + spec.right if is_diagonal and spec.left is not None and spec.right is not None else None
        return cls(Side.of(operands.query.shape[-3], largest), Side.of(operands.key.shape[-3], largest), window)

    def steps(self, outer: Side, inner: Side) -> int:
        """The most blocks of `inner` that one block of `outer` can meet."""
        if self.window is None:
            return inner.blocks
        return min(inner.blocks, -(-(outer.size + self.window - 1) // inner.size) + 1)

    @property
    def fit(self) -> bool:
        sides = ((self.queries, self.keys), (self.keys, self.queries))
        return all(
            inner.blocks < 2**15 and outer.blocks * self.steps(outer, inner) <= _MOST_ENTRIES for outer, inner in sides
        )


class Visibility:
    """What splash needs to know of which pairs are visible, for operands with no batch axis."""

    def __init__(self, spec: Spec, operands: Operands) -> None:
        self.spec = spec
        self.blocks = blocks = Blocks.of(spec, operands)
        queries, keys = operands.query.shape[0], operands.key.shape[0]
        # Two different negative ids, so that hidden queries and hidden keys do not see each other.
        query_ids = _ids(blocks.queries, queries, operands.query_lengths, operands.query_segments, hidden=-1)
        key_ids = _ids(blocks.keys, keys, operands.key_lengths, operands.key_segments, hidden=-2)
        self.live_queries, self.live_keys = query_ids >= 0, key_ids >= 0
        is_padded = (queries, keys) != (blocks.queries.tokens, blocks.keys.tokens)
        hiding = (operands.query_lengths, operands.key_lengths, operands.query_segments)
        self.ids = SegmentIds(query_ids, key_ids) if is_padded or any(one is not None for one in hiding) else None

        offsets = spec.offset if operands.offsets is None else total_offsets(spec, operands.offsets)
        positions = jnp.arange(queries, dtype=jnp.int32) + offsets
        self._positions = jnp.pad(positions, (0, blocks.queries.tokens - queries))

        least, greatest = blocks.queries.bounds(query_ids, self.live_queries)
        least_of_keys, greatest_of_keys = blocks.keys.bounds(key_ids, self.live_keys)
        meets = jnp.maximum(least[:, None], least_of_keys) <= jnp.minimum(greatest[:, None], greatest_of_keys)
        first, last = blocks.queries.bounds(self._positions, self.live_queries)
        first_key = jnp.arange(blocks.keys.blocks, dtype=jnp.int32) * blocks.keys.size
        if spec.left is not None:
            meets &= first[:, None] - spec.left < first_key + blocks.keys.size
        if spec.right is not None:
            meets &= last[:, None] + spec.right >= first_key
        self._meets = meets

    @property
    def has_window(self) -> bool:
        return self.spec.left is not None or self.spec.right is not None

    def in_window(self, position: jax.Array, key: jax.Array) -> jax.Array:
        """Splash calls this inside its kernels."""
        left, right = self.spec.left, self.spec.right
        sides = [] if left is None else [key >= position - left]
        sides += [] if right is None else [key <= position + right]
        return functools.reduce(jnp.logical_and, sides)

    def keys_of_queries(self) -> MaskInfo:
        """For the kernels that walk a block of queries over the keys."""
        return self._info(*_walks(self._meets, self.blocks.steps(self.blocks.queries, self.blocks.keys)))

    def queries_of_keys(self) -> MaskInfo:
        """For the kernel that walks a block of keys over the queries."""
        indices, runs = _walks(self._meets.T, self.blocks.steps(self.blocks.keys, self.blocks.queries))
        return self._info(indices.T, runs.T)

    def _info(self, indices: jax.Array, runs: jax.Array) -> MaskInfo:
        return MaskInfo(
            data_next=indices[None].astype(jnp.int16),
            mask_next=None,
            block_mask=runs[None].astype(jnp.int8),
            partial_mask_blocks=None,
            q_sequence=self._positions if self.has_window else None,  # type: ignore[arg-type]
        )


def _ids(side: Side, tokens: int, length: jax.Array | None, segments: jax.Array | None, hidden: int) -> jax.Array:
    """Segment ids for the padded tokens, with `hidden` for those that take part in no pair."""
    ids = jnp.zeros(tokens, jnp.int32) if segments is None else segments
    is_live = ids >= 0 if length is None else (ids >= 0) & (jnp.arange(tokens, dtype=jnp.int32) < length)
    return jnp.pad(jnp.where(is_live, ids, hidden), (0, side.tokens - tokens), constant_values=hidden)


def _walks(meets: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
    """For each row and step, the block to load and whether to compute on it. Idle steps load nothing new."""
    first = meets.argmax(1, keepdims=True)
    last = meets.shape[1] - 1 - meets[:, ::-1].argmax(1, keepdims=True)
    wanted = first + jnp.arange(steps)
    indices = jnp.where(meets.any(1, keepdims=True), jnp.minimum(wanted, last), 0)
    return indices, (wanted <= last) & jnp.take_along_axis(meets, indices, 1)
