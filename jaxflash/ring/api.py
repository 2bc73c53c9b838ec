"""The public function, and the checks of its arguments."""

from collections.abc import Hashable
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxflash.arguments import canonical, functions, parsing
from jaxflash.arguments.options import Options, describe
from jaxflash.arguments.parsing import Arrays
from jaxflash.core import checks, meshes
from jaxflash.core.spec import MAX_TOKENS
from jaxflash.ring import rotation
from jaxflash.ring.schedule import Ring, ring_size

_CHUNKS_PER_DEVICE = {"contiguous": 1, "zigzag": 2}
_rotate = jax.jit(rotation.attend, static_argnums=(0, 1), inline=True)  # for a call with `score_mod` or `mask_mod`


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    **options: Any,
) -> Any:
    """`attention` inside `shard_map`, on a sequence that is split over `axis_name`.

    Keys and values travel round the devices while the kernel runs, so that each needs memory only for its own shard.

    Args:
        query: this device's shard, `[..., T, N, D]`.
        key: `[..., S, K, D]`.
        value: `[..., S, K, Dv]`.
        axis_name: the mesh axis, or a tuple of axes in the mesh's order, that the tokens are split over.
        layout: "contiguous", or "zigzag" for tokens that went through `to_zigzag`, which balances causal work.
        **options: those of `attention` but `bias`, `mask`, `align` and `query_offset`. Positions and lengths count
            in the whole sequence, and `segment_ids` are split like the tokens. The rest are the same on all devices
            of the ring, `dropout_rng` and what `score_mod` and `mask_mod` close over included.

    Returns:
        This device's shard of `out` `[..., T, N, Dv]`, or of `(out, L)` with L float32 `[..., T, N]`. The
        largest scores of `return_max_logit` are those of the whole ring.
    """
    for name in ("bias", "mask", "align", "query_offset", "layer", "batch_invariant"):
        if name in options:
            raise TypeError(f"ring_attention does not take {name}")
    if not isinstance(layout, str) or layout not in _CHUNKS_PER_DEVICE:
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', but got {describe(layout)}")
    ring_size(axis_name)  # before jit hashes the name
    return _ring_attention(*parsing.parse(query, key, value, **options), axis_name, _CHUNKS_PER_DEVICE[layout])


@functions.jit_without_functions(2, 3)
def _ring_attention(options: Options, arrays: Arrays, axis_name: Hashable, chunks: int) -> Any:
    for ids in arrays.segment_ids or ():
        # `attention` renumbers wider ids, which devices could not do alike.
        if np.issubdtype(ids.dtype, np.integer) and not np.can_cast(ids.dtype, np.int32):
            raise TypeError(f"segment_ids must fit int32 in ring_attention, but got {describe(ids)}")
    if arrays.key.dtype in checks.EIGHT_BITS:
        raise TypeError(f"ring_attention does not take 8-bit keys and values, but got {arrays.key.dtype}")
    spec, call = canonical.dense(options.without_functions(), arrays)
    devices = ring_size(axis_name)
    queries, keys = call.query.shape[-3], call.key.shape[-3]
    for name, tokens in (("query", queries), ("key", keys)):
        checks.at_most(name, devices * tokens, MAX_TOKENS, "tokens in the whole ring")
        if tokens % chunks:
            raise ValueError(f"layout='zigzag' needs an even number of tokens on each device, but {name} has {tokens}")
    ring = Ring(axis_name, devices, chunks, queries // chunks, keys // chunks, spec.left, spec.right)
    frame = functions.Frame(
        call.query.shape[:-3], call.query.shape[-2], devices * queries, devices * keys, has_blocks=True
    )
    spec, call = functions.attach(options, spec, call, frame)

    # Outside the custom rule, so that autodiff sums the gradients of what the devices share.
    call, _ = meshes.vary_alike((call, jax.lax.axis_index(axis_name)))
    result = _rotate(ring, spec, call)
    results = result.for_caller(arrays.query)
    if not options.return_max_logit:
        return results
    # Gathered, because `pmax` may drop a NaN.
    return *results[:-1], jax.lax.all_gather(results[-1], axis_name, to="invarying").max(0)
