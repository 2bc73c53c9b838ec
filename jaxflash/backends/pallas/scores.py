"""The arithmetic on one tile of scores, in either orientation, which the forward and backward kernels share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import triton

from jaxflash.backends.pallas.instance import Instance, Ref, Tokens, Variant, Vectors, all_of, load, outer_mask
from jaxflash.backends.pallas.ranges import Integer
from jaxflash.backends.pallas.target import Target
from jaxflash.core import dropout
from jaxflash.core.expressions import Expression
from jaxflash.core.rounding import rounded
from jaxflash.core.spec import Spec

LOG2_E = math.log2(math.e)
# Stands for the maximum of nothing. Unlike -inf it can be subtracted from a hidden score.
LOWEST = np.finfo(np.float32).min
# Up to here, rounding a row's maximum in base 2 costs the weights none of their precision.
_MODERATE_SCORE = {"bfloat16": 2048, "float16": 256}


def _ptx(instruction: str, *arguments: Any) -> jax.Array:
    """Applies a PTX instruction to each element of float32 arrays that broadcast to the first."""
    result = jax.ShapeDtypeStruct(arguments[0].shape, jnp.float32)
    return triton.elementwise_inline_asm(
        f"{instruction} {', '.join(f'${index}' for index in range(len(arguments) + 1))};",
        args=[jnp.broadcast_to(jnp.float32(x), result.shape) for x in arguments],
        constraints="=f" + ",f" * len(arguments),
        pack=1,
        result_shape_dtypes=[result],
    )[0]


def exp2(variant: Variant, x: jax.Array) -> jax.Array:
    # XLA's exp2 spends three more instructions on subnormal results, which vanish beside a row's largest weight.
    return _ptx("ex2.approx.ftz.f32", x) if variant.target.is_nvidia else jnp.exp2(x)


def exp(variant: Variant, x: jax.Array) -> jax.Array:
    return exp2(variant, x * LOG2_E)


def folded_shift(dtype: Any, row_max: jax.Array, lse: Any, is_empty: jax.Array) -> jax.Array:
    """What `Scores.folded_weights` adds to each exponent of a row. It is NaN where rounding it would cost accuracy."""
    shift = jnp.where(jnp.abs(row_max) <= _MODERATE_SCORE[dtype.name], (row_max + lse) * -LOG2_E, np.float32(np.nan))
    return jnp.where(is_empty, np.float32(0), shift)


def _rounded(variant: Variant, product: jax.Array) -> jax.Array:
    # For NVIDIA GPUs, XLA never fuses a product with a sum.
    return product if variant.target.is_nvidia else rounded(product, variant.spec.score_mod is not None)


def _matmul_in_runs(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.T`, summed 32 terms at a time. XLA's CPU product of small tiles rounds worse, and by the tile's shape."""
    a, b = (x.reshape(len(x), -1, min(32, x.shape[1])) for x in (a, b))
    return (a[:, None] * b).sum(axis=-1).sum(axis=-1)


