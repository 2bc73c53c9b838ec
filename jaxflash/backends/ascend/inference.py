"""Attention without L, on aclnnPromptFlashAttentionV3. Operands here have one batch axis.

A call with only a static window emits the custom call and nothing else, which lets the plugin run it with no host copy.
"""

import functools

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import constraints, layout, operators, runtime, visibility
from jaxflash.backends.ascend.constraints import require
from jaxflash.backends.ascend.operators import TOP_LEFT_CAUSAL, PromptArrays, Scalars
from jaxflash.backends.ascend.runtime import Product
from jaxflash.backends.ascend.visibility import Sparsity
from jaxflash.core.spec import Operands, Spec, total_offsets

_ZERO_EMPTY_ROWS = 2  # `inner_precise`: high precision, with the correction for rows that see no key

Lengths = tuple[jax.Array, jax.Array] | tuple[None, None]


def forward(chip: str, spec: Spec, operands: Operands) -> jax.Array:
    """The output. Raises `ConstraintError` if the operator cannot give it."""
    require(not spec.residuals, "it gives neither L nor gradients", "a call for them")
    require(operands.sinks is None, "it takes no sinks", "some")
    require(operands.scale is None, "it takes only a static, positive scale", "another")
    if operands.bias is not None:
        require(operands.bias.dtype == operands.query.dtype, "a bias must have query's dtype", operands.bias.dtype)

    queries, keys = operands.query.shape[1], operands.key.shape[1]
    attend = functools.partial(_attend, chip, spec, operands)

    def with_dense_mask() -> jax.Array:
        return attend({}, mask=~visibility.dense(spec, operands))

    has_sparse_modes = runtime.product(chip) is not Product.INFERENCE_CARD
    if visibility.is_irregular(operands):
        return with_dense_mask()
    if visibility.is_static(operands):
        sparsity = visibility.static_sparsity(spec, queries, keys)
        return with_dense_mask() if sparsity is None or (sparsity and not has_sparse_modes) else attend(sparsity)

    lengths = _lengths(operands)
    if not visibility.has_window(spec):
        return attend({}, lengths)
    if not has_sparse_modes or (operands.offsets is not None and operands.offsets.shape[1] > 1):
        return with_dense_mask()
    if operands.offsets is None and visibility.is_top_left_causal(spec, queries - 1):
        return attend({"sparse_mode": TOP_LEFT_CAUSAL}, lengths)

    # Bands hang from the bottom-right corner of each entry's own lengths. Only the running call can tell if ours does.
    query_lengths, key_lengths = lengths
    ends = query_lengths + (spec.offset if operands.offsets is None else total_offsets(spec, operands.offsets[:, 0]))
    if spec.right == 0:
        key_lengths = jnp.clip(ends, 0, key_lengths)  # no query sees a later key
    return jax.lax.cond(
        (ends == key_lengths).all(),
        lambda: attend(visibility.band(spec, queries, keys), (query_lengths, key_lengths)),
        with_dense_mask,
    )


def _lengths(operands: Operands) -> tuple[jax.Array, jax.Array]:
    def clamped(lengths: jax.Array | None, array: jax.Array) -> jax.Array:
        batch, tokens = array.shape[:2]
        return jnp.full(batch, tokens, jnp.int32) if lengths is None else jnp.clip(lengths, 0, tokens)

    return clamped(operands.query_lengths, operands.query), clamped(operands.key_lengths, operands.key)


def _attend(
    chip: str,
    spec: Spec,
    operands: Operands,
    sparsity: Sparsity,
    lengths: Lengths = (None, None),
    mask: jax.Array | None = None,
) -> jax.Array:
    (_, queries, heads, head_size), (_, keys, kv_heads, value_size) = operands.query.shape, operands.value.shape
    owners = (operands.query_lengths, operands.key_lengths, operands.key_lengths)
    query, key, value = (
        layout.widen(visibility.without_padding(array, owner), max(head_size, value_size))
        for array, owner in zip(operands[:3], owners, strict=True)
    )
    arrays = PromptArrays(query, key, value, visibility.finite_bias(operands, operands.query.dtype), mask, *lengths)
    all_rows_see = visibility.is_static(operands) and visibility.rows_in_window(spec, queries, keys).all()
    scalars = Scalars(
        heads,
        float(spec.scale),
        kv_heads=0 if kv_heads == heads else kv_heads,
        inner_precise=0 if all_rows_see else _ZERO_EMPTY_ROWS,
        **sparsity,
    )
    constraints.check(chip, scalars, arrays)
    out = operators.prompt(scalars, arrays)[..., :value_size]

    if operands.bias is not None:
        return jnp.where(visibility.rows_with_keys(spec, operands)[..., None], out, 0)
    if lengths[1] is not None:
        # The documents do not say what the rows beyond a length hold, nor those of an entry without keys.
        return visibility.without_padding(out, jnp.where(lengths[1] > 0, lengths[0], 0))
    return out
