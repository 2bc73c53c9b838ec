"""Both passes round the ring, under one `jax.custom_vjp`.

Plain autodiff would keep every block of keys that passed. This keeps the output and L, and sends the keys round again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxflash.arguments import functions
from jaxflash.arguments.canonical import uses_positions, with_dropout_origin
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted, saved_part, wide_dtype
from jaxflash.merging import merge
from jaxflash.ring.schedule import Index, Pair, Ring
from jaxflash.transforms import debugging, primitives
from jaxflash.transforms.autodiff import CHECKPOINT_NAME, Result

_AT_HOME = range(1)  # the hop at which a device holds its own keys


class _Keys(NamedTuple):
    """A chunk of what travels."""

    key: jax.Array
    value: jax.Array
    key_segments: jax.Array | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(ring: Ring, spec: Spec, operands: Operands) -> Result:
    """The results of this device's queries, of which the output and L are differentiable."""
    return _forward(ring, spec, operands)[0]


def _forward(ring: Ring, spec: Spec, operands: Operands) -> tuple[Result, tuple[Operands, Outputs]]:
    queries, own_keys = _split_operands(ring, operands)

    def kernel(spec: Spec, call: Operands) -> Outputs:
        return primitives.forward(dataclasses.replace(spec, residuals=True), call)

    def nothing(call: Operands) -> Outputs:
        rows = jnp.zeros_like(call.query[..., 0])  # made from the query, to be sharded like it
        out = jnp.broadcast_to(rows[..., None], (*rows.shape, call.value.shape[-1]))
        rows = rows.astype(wide_dtype(rows.dtype))
        empty = jnp.full_like(rows, -jnp.inf)
        return Outputs(out, empty, rows, empty if spec.wants_max_logit else None)

    def visit(totals: list[Any], keys: list[_Keys], hop: Index, hops: range) -> list[Any]:
        totals = list(totals)
        for pair in _pairs(ring, hops):
            call = queries[pair.query]._replace(**keys[pair.key]._asdict())
            part = _run(ring, spec, call, pair, hop, hops, kernel, nothing)
            total, part = totals[pair.query], part._replace(out=part.out.astype(wide_dtype(part.out.dtype)))
            totals[pair.query] = part if total is None else _merge(total, part)
        return totals

    totals = visit([None] * ring.chunks, own_keys, 0, _AT_HOME)
    for hops in ring.trips():
        totals = ring.travel(hops, own_keys, visit, totals)
    outputs = _join(totals, operands)
    outputs = outputs._replace(out=outputs.out.astype(operands.query.dtype))
    outputs = jax.tree.map(lambda array: checkpoint_name(array, CHECKPOINT_NAME), outputs)
    return Result.of(spec, outputs), (operands, debugging.to_residuals(*saved_part(spec, outputs)))


def _merge(*parts: Any) -> Outputs:
    """Like `merge`, with L in two parts throughout."""
    maxima = [jnp.where(part.lse == -jnp.inf, -jnp.inf, part.row_max) for part in parts]
    row_max = functools.reduce(jnp.maximum, maxima)
    row_max = jnp.where(row_max == -jnp.inf, 0, row_max)
    out, lse = merge(*((part.out, (own - row_max) + part.lse) for part, own in zip(parts, maxima, strict=True)))
    max_logit = jax.tree.map(lambda *each: functools.reduce(jnp.maximum, each), *(part.max_logit for part in parts))
    return Outputs(out, lse, row_max, max_logit)


