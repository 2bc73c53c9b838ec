"""Reads captured arrays `[*B, N, size]` with jnp, at indices that broadcast to blocks `[*B, N, rows, columns]`."""

from typing import Any

import jax
import jax.numpy as jnp


def read(table: jax.Array, index: jax.Array) -> jax.Array:
    return _take(table[..., None, :], _inside(table, index))


@jax.custom_jvp
def read_in_order(table: jax.Array, index: jax.Array) -> jax.Array:
    """Like `read`, but a GPU too adds up its gradient in a fixed order."""
    return read(table, index)


@read_in_order.defjvp
def _read_in_order_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    """Sorts the pairs by index, and reads each element once for its whole run. The transpose is a tree of sums."""
    index = _inside(*primals)
    flat = jax.lax.collapse(index, -2)
    order = jnp.argsort(flat)
    ranked = _take(flat, order)
    starts_run = jnp.diff(ranked, prepend=-1) != 0
    # Each row of indices gets a table of its own, under `vmap` too, so that no two rows add to one element.
    tables = jnp.where(starts_run[..., :1], tangents[0], 0)
    firsts, starts_run = jnp.broadcast_arrays(jnp.where(starts_run, _take(tables, ranked), 0), starts_run)

    def latest(earlier: Any, later: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.where(later[1], later[0], earlier[0]), earlier[1] | later[1]

    runs, _ = jax.lax.associative_scan(latest, (firsts, starts_run), axis=flat.ndim - 1)
    return read_in_order(*primals), _take(runs, jnp.argsort(order)).reshape(*runs.shape[:-1], *index.shape[-2:])


def _inside(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.clip(jnp.expand_dims(index, range(table.ndim + 1 - index.ndim)), 0, table.shape[-1] - 1)


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, index, -1, mode="clip")
