"""Attention without L, on aclnnPromptFlashAttentionV3. Operands here have one batch axis.

A call with only a static window emits the custom call and nothing else, which lets the plugin run it with no host copy.
"""

import functools

import jax
import jax.numpy as jnp

from jaxflash.backends.ascend import constraints, layout, operators, pairs, runtime, visibility
from jaxflash.backends.ascend.constraints import require
from jaxflash.backends.ascend.operators import TOP_LEFT_CAUSAL, PromptArrays, Scalars
from jaxflash.backends.ascend.runtime import Product
from jaxflash.backends.ascend.visibility import Sparsity
from jaxflash.core.spec import Operands, Spec, total_offsets

Lengths = tuple[jax.Array, jax.Array] | tuple[None, None]


def builds_pairs(spec: Spec, operands: Operands) -> bool:
    """Whether a call may need an array with an element for each query and key, which here it needs whole."""
    queries, keys = operands.query.shape[1], operands.key.shape[1]
    if operands.bias is not None or visibility.is_irregular(operands):
        return True
    if visibility.is_static(operands):
        return visibility.static_sparsity(spec, queries, keys) is None
    is_top_left = operands.offsets is None and visibility.is_top_left_causal(spec, queries - 1)
    return visibility.has_window(spec) and not is_top_left


def forward(chip: str, spec: Spec, operands: Operands) -> jax.Array:
    """The output. Raises `ConstraintError` if the operator cannot give it."""
    require(not spec.residuals, "it gives neither L nor gradients", "a call for them")
    require(not spec.wants_max_logit, "it does not give the largest score", "return_max_logit")
    require(operands.sinks is None, "it takes no sinks", "some")
    require(operands.alibi_slopes is None, "it takes no alibi_slopes", "some")
    require(operands.dropout_seeds is None, "it has no dropout", f"the dropout_rate {spec.dropout_rate}")
    require(operands.scale is None, "it takes only a static, positive scale", "another")
    if operands.bias is not None:
        require(operands.bias.dtype == operands.query.dtype, "a bias must have query's dtype", operands.bias.dtype)

    (batch, queries, _, _), keys = operands.query.shape, operands.key.shape[1]
    attend = functools.partial(_attend, chip, spec, operands)

    def with_dense_mask() -> jax.Array:
        return attend({}, mask=pairs.as_mask(pairs.visible(spec, operands, jnp.arange(queries)), operands))

    has_sparse_modes = runtime.product(chip) is not Product.INFERENCE_CARD
    if visibility.is_irregular(operands):
        return with_dense_mask()
    if visibility.is_static(operands):
        sparsity = visibility.static_sparsity(spec, queries, keys)
        return with_dense_mask() if sparsity is None or (sparsity and not has_sparse_modes) else attend(sparsity)

    query_lengths = visibility.clamped(operands.query_lengths, batch, queries)
    key_lengths = visibility.clamped(operands.key_lengths, batch, keys)
    lengths = query_lengths, key_lengths
    if not visibility.has_window(spec):
        return attend({}, lengths)
    if not has_sparse_modes or (operands.offsets is not None and operands.offsets.shape[1] > 1):
        return with_dense_mask()
    if operands.offsets is None and visibility.is_top_left_causal(spec, queries - 1):
        return attend({"sparse_mode": TOP_LEFT_CAUSAL}, lengths)

    # Bands hang from the bottom-right corner of each entry's own lengths. Only the running call can tell if ours does.
    ends = query_lengths + (spec.offset if operands.offsets is None else total_offsets(spec, operands.offsets[:, 0]))
    if spec.right == 0:
        key_lengths = jnp.clip(ends, 0, key_lengths)  # no query sees a later key
    return jax.lax.cond(
        (ends == key_lengths).all(),
        lambda: attend(visibility.band(spec, queries, keys), (query_lengths, key_lengths)),
        with_dense_mask,
    )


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
    pse = None
    if operands.bias is not None:
        pse = pairs.pse(spec, operands, jnp.arange(queries), query.dtype)
        pse = jnp.broadcast_to(pse, (len(pse), heads, queries, keys))
    arrays = PromptArrays(query, key, value, pse, mask, *lengths)
    all_rows_see = visibility.all_rows_see(spec, operands)
    scalars = Scalars(
        heads,
        float(spec.scale),
        kv_heads=0 if kv_heads == heads else kv_heads,
        inner_precise=0 if all_rows_see else operators.ALLOW_EMPTY_ROWS,
        **sparsity,
    )
    constraints.check(chip, scalars, arrays)
    out = operators.prompt(scalars, arrays)[..., :value_size]

    # The operator does not see that the bias empties a row, and the inference cards miss most empty rows.
    if operands.bias is not None or (mask is not None and not all_rows_see):
        return jnp.where(pairs.rows_with_keys(spec, operands, jnp.arange(queries))[..., None], out, 0)
    if lengths[1] is not None:
        # The documents do not say what the rows beyond a length hold, nor those of an entry without keys.
        return visibility.without_padding(out, jnp.where(lengths[1] > 0, lengths[0], 0))
    return out
