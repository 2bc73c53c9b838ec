"""Turns what is stored, in pages or in 8 bits, into the dense arrays that the formula is written for."""

import jax

from jaxflash.core import paging
from jaxflash.core.spec import Operands, Spec, value_size, wide_dtype


def true_values(spec: Spec, operands: Operands) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The query, keys and values as `[*B, tokens, heads, size]`, in the dtype that their gradients are summed in."""

    def rows(name: str, side: int) -> jax.Array:
        array = getattr(operands, name)
        if operands.page_table is None or name not in paging.POOLED:
            return array
        return paging.gather(paging.pool_of(spec, operands), array, operands.layer, operands.page_table, side)

    def true(name: str, side: int = 0) -> jax.Array:
        array = rows(name, side).astype(wide_dtype(operands.query.dtype))
        if (by_head := getattr(operands, f"{name}_head_scales")) is not None:
            return array * by_head[..., None, :, None]
        return array if getattr(operands, f"{name}_row_scales") is None else array * rows(f"{name}_row_scales", side)

    return true("query"), true("key"), true("value", side=1)[..., : value_size(spec, operands)]
