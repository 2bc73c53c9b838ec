"""One description for the forward and the backward pass, so that each transformation is written once."""

import functools
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive

from jaxflash.backends import reference
from jaxflash.backends.protocol import Backend
from jaxflash.core import meshes
from jaxflash.core.spec import Gradients, Operands, Outputs, Spec, Wanted, wide_dtype

# Each takes the leaves of `(operands,)` or `(operands, outputs, cotangents)`, with that tree and a `Pass` as
# parameters, and returns the leaves of its `Outputs` or `Gradients`. `primitives` gives them their rules.
forward_p = Primitive("jaxflash_forward")
backward_p = Primitive("jaxflash_backward")


class Pass(NamedTuple):
    spec: Spec
    wanted: Wanted | None = None
    is_backward: bool = False

    @property
    def sums_bias(self) -> bool:
        """Whether it gives the gradient of the bias, which is a sum over the axes that the bias broadcasts on."""
        return self.is_backward and self.wanted is not None and self.wanted.bias

    @property
    def primitive(self) -> Primitive:
        return backward_p if self.is_backward else forward_p

    def bind(self, *arguments: Any) -> Any:
        """Like `run`, but leaves the choice of a backend until lowering."""
        arguments = meshes.vary_alike(arguments)
        leaves, tree = jax.tree.flatten(arguments)
        results = self.primitive.bind(*leaves, call=self, tree=tree)
        types = self.result_types(jax.tree.map(jax.typeof, arguments[0]))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def run(self, backend: Backend, operands: Operands, *saved: Any) -> Any:
        """Its `Outputs`, or from `saved` outputs and cotangents its `Gradients`, with no more than was asked for."""
        # Backends are written for JAX's default rules, however strict the caller's program is with its own code.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            if not self.is_backward:
                outputs = backend.forward(self.spec, operands)
                return outputs if self.spec.residuals else Outputs(outputs.out)
            assert self.wanted is not None
            gradients = backend.backward(self.spec, operands, saved[0], saved[1], self.wanted)
        return Gradients(
            *(gradient if wanted else None for gradient, wanted in zip(gradients, self.wanted, strict=True))
        )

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
            names = [name for name, is_wanted in self.wanted._asdict().items() if is_wanted]
            return Gradients(**{name: getattr(operands, name).update(weak_type=False) for name in names})
        query = operands.query
        sharding = query.sharding.update(spec=jax.P(*query.sharding.spec[: query.ndim - 1]))
        out = query.update(shape=(*query.shape[:-1], operands.value.shape[-1]), weak_type=False, sharding=sharding)
        if not self.spec.residuals:
            return Outputs(out)
        rows = out.update(shape=out.shape[:-1], dtype=wide_dtype(out.dtype), sharding=sharding)
        return Outputs(out, rows, None if operands.bias is None else rows)
