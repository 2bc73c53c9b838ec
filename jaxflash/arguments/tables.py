"""What `checkify` is told of a page table and its lengths. Without it, the same faults are clamped."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.arguments import canonical
from jaxflash.core.pool import Pool
from jaxflash.transforms import faults


def report_starts(starts: jax.Array, is_live: Any, tokens: int) -> None:
    faults.report(is_live & (starts[1:] < starts[:-1]), "cu_seqlens_q must never fall, but does after sequence {index}")
    is_outside = is_live & ((starts[:-1] < 0) | (starts[1:] > tokens))
    faults.report(is_outside, f"cu_seqlens_q must lie from 0 to {tokens}, but does not for sequence {{index}}")


def report_pages(pool: Pool, table: jax.Array, lengths: Any, new_tokens: Any, reach: Any) -> None:
    """Looks at the pages of each sequence's new tokens, and of `reach` keys before them. Others may have been freed."""
    table, lengths = canonical.int32(table), canonical.int32(lengths)
    keys, is_live = table.shape[-1] * pool.page_size, new_tokens > 0
    message = f"key_value_seq_lengths must be at most the {keys} keys of a row of page_table, but is not for sequence"
    faults.report(is_live & (lengths > keys), message + " {index}")
    first = jnp.expand_dims(jnp.clip(lengths, 0, keys) - new_tokens - reach, -1)
    starts = jnp.expand_dims(jnp.arange(table.shape[-1], dtype=jnp.int32) * pool.page_size, range(lengths.ndim))
    is_used = (starts < lengths[..., None]) & (starts + pool.page_size > first)
    is_outside = is_live & (is_used & ((table < 0) | (table >= pool.pages))).any(-1)
    faults.report(
        is_outside, f"page_table must name pages from 0 to {pool.pages - 1}, but does not for sequence {{index}}"
    )


def report_layer(layer: jax.Array, layers: int) -> None:
    faults.report((layer < 0) | (layer >= layers), f"layer must be from 0 to {layers - 1}")