def _backward(ring: Ring, spec: Spec, saved: tuple[Operands, Outputs], cotangents: Result) -> tuple[Operands]:
    operands, outputs = saved[0], debugging.from_residuals(spec, saved[1])
    queries, own_keys = _split_operands(ring, operands)
    # With the output and L of the whole row, the gradients of each block of keys simply add up.
    rows = _split(ring, (outputs, Cotangents(cotangents.out, cotangents.lse)), operands)

    arrays = spec.score_mod.arrays if spec.score_mod else ()
    moving = tuple(number in arrays for number in range(len(operands.captured))) if arrays else ()

    def wanted(call: Operands) -> Wanted:
        # The primitive drops whichever of these nothing reads.
        return Wanted(sinks=call.sinks is not None, scale=call.scale is not None, captured=moving)

    def kernel(pair: Pair, spec: Spec, call: Operands) -> Gradients:
        row_outputs, row_cotangents = rows[pair.query]
        spec = dataclasses.replace(spec, has_more_keys=True)
        return primitives.backward(spec, call, row_outputs, row_cotangents, wanted(call))

    def nothing(call: Operands) -> Gradients:
        return jax.tree.map(jnp.zeros_like, wanted(call).select(call))

    def visit(totals: list[Gradients], keys: list[_Keys], hop: Index, hops: range) -> list[Gradients]:
        # The keys' gradients follow one step behind them, and arrive while the kernel runs.
        totals = _shift_key_gradients(ring, totals, 0 if hops == _AT_HOME else hops.step)
        for pair in _pairs(ring, hops):
            call = queries[pair.query]._replace(**keys[pair.key]._asdict())
            part = _run(ring, spec, call, pair, hop, hops, functools.partial(kernel, pair), nothing)
            totals[pair.query] = _add(totals[pair.query], part, ("query", "sinks", "scale", "captured"))
            totals[pair.key] = _add(totals[pair.key], part, ("key", "value"))
        return totals

    totals = visit([Gradients()] * ring.chunks, own_keys, 0, _AT_HOME)
    for hops in ring.trips():
        totals = _shift_key_gradients(ring, ring.travel(hops, own_keys, visit, totals), -hops[-1])
    per_token = _join([(total.query, total.key, total.value) for total in totals], operands)
    shared = ((total.sinks, total.scale, total.captured) for total in totals)
    sinks, scale, captured = jax.tree.map(lambda *parts: sum(parts), *shared)
    query, key, value = (array.astype(operands.query.dtype) for array in per_token)
    return (
        Operands(query, key, value, sinks=sinks, scale=scale, captured=captured or (None,) * len(operands.captured)),
    )


attend.defvjp(_forward, _backward)


def _counts_sinks(pair: Pair, hops: range) -> bool:
    """True exactly once for each chunk of queries. That call runs even if it is hidden."""
    return hops == _AT_HOME and pair.query == pair.key


def _pairs(ring: Ring, hops: range) -> list[Pair]:
    """The pairs that any device has to run at any of these hops."""
    return [pair for pair in ring.pairs() if _counts_sinks(pair, hops) or np.any(ring.sees(pair, *ring.cases(hops)))]


def _run(
    ring: Ring,
    spec: Spec,
    call: Operands,
    pair: Pair,
    hop: Index,
    hops: range,
    kernel: Callable[[Spec, Operands], Any],
    nothing: Callable[[Operands], Any],
) -> Any:
    """The kernel's result on one pair of chunks, or `nothing` where the window hides the pair from this device."""
    device = jax.lax.axis_index(ring.axis_name)
    first_query, first_key = ring.starts(pair, device, hop)
    call = with_dropout_origin(call, first_query, first_key)._replace(
        sinks=call.sinks if _counts_sinks(pair, hops) else None,
        query_lengths=None if call.query_lengths is None else jnp.maximum(call.query_lengths, 0) - first_query,
        key_lengths=None if call.key_lengths is None else jnp.maximum(call.key_lengths, 0) - first_key,
    )
    call = functions.with_origin(call, first_query, first_key)
    if uses_positions(spec, call) and np.any(np.subtract(*ring.starts(pair, *ring.cases(hops)))):
        call = call._replace(offsets=jnp.broadcast_to(first_query - first_key, (*call.query.shape[:-3], 1)))
    if _counts_sinks(pair, hops) or np.all(ring.sees(pair, *ring.cases(hops))):
        return kernel(spec, call)
    return jax.lax.cond(ring.sees(pair, device, hop), functools.partial(kernel, spec), nothing, call)


def _shift_key_gradients(ring: Ring, totals: list[Gradients], hops: int) -> list[Gradients]:
    moved = ring.shift([(total.key, total.value) for total in totals], hops)
    return [total._replace(key=key, value=value) for total, (key, value) in zip(totals, moved, strict=True)]


def _add(total: Gradients, part: Gradients, names: tuple[str, ...]) -> Gradients:
    for name in names:
        old, new = getattr(total, name), getattr(part, name)
        if jax.tree.leaves(new):
            new = jax.tree.map(lambda array: array.astype(wide_dtype(array.dtype)), new)
            total = total._replace(**{name: jax.tree.map(jnp.add, old, new) if jax.tree.leaves(old) else new})
    return total


def _split_operands(ring: Ring, operands: Operands) -> tuple[list[Operands], list[_Keys]]:
    """For each chunk, what stays with its queries and what travels."""
    queries = _split(ring, (operands.query, operands.query_segments), operands)
    keys = _split(ring, _Keys(operands.key, operands.value, operands.key_segments), operands)
    return [operands._replace(query=query, query_segments=ids) for query, ids in queries], keys


def _split(ring: Ring, tree: Any, operands: Operands) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    pieces = [jnp.split(leaf, ring.chunks, axis=operands.query.ndim - 3) for leaf in leaves]
    return [jax.tree.unflatten(structure, chunk) for chunk in zip(*pieces, strict=True)]


def _join(chunks: list[Any], operands: Operands) -> Any:
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis=operands.query.ndim - 3), *chunks)
