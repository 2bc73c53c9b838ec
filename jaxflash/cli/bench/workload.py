"""A case's inputs, and the work that they ask for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.cli.bench.cases import Case

PASSES = ("forward", "both")
Inputs = dict[str, Any]


def document_starts(case: Case) -> np.ndarray:
    """Where each document starts, and where the last one ends."""
    cuts = min(case.documents or 1, case.tokens) - 1
    inner = np.random.default_rng(0).choice(np.arange(1, case.tokens), cuts, replace=False)
    return np.array([0, *sorted(inner), case.tokens], np.int32)


def masking(case: Case) -> dict[str, Any]:
    """The options that jaxflash, jax.nn and tokamax spell alike."""
    return {"is_causal": case.causal, "local_window_size": (case.window - 1, 0) if case.window else None}


def float_shapes(case: Case) -> Inputs:
    query = jax.ShapeDtypeStruct((case.batch, case.queries, case.heads, case.head_size), jnp.dtype(case.dtype))
    key = jax.ShapeDtypeStruct((case.batch, case.tokens, case.kv_heads, case.head_size), query.dtype)
    shapes = {"query": query, "key": key, "value": key, "d_out": query}
    if case.bias:
        shapes["bias"] = jax.ShapeDtypeStruct((1, case.heads, case.queries, case.tokens), query.dtype)
    if case.sinks:
        shapes["sinks"] = jax.ShapeDtypeStruct((case.heads,), jnp.float32)
    return shapes


def draw_floats(case: Case, key: jax.Array) -> Inputs:
    """Gaussian inputs. They are drawn as float32, since 16-bit draws take few distinct values."""
    shapes = float_shapes(case)
    return {
        name: jax.random.normal(subkey, shape.shape).astype(shape.dtype)
        for (name, shape), subkey in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True)
    }


def integers(case: Case) -> Inputs:
    """Lengths, offsets and ids, in the form that each library takes. They are arguments, as in a real model."""
    arrays: Inputs = {}
    if case.documents:
        starts = document_starts(case)
        lengths = np.diff(starts)
        arrays |= {
            "starts": starts,
            "lengths": lengths,
            "segment_ids": np.repeat(np.arange(len(lengths)), lengths)[None],
        }
    if case.varlen:
        arrays["starts"] = np.arange(case.batch + 1) * case.tokens
    if case.decode:
        arrays["lengths"] = np.full(case.batch, case.tokens)
    if case.page_size:
        # Each sequence's pages are shuffled among themselves, which leaves the result that of the dense cache.
        pages = np.arange(case.batch * case.tokens // case.page_size).reshape(case.batch, -1)
        arrays["page_table"] = np.random.default_rng(0).permuted(pages, axis=1)
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def _keys_seen(case: Case) -> np.ndarray:
    """How many keys each query of one batch entry sees."""
    starts = document_starts(case)
    lengths = np.diff(starts)
    seen = np.arange(case.tokens) - np.repeat(starts[:-1], lengths) + 1 if case.causal else np.repeat(lengths, lengths)
    return np.minimum(seen, case.window or case.tokens)[-case.queries :].astype(np.int64)


def operations(case: Case, passes: str) -> float:
    """4 x head size for each visible pair and head, and 3.5 times that with the backward pass."""
    forward = 4.0 * case.head_size * case.batch * case.heads * int(_keys_seen(case).sum())
    return forward if passes == "forward" else 3.5 * forward


def least_bytes(case: Case, passes: str) -> int:
    """What any kernel must read and write."""
    keys = int(_keys_seen(case)[0]) if case.decode else case.tokens
    rows = 2 * case.batch * (case.queries * case.heads + keys * case.kv_heads)
    return rows * case.head_size * jnp.dtype(case.dtype).itemsize * (1 if passes == "forward" else 3)
