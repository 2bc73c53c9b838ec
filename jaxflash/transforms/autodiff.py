"""The `jax.custom_vjp` of a call on all of its keys. Ring attention has its own."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxflash.core import meshes
from jaxflash.core.spec import Cotangents, Operands, Outputs, Spec, Wanted, saved_part
from jaxflash.transforms import debugging, primitives
from jaxflash.transforms.directions import CHECKPOINT_NAME, named
from jaxflash.transforms.passes import Pass

# For `jax.checkpoint`: keeps each call's output and L, so that the backward pass need not run the forward kernel again.
remat_policy = jax.checkpoint_policies.save_only_these_names(CHECKPOINT_NAME)


class Result(NamedTuple):
    """A call's results, with L in one part. Those that its `Spec` does not ask for are None."""

    out: jax.Array
    lse: jax.Array | None
    max_logit: jax.Array | None

    @classmethod
    def of(cls, spec: Spec, outputs: Outputs) -> "Result":
        if not spec.residuals or outputs.lse is None or outputs.row_max is None:
            return cls(outputs.out, None, outputs.max_logit)
        return cls(outputs.out, outputs.row_max + outputs.lse, outputs.max_logit)

    def for_caller(self, query: jax.Array) -> Any:
        """What the public functions return for this query, which may lack the batch axis."""
        by_head = None if self.max_logit is None else jax.lax.stop_gradient(self.max_logit).max(-2, initial=-jnp.inf)
        asked = [array for array in (self.out, self.lse, by_head) if array is not None]
        results = tuple(array[0] if query.ndim < self.out.ndim else array for array in asked)
        return results if len(results) > 1 else results[0]


def attend(spec: Spec, operands: Operands) -> Result:
    """The results of a call, of which the output and L are differentiable."""
    # Outside the custom rule, so that autodiff sums the gradients of what the devices of a `shard_map` share.
    operands = meshes.vary_alike(operands)
    if spec.implementation == "reference":
        return Result.of(spec, Pass(spec).run_reference(operands))
    if spec.forward_mode:
        # The primitive's own rule gives a tangent, whose transpose is the same backward pass.
        return Result.of(spec, primitives.forward(spec, operands))
    return _attend(spec, operands)


def _as_shape(primals: Operands) -> jax.Array:
    """An empty array whose shape says which operands are differentiated.

    The residuals' tree must not say so. Calls of one shape share a traced rule, for which JAX keeps the residuals'
    shapes of each pattern of differentiated inputs, but only the last pattern's tree.
    """
    leaves = jax.tree.leaves(_differentiable(primals), is_leaf=lambda node: hasattr(node, "perturbed"))
    return jnp.zeros((0, sum(leaf.perturbed << bit for bit, leaf in enumerate(leaves))))


def _from_shape(marker: jax.Array, operands: Operands) -> Wanted:
    bits = (bool(marker.shape[-1] >> bit & 1) for bit in itertools.count())
    return Wanted.where(lambda array: array is not None and next(bits), operands)


def _differentiable(operands: Operands) -> list[Any]:
    return [getattr(operands, name) for name in Wanted._fields]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(spec: Spec, operands: Operands) -> Result:
    return Result.of(spec, primitives.forward(spec, operands))


def _forward(spec: Spec, primals: Operands) -> tuple[Result, Any]:
    operands, marker = custom_vjp_primal_tree_values(primals), _as_shape(primals)
    outputs = primitives.forward(dataclasses.replace(spec, residuals=True), operands, _from_shape(marker, operands))
    outputs = named(outputs)
    return Result.of(spec, outputs), (operands, debugging.to_residuals(*saved_part(spec, outputs)), marker)


def _backward(spec: Spec, saved: Any, cotangents: Any) -> tuple[Operands]:
    operands, outputs, marker = saved
    d_out, d_lse = (None if isinstance(cotangent, SymbolicZero) else cotangent for cotangent in cotangents[:2])
    wanted = _from_shape(marker, operands)
    if d_out is None:
        wanted = wanted._replace(value=False)
    gradients = primitives.backward(
        spec, operands, outputs, Cotangents(jnp.zeros_like(outputs.out) if d_out is None else d_out, d_lse), wanted
    )
    return (jax.tree.map(lambda _: None, operands).replacing(gradients),)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
