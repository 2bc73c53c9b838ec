"""The KV cache of both modules."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Cache(NamedTuple):
    key: jax.Array  # [..., capacity, K, D]
    value: jax.Array  # [..., capacity, K, D]
    index: jax.Array  # type: ignore[assignment]  # the filled slots: one int32, or `[...]` once sequences differ

    @property
    def capacity(self) -> int:
        return self.key.shape[-3]

    def overflows(self, tokens: int) -> jax.Array:
        """Whether each sequence lacks room for this many more tokens."""
        return self.index + tokens > self.capacity

    def append(self, key: jax.Array, value: jax.Array, lengths: jax.Array | None) -> "Cache":
        """Writes `[..., T, K, D]` keys and values at the index, of which the first `lengths` count."""
        self._check(key)
        tokens = key.shape[-3]
        index = self.index + (tokens if lengths is None else jnp.clip(lengths, 0, tokens).astype(jnp.int32))
        # A write that does not fit lands on earlier tokens. Staying full makes every later step overflow as well.
        index = jnp.where(self.overflows(tokens), self.capacity, index)
        return Cache(_write(self.key, key, self.index), _write(self.value, value, self.index), index)

    def _check(self, key: jax.Array) -> None:
        if key.shape[:-3] + key.shape[-2:] != self.key.shape[:-3] + self.key.shape[-2:]:
            raise ValueError(
                f"keys of shape {key.shape} do not fit a cache of shape {self.key.shape}: only the length may differ"
            )
        tokens = key.shape[-3]
        with jax.ensure_compile_time_eval():
            filled = 0 if isinstance(self.index, jax.core.Tracer) else int(self.index.max(initial=0))
        if filled + tokens > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} tokens, but this call needs {filled + tokens}")


def _write(slots: jax.Array, tokens: jax.Array, index: jax.Array) -> jax.Array:
    if index.ndim:
        sharding = jax.typeof(slots).sharding
        if sharding.mesh.explicit_axes:  # vmap needs the indices split like the batch
            index = jax.reshard(index, sharding.update(spec=jax.P(*sharding.spec[: index.ndim])))
        return jax.vmap(_write)(slots, tokens, index)
    return jax.lax.dynamic_update_slice_in_dim(slots, tokens.astype(slots.dtype), index, axis=slots.ndim - 3)


def check_decode_options(options: dict[str, Any], batch: tuple[int, ...]) -> None:
    """Raises for options of `jaxflash.attention` that would contradict the cache."""
    for name in ("key_value_seq_lengths", "query_offset"):
        if name in options:
            raise ValueError(f"{name} cannot be given with decode=True, where the cache's index sets it")
    if "segment_ids" in options and not isinstance(options["segment_ids"], tuple | list):
        raise ValueError("with decode=True, segment_ids must be a pair: ids of the new tokens and of all cache slots")
    if "query_seq_lengths" in options:
        lengths = jnp.asarray(options["query_seq_lengths"])
        if lengths.shape != batch or not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(
                f"query_seq_lengths must be integers of shape {batch}, got {lengths.dtype} of shape {lengths.shape}"
            )
