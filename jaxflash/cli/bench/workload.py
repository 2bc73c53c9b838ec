"""A case's inputs, and the work that they ask for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.cli.bench import functions, serving
from jaxflash.cli.bench.cases import Case, Step
from jaxflash.quantizing import quantize

PASSES = ("forward", "both")
MOVING = {"query": "t_query", "key": "t_key", "value": "t_value"}  # and their tangents, in a case with a derivative
Inputs = dict[str, Any]


def document_starts(case: Case) -> np.ndarray:
    """Where each document starts, and where the last one ends."""
    cuts = min(case.documents or 1, case.tokens) - 1
    inner = np.random.default_rng(0).choice(np.arange(1, case.tokens), cuts, replace=False)
    return np.array([0, *sorted(inner), case.tokens], np.int32)


def masking(case: Case) -> dict[str, Any]:
    """The options that jaxflash, jax.nn and tokamax spell alike."""
    return {
        "is_causal": case.causal and not case.mask_mod,
        "local_window_size": (case.window - 1, 0) if case.window else None,
    }


def random_shapes(case: Case) -> Inputs:
    """The inputs that `random_arrays` makes."""
    if isinstance(case, Step):
        return jax.eval_shape(functools.partial(serving.with_pools, case), serving.random_shapes(case))
    return jax.eval_shape(functools.partial(_with_fp8, case), _drawn_shapes(case))


def _drawn_shapes(case: Case) -> Inputs:
    query = jax.ShapeDtypeStruct((case.batch, case.queries, case.heads, case.head_size), jnp.dtype(case.dtype))
    key = jax.ShapeDtypeStruct((case.batch, case.tokens, case.kv_heads, case.head_size), query.dtype)
    value, d_out = (jax.ShapeDtypeStruct((*like.shape[:3], case.output_size), like.dtype) for like in (key, query))
    shapes = {"query": query, "key": key, "value": value, "d_out": d_out}
    if case.mask:
        rows = case.queries if case.mask == "pairs" else 1
        shapes["mask"] = jax.ShapeDtypeStruct((case.batch, 1, rows, case.tokens), bool)
    if case.bias:
        shapes["bias"] = jax.ShapeDtypeStruct((1, case.heads, case.queries, case.tokens), query.dtype)
    if case.sinks:
        shapes["sinks"] = jax.ShapeDtypeStruct((case.heads,), jnp.float32)
    if case.score_mod == "table":
        shapes["table"] = jax.ShapeDtypeStruct((case.heads, 2 * functions.TABLE_REACH + 1), jnp.float32)
    if case.derivative:
        shapes |= {tangent: shapes[name] for name, tangent in MOVING.items()}
    return shapes


def random_arrays(case: Case, key: jax.Array) -> Inputs:
    """Gaussian inputs. They are drawn as float32, since 16-bit draws take few distinct values."""
    shapes, arrays = serving.random_shapes(case) if isinstance(case, Step) else _drawn_shapes(case), {}
    for (name, shape), subkey in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        normal = jax.random.normal(subkey, shape.shape)
        # A mask hides a sixth of the keys, but never the first: libraries differ on rows that see nothing.
        arrays[name] = (normal > -1).at[..., 0].set(True) if name == "mask" else normal.astype(shape.dtype)
    return serving.with_pools(case, arrays) if isinstance(case, Step) else _with_fp8(case, arrays)


def _with_fp8(case: Case, arrays: Inputs) -> Inputs:
    """Adds `fp8`, the stored numbers and their scales, and gives the 16-bit arrays the values that those stand for."""
    if not case.fp8:
        return arrays
    fp8 = {name: quantize(arrays[name], jnp.float8_e4m3fn, "tensor") for name in ("query", "key", "value")}
    true = {name: (stored.astype(scale.dtype) * scale).astype(case.dtype) for name, (stored, scale) in fp8.items()}
    return arrays | true | {"fp8": fp8}


def alibi_slopes(case: Case) -> np.ndarray:
    return 2 ** (-8 * np.arange(1, case.heads + 1, dtype=np.float32) / case.heads)


def integers(case: Case) -> Inputs:
    """Lengths, offsets and ids, in the form that each library takes. They are arguments, as in a real model."""
    arrays: Inputs = serving.integers(case) if isinstance(case, Step) else {}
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
    if case.dropout:
        arrays["seed"] = np.array(0)
    if case.decode:
        arrays["lengths"] = np.full(case.batch, case.tokens)
    if case.page_size:
        # Each sequence's pages are shuffled among themselves, which leaves the result that of the dense cache.
        pages = np.arange(case.batch * case.tokens // case.page_size).reshape(case.batch, -1)
        arrays["page_table"] = np.random.default_rng(0).permuted(pages, axis=1)
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def _keys_seen(case: Case) -> np.ndarray:
    """How many keys each query of one batch entry sees."""
    if case.mask_mod:
        return functions.keys_seen(case)
    starts = document_starts(case)
    lengths = np.diff(starts)
    seen = np.arange(case.tokens) - np.repeat(starts[:-1], lengths) + 1 if case.causal else np.repeat(lengths, lengths)
    return np.minimum(seen, case.window or case.tokens)[-case.queries :].astype(np.int64)


def operations(case: Case, passes: str) -> float:
    """2 x (D + Dv) for each pair and head that is visible before `mask`; 3.5 times that with the backward pass."""
    pairs = serving.pairs(case) if isinstance(case, Step) else case.batch * int(_keys_seen(case).sum())
    forward = 2.0 * (case.head_size + case.output_size) * case.heads * pairs
    forward *= 3 if case.derivative else 1  # each product, and one with the tangent of either factor
    return forward if passes == "forward" else 3.5 * forward


def least_bytes(case: Case, passes: str) -> int:
    """What any kernel must read and write."""
    keys = int(_keys_seen(case)[0]) if case.decode else case.tokens
    row_bytes = (case.head_size + case.output_size) * jnp.dtype(case.dtype).itemsize
    rows = case.batch * (case.queries * case.heads + keys * case.kv_heads)
    return rows * row_bytes * (1 if passes == "forward" else 3)
