"""Checks the tree of draft tokens that speculative decoding verifies in one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.arguments import canonical, functions, parsing
from jaxflash.core import checks
from jaxflash.core.spec import MAX_TOKENS, Operands, Spec


class Draft(NamedTuple):
    mask: Any
    positions: Any


def parse(draft_mask: Any, query_positions: Any) -> Draft:
    return Draft(
        None if draft_mask is None else parsing.array("draft_mask", draft_mask),
        None if query_positions is None else parsing.indices("query_positions", query_positions),
    )


def operands(draft: Draft, spec: Spec, call: Operands) -> dict[str, Any]:
    """Those that make a difference to a ragged call."""
    tokens, found = call.query.shape[0], {}
    for name, array in zip(("draft_mask", "query_positions"), draft, strict=True):
        if array is not None and spec.right != 0:
            raise ValueError(f"{name} needs is_causal=True: it says how the new tokens follow one another")
    if draft.mask is not None:
        checks.dtype("draft_mask", draft.mask, "the bool")
        checks.rank("draft_mask", draft.mask, 2, "[tokens, most new tokens of a draft]")
        checks.shape("draft_mask", draft.mask, (tokens, draft.mask.shape[1]), "a row for each token")
        if draft.mask.shape[1]:
            found["draft_mask"] = draft.mask
    if draft.positions is not None:
        checks.dtype("query_positions", draft.positions, "an integer")
        checks.shape("query_positions", draft.positions, (tokens,), "one for each token")
        if spec.left is not None or call.alibi_slopes is not None:
            found["query_positions"] = positions(draft)
    return found


def positions(draft: Draft) -> jax.Array:
    return jnp.clip(canonical.int32(draft.positions), -MAX_TOKENS, MAX_TOKENS)


def with_positions(frame: functions.Frame, draft: Draft, starts: jax.Array) -> functions.Frame:
    """Makes the two functions see each new token's position, in place of where it lies in the cache."""
    if draft.positions is None:
        return frame
    moved, first_rows = positions(draft)[None], starts.at[frame.query_sequences].get(mode="clip")
    new_keys = functions.NewKeys(jnp.asarray(frame.query_shift), first_rows, moved)
    return frame._replace(query_shift=moved - jnp.arange(frame.queries, dtype=jnp.int32)[None], new_keys=new_keys)
