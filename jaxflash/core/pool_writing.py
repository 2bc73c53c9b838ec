"""Writes tokens into a pool, in the shape that users keep it in, with operations that XLA performs in place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.core.pool import LAYOUTS, Pool


class Places(NamedTuple):
    """Where each token goes. One whose layer or page is outside the pool is dropped."""

    layer: jax.Array | None
    pages: jax.Array
    slots: jax.Array


def write(pool: Pool, stored: jax.Array, sides: list[jax.Array], places: Places) -> jax.Array:
    """Takes the tokens `[tokens, K, ...]` of each side that the pool holds. `stored` may be a pool of scales too."""
    axes = ["layer"] * pool.is_layered + list(LAYOUTS[pool.layout])
    tokens = sides[0]
    if pool.layout == "interleaved":
        axes.remove("side")
        tokens = jax.lax.collapse(jnp.stack(sides, 2), 1, 3)
    elif pool.has_both_sides:
        tokens = jnp.stack(sides, 1)
    tokens = tokens.astype(stored.dtype)
    if 0 in (*tokens.shape, *stored.shape):
        return stored

    is_kept = (places.pages >= 0) & (places.pages < pool.pages)
    starts = {"page": places.pages, "slot": places.slots}
    if places.layer is not None:
        is_kept &= (places.layer >= 0) & (places.layer < stored.shape[0])
        starts["layer"] = jnp.broadcast_to(places.layer, is_kept.shape)
    by_axis = {axis: starts[name] for axis, name in enumerate(axes) if name in starts}
    return jax.lax.platform_dependent(stored, tokens, by_axis, is_kept, cpu=_one_by_one, default=_scatter)


def _scatter(stored: jax.Array, tokens: jax.Array, starts: dict[int, jax.Array], is_kept: jax.Array) -> jax.Array:
    axes = tuple(starts)
    indices = jnp.where(is_kept[:, None], jnp.stack(list(starts.values()), -1), -1)
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(1, tokens.ndim)), axes, axes)

    def scatter(stored: jax.Array, indices: jax.Array, tokens: jax.Array) -> jax.Array:
        return jax.lax.scatter(stored, indices, tokens, numbers, mode="drop")

    return _like(stored, scatter, stored, indices, tokens)


def _one_by_one(stored: jax.Array, tokens: jax.Array, starts: dict[int, jax.Array], is_kept: jax.Array) -> jax.Array:
    """On the CPU, XLA would convert a whole pool of 16 or 8 bits to a wider dtype to scatter into it."""

    def loop(stored: jax.Array, tokens: jax.Array, starts: dict[int, jax.Array], is_kept: jax.Array) -> jax.Array:
        order = jnp.argsort(~is_kept)

        def write_one(index: jax.Array, stored: jax.Array) -> jax.Array:
            token = order[index]
            corner = [starts[axis][token] if axis in starts else jnp.int32(0) for axis in range(stored.ndim)]
            return jax.lax.dynamic_update_slice(stored, jnp.expand_dims(tokens[token], tuple(starts)), corner)

        return jax.lax.fori_loop(0, is_kept.sum(), write_one, stored)

    return _like(stored, loop, stored, tokens, starts, is_kept)


def _like(stored: jax.Array, function: Any, *arguments: Any) -> jax.Array:
    """On an explicit mesh, leaves the steps to XLA, and gives the result the pool's sharding."""
    sharding = jax.typeof(stored).sharding
    if not sharding.mesh.explicit_axes:
        return function(*arguments)
    return jax.sharding.auto_axes(function, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(*arguments)
