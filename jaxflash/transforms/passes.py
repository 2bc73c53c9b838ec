"""One description for the forward, the tangent and the backward pass, so that each transformation is written once."""

import functools
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from jaxflash.backends import dispatch, reference
from jaxflash.core import meshes
from jaxflash.core.spec import Gradients, Operands, Outputs, Spec, Wanted, along_output, map_fields
from jaxflash.transforms import debugging

# Each takes the leaves of these arguments, with their tree and a `Pass` as parameters, and returns the leaves of its
# `Outputs` or `Gradients`. A direction is a tangent of the operands. `primitives` and `directions` hold their rules.
forward_p = Primitive("jaxflash_forward")  # (operands,)
tangent_p = Primitive("jaxflash_tangent")  # (operands, outputs, direction, *directions)
backward_p = Primitive("jaxflash_backward")  # (operands, outputs, cotangents, *directions)
PRIMITIVES = forward_p, tangent_p, backward_p


class Pass(NamedTuple):
    spec: Spec
    wanted: Wanted | None = None
    is_backward: bool = False
    is_tangent: bool = False

    @property
    def primitive(self) -> Primitive:
        return backward_p if self.is_backward else tangent_p if self.is_tangent else forward_p

    def choose(self, operands: Operands, *saved: Any) -> dispatch.Choice:
        """The backend for these arguments on `spec.platform`."""
        directions = [argument for argument in saved if isinstance(argument, Gradients)]
        if not saved:
            return dispatch.choose(self.spec, operands, self.wanted)
        return dispatch.choose_derivative(self.spec, operands, directions, self.wanted)

    def bind(self, *arguments: Any) -> Any:
        """Like `run`, but leaves the choice of a backend until lowering."""
        arguments = meshes.vary_alike(arguments)
        leaves, tree = jax.tree.flatten(arguments)
        results = self.primitive.bind(*leaves, call=self, tree=tree)
        types = self.result_types(jax.tree.map(jax.typeof, arguments[0]))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def run(self, backend: Any, operands: Operands, *saved: Any) -> Any:
        """Its `Outputs` or `Gradients`, with no more than was asked for."""
        # Backends are written for JAX's default rules, however strict the caller's program is with its own code.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            if not saved:
                outputs = backend.forward(self.spec, operands)
                return Outputs(**{name: getattr(outputs, name) for name in Outputs.names(self.spec, operands)})
            outputs = debugging.from_residuals(self.spec, saved[0])
            if self.is_tangent:
                return backend.tangent(self.spec, operands, outputs, *saved[1:])
            assert self.wanted is not None
            return self.wanted.select(backend.backward(self.spec, operands, outputs, saved[1], self.wanted, *saved[2:]))

    def run_reference(self, *arguments: Any) -> Any:
        """Like `run`, in plain jnp that JAX can differentiate, and that XLA shards even on an explicit mesh."""
        run = functools.partial(self.run, reference)
        types = self.result_types(jax.tree.map(jax.typeof, arguments[0]))
        mesh = meshes.mesh_of(jax.tree.map(jax.typeof, arguments))
        if not mesh.explicit_axes:
            return run(*arguments)
        shardings = jax.tree.map(lambda aval: jax.NamedSharding(mesh, aval.sharding.spec), types)
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(*arguments)

    def result_types(self, operands: Operands) -> Any:
        """The abstract values of its results, given those of the operands."""
        if self.is_backward:
            assert self.wanted is not None
            return jax.tree.map(lambda aval: aval.update(weak_type=False), self.wanted.select(operands))
        query = operands.query
        splits = (*query.sharding.spec, *(None,) * query.ndim)[: query.ndim - 1]

        def like_query(name: str, result: jax.ShapeDtypeStruct) -> Any:
            sharding = query.sharding.update(spec=jax.P(*along_output(name, (*splits, None))))
            return query.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)

        shapes = Outputs.shapes(self.spec, operands)
        return map_fields(like_query, Outputs(shapes.out, shapes.lse) if self.is_tangent else shapes)
