"""Into and out of the zigzag layout.

The sequence is cut into two chunks per device, and device d gets the d-th from the start and the d-th from the end.
Under a causal mask, each device then has the same work at each step of the ring.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.arguments import parsing
from jaxflash.arguments.options import describe, is_integer
from jaxflash.ring.schedule import ring_size


def to_zigzag(
    x: jax.Array, devices: int | None = None, *, axis_name: Hashable | None = None, axis: int = 1
) -> jax.Array:
    """Reorders the tokens along `axis` for `ring_attention(layout="zigzag")`. The shape stays the same.

    Give `devices` for a whole array, or `axis_name` for a shard inside `shard_map`, where each device sends and
    receives only its own share. The whole sequence must be a multiple of twice the number of devices.
    """
    x, devices = _checked(x, devices, axis_name, axis)
    if axis_name is None:
        return _reorder_chunks(x, _chunk_order(devices), axis)
    halves = jnp.split(x, 2, axis)
    arrived = [jax.lax.ppermute(half, axis_name, _routes(devices, parity)) for parity, half in enumerate(halves)]
    return jnp.concatenate(_swap_on_odd_devices(arrived, axis_name), axis)


def from_zigzag(
    x: jax.Array, devices: int | None = None, *, axis_name: Hashable | None = None, axis: int = 1
) -> jax.Array:
    """Undoes `to_zigzag`, and takes the same arguments."""
    x, devices = _checked(x, devices, axis_name, axis)
    if axis_name is None:
        return _reorder_chunks(x, np.argsort(_chunk_order(devices)), axis)
    halves = _swap_on_odd_devices(jnp.split(x, 2, axis), axis_name)
    arrived = [
        jax.lax.ppermute(half, axis_name, [route[::-1] for route in _routes(devices, parity)])
        for parity, half in enumerate(halves)
    ]
    return jnp.concatenate(arrived, axis)


def _checked(x: jax.Array, devices: int | None, axis_name: Hashable | None, axis: int) -> tuple[jax.Array, int]:
    if (devices is None) == (axis_name is None):
        raise TypeError("give either devices, for a whole array, or axis_name, for a shard inside shard_map")
    if devices is not None and (not is_integer(devices) or devices < 1):
        raise ValueError(f"devices must be a positive int, got {devices!r}; a mesh axis goes in axis_name")
    if not is_integer(axis):
        raise TypeError(f"axis must be an int, but got {describe(axis)}")
    x = jnp.asarray(parsing.array("x", x))
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is not an axis of an array of shape {x.shape}")
    chunks = 2 * (devices or 1)
    if x.shape[axis] % chunks:
        raise ValueError(f"the zigzag layout needs a multiple of {chunks} tokens on axis {axis}, got shape {x.shape}")
    return x, devices or ring_size(axis_name)


def _chunk_order(devices: int) -> np.ndarray:
    early = np.arange(devices)
    return np.stack([early, 2 * devices - 1 - early], axis=1).ravel()


def _reorder_chunks(x: jax.Array, order: np.ndarray, axis: int) -> jax.Array:
    def reorder(x: jax.Array) -> jax.Array:
        chunks = jnp.split(x, len(order), axis)
        return jnp.concatenate([chunks[chunk] for chunk in order], axis)

    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is None:
        return reorder(x)
    # An axis that is split over an explicit mesh cannot be cut without saying how the result is split.
    return jax.sharding.auto_axes(reorder, out_sharding=sharding)(x)


def _routes(devices: int, parity: int) -> list[tuple[int, int]]:
    """Where each device's even or odd chunk goes. Every device receives one of each."""
    return [(chunk // 2, min(chunk, 2 * devices - 1 - chunk)) for chunk in range(parity, 2 * devices, 2)]


def _swap_on_odd_devices(halves: list[jax.Array], axis_name: Hashable) -> list[jax.Array]:
    """An odd device's early chunk is odd, and its late chunk even."""
    is_odd = jax.lax.axis_index(axis_name) % 2 == 1
    return [jnp.where(is_odd, halves[1], halves[0]), jnp.where(is_odd, halves[0], halves[1])]
