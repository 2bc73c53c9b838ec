"""What backends ask about the keys of a call, which may lie in pages."""

import jax
import jax.numpy as jnp

from jaxflash.core.pool import Pool
from jaxflash.core.spec import Operands, Spec

# The operands that are pools in a paged call. All batch entries share them.
POOLED = ("key", "value", "key_row_scales", "value_row_scales")


def pool_of(spec: Spec, operands: Operands) -> Pool:
    """That of a paged call, also where it is so plain that `spec.pool` is None."""
    assert spec.page_size is not None
    tokens, _, value_size = operands.value.shape[-3:]
    return spec.pool or Pool("NHD", tokens // spec.page_size, spec.page_size, value_size)


def sequences(operands: Operands) -> int:
    """How many rows the page table has for each batch entry."""
    return 1 if operands.query_starts is None else operands.query_starts.shape[-1] - 1


def capacity(spec: Spec, operands: Operands) -> int:
    """The most keys that a query could have."""
    if operands.page_table is None or spec.page_size is None:
        return operands.key.shape[-3]
    return operands.page_table.shape[-1] // max(sequences(operands), 1) * spec.page_size


def as_tokens(spec: Spec, operands: Operands) -> Operands:
    """With the shapes that a plain pool of keys and one of values would have, for choosing kernels."""
    if spec.pool is None:
        return operands
    tokens = (*operands.key.shape[:-3], spec.pool.pages * spec.pool.page_size, operands.key.shape[-2])
    return operands._replace(
        key=jax.ShapeDtypeStruct((*tokens, operands.query.shape[-1]), operands.key.dtype),
        value=jax.ShapeDtypeStruct((*tokens, spec.pool.value_size), operands.value.dtype),
    )


def gather(pool: Pool, array: jax.Array, layer: jax.Array | None, table: jax.Array, side: int) -> jax.Array:
    """The rows `[*B, S, K, size]` that a table `[*B, M]` names."""
    layer = 0 if layer is None else jnp.clip(layer, 0, pool.layers(array) - 1)[..., None, None]  # type: ignore[assignment]
    places = pool.place(layer, jnp.clip(table, 0, pool.pages - 1)[..., None], jnp.arange(pool.page_size), side)
    places = places.reshape(*table.shape[:-1], table.shape[-1] * pool.page_size)
    runs = array.reshape(*array.shape[-3:-1], pool.run, array.shape[-1] // pool.run)
    return runs[places // pool.run, :, places % pool.run]