def matmul(variant: Variant, a: jax.Array, b: jax.Array, transpose_b: bool = False) -> jax.Array:
    """`a @ b` or `a @ b.T` in float32, with `a` first rounded to the dtype of `b`."""
    a = a.astype(b.dtype)
    if variant.target is Target.INTERPRETER and b.dtype == jnp.float32:
        return _matmul_in_runs(a, b if transpose_b else b.T)
    precision: Any = lax.Precision.DEFAULT
    if variant.target is Target.INTERPRETER:
        a, b, precision = a.astype(jnp.float32), b.astype(jnp.float32), lax.Precision.HIGHEST
    elif b.dtype == jnp.float32:
        presets = lax.DotAlgorithmPreset
        precision = presets.BF16_BF16_F32_X6 if variant.spec.highest_precision else presets.BF16_BF16_F32_X3
    dimensions = (((1,), (int(transpose_b),)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision=precision, preferred_element_type=jnp.float32)


def _dot_products(variant: Variant, rows: Vectors, columns: Vectors) -> jax.Array:
    size, width = rows.ref.shape[-1], variant.tiles.slab
    if size <= width:
        return matmul(variant, rows.whole, columns.whole, transpose_b=True)

    def add_slab(number: Integer, total: jax.Array) -> jax.Array:
        return total + matmul(variant, rows.slab(number, width), columns.slab(number, width), transpose_b=True)

    zeros = jnp.zeros((len(rows.whole), len(columns.whole)), jnp.float32)
    return lax.fori_loop(np.int32(0), np.int32(-(-size // width)), add_slab, zeros)


def scale_of(instance: Instance, head: Integer) -> Any:
    scale, traced = instance.variant.spec.scale, instance.refs.scale
    return scale if traced is None else traced[instance.batch, head] * scale


class Scores(NamedTuple):
    """A block's scores, -inf where hidden, and the derivatives of those steps that have any but 1."""

    values: jax.Array  # without the scale, if the block `folds`
    cap_slope: jax.Array | None
    mod_slope: jax.Array | None

    def folded_weights(self, variant: Variant, shift: jax.Array) -> jax.Array:
        factor = variant.spec.scale * LOG2_E
        if variant.target.is_nvidia:
            return exp2(variant, _ptx("fma.rn.f32", self.values, factor, shift))
        return exp2(variant, self.values * factor + shift)


class Block(NamedTuple):
    """Where a tile of queries meets a tile of keys, for one head. Only at an edge can positions hide a pair."""

    instance: Instance
    queries: Tokens
    keys: Tokens
    head: Integer
    is_edge: bool

    @property
    def folds(self) -> bool:
        """Whether one multiply-add turns a dot product into its exponent."""
        return self.instance.variant.folds and not self.is_edge

    def largest(self, scores: Scores) -> jax.Array:
        largest, variant = scores.values.max(axis=1), self.instance.variant
        return _rounded(variant, largest * variant.spec.scale) if self.folds else largest

    def by_query(self, x: Any) -> Any:
        """Broadcasts one value per query against the scores. None stays None."""
        return None if x is None else lax.expand_dims(x, [int(self.instance.variant.holds_queries)])

    def by_key(self, x: Any) -> Any:
        return None if x is None else lax.expand_dims(x, [int(not self.instance.variant.holds_queries)])

    def products(self, per_query: Vectors, per_key: Vectors) -> jax.Array:
        """The dot product of each query's row with each key's, oriented like the scores."""
        variant = self.instance.variant
        rows, columns = (per_query, per_key) if variant.holds_queries else (per_key, per_query)
        return _dot_products(variant, rows, columns)

    def _dots(self, query: Vectors, key: Vectors) -> jax.Array:
        """`products`, with the same bits in every kernel."""
        variant = self.instance.variant
        if variant.holds_queries or query.whole.dtype != jnp.float32:
            return self.products(query, key)
        # A float32 product is a sum of several, whose order follows that of the operands.
        return _dot_products(variant, query, key).T

    def _load_broadcast(self, ref: Ref) -> jax.Array:
        """This block of a bias or mask, without expanding the axes that broadcast."""
        variant, coordinates = self.instance.variant, self.instance.coordinates(self.head)
        leading = [0 if size == 1 else at for at, size in zip(coordinates, ref.shape[:-2], strict=True)]
        query_bounds, key_bounds = (self.queries.in_bounds, self.keys.in_bounds) if self.is_edge else (None, None)
        match ref.shape[-2:]:
            case (1, 1):
                return ref[(*leading, 0, 0)]
            case (1, _):
                return self.by_key(load(ref, (*leading, 0, self.keys.span), key_bounds))
            case (_, 1):
                return self.by_query(load(ref, (*leading, self.queries.span, 0), query_bounds))
        block = load(ref, (*leading, self.queries.span, self.keys.span), outer_mask(query_bounds, key_bounds))
        return block if variant.holds_queries else block.T

    def _evaluate(self, expression: Expression, **inputs: jax.Array) -> list[jax.Array]:
        row, column = self.by_query(self.queries.indices), self.by_key(self.keys.indices)
        return self.instance.evaluate(expression, self.head, row=row, column=column, **inputs)

    def _visible(self) -> jax.Array | None:
        spec, mask, queries, keys = self.instance.variant.spec, self.instance.refs.mask, self.queries, self.keys
        conditions = [] if mask is None else [self._load_broadcast(mask).astype(bool)]
        if spec.mask_mod is not None:
            conditions += self._evaluate(spec.mask_mod.value)
        if self.is_edge:
            if queries.segments is None:
                conditions += [self.by_query(queries.is_real), self.by_key(keys.is_real)]
            else:
                conditions.append(self.by_query(queries.segments) == self.by_key(keys.segments))
            left, right = self.instance.sides
            if left is not None:
                conditions.append(self.by_key(keys.positions) >= self.by_query(queries.positions - left))
            if right is not None:
                conditions.append(self.by_key(keys.positions) <= self.by_query(queries.positions + right))
            conditions += self.instance.conditions(keys)
        return all_of(*conditions)

    def scores(self, query: Vectors, key: Any, key_scales: jax.Array | None = None) -> Scores:
        """`key` is `Vectors`, or in the forward kernel `cache.Rows`."""
        instance, refs, spec = self.instance, self.instance.refs, self.instance.variant.spec
        scores, cap_slope, mod_slope = self._dots(query, key), None, None
        if key_scales is not None:
            scores *= self.by_key(key_scales)
        if spec.softcap is not None:
            squashed = jnp.tanh(scores * (scale_of(instance, self.head) / spec.softcap))
            scores, cap_slope = _rounded(instance.variant, squashed * spec.softcap), 1 - squashed * squashed
        elif not self.folds:
            scores = _rounded(instance.variant, scores * scale_of(instance, self.head))
        if refs.bias is not None:
            scores += self._load_broadcast(refs.bias).astype(jnp.float32)
        if refs.alibi_slopes is not None:
            distance = jnp.abs(self.by_query(self.queries.positions) - self.by_key(self.keys.positions))
            scores -= refs.alibi_slopes[instance.batch, self.head] * distance.astype(jnp.float32)
        if spec.score_mod is not None:
            if instance.variant.kernel == "forward":
                (modified,) = self._evaluate(spec.score_mod.value, score=scores)
            else:
                derivatives = spec.score_mod.derivatives
                modified, mod_slope = self._evaluate(derivatives.keeping(derivatives.results[:2]), score=scores)
            scores = _rounded(instance.variant, jnp.broadcast_to(modified, scores.shape))
        if (visible := self._visible()) is not None:
            scores = jnp.where(visible, scores, np.float32(-np.inf))
        return Scores(scores, cap_slope, mod_slope)

    def keeps(self) -> jax.Array | None:
        """Which pairs survive dropout, or None without it."""
        seeds = self.instance.refs.dropout_seeds
        if seeds is None:
            return None
        words = tuple(seeds[self.instance.batch, self.head, word] for word in range(4))
        i, j = self.queries.indices.astype(jnp.uint32), self.keys.indices.astype(jnp.uint32)
        return dropout.keeps(words, self.by_query(i), self.by_key(j), self.instance.variant.spec.dropout_rate)


def drop(x: jax.Array, keeps: jax.Array | None) -> jax.Array:
    return x if keeps is None else jnp.where(keeps, x, np.float32(0))


def keep_scale(spec: Spec) -> float:
    return 1 / (1 - spec.dropout_rate)
