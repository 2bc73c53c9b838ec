"""Draws small programs: several calls of one shape, each under its own transformations and with its own frozen inputs.

Every transformation here leaves a function's value as it was. So a program must agree with the same calls of `plain`,
under none at all.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash


@functools.partial(jax.jit, static_argnames="is_causal")
def plain(query, key, value, bias=0.0, sinks=None, is_causal=False):
    """Attention in float32 that shares no code with jaxflash."""
    query, key, value = (array.astype(jnp.float32) for array in (query, key, value))
    scores = jnp.einsum("btnd,bsnd->bnts", query, key, precision="highest") / query.shape[-1] ** 0.5 + bias
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    total = jax.nn.logsumexp(scores, -1, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks[:, None, None])
    return jnp.einsum("bnts,bsnd->btnd", jnp.exp(scores - total), value, precision="highest")


def _over_copies(map_over):
    """Runs a function on two copies of the arrays that are `mapped`, with the rest shared, and takes the mean."""

    def transform(function, mapped):
        def transformed(arrays):
            copies = {name: jnp.stack([arrays[name]] * 2) for name in mapped}
            shared = {name: array for name, array in arrays.items() if name not in mapped}
            return map_over(lambda copy, shared: function(copy | shared), copies, shared).mean(0)

        return transformed

    return transform


def _vmap(function, copies, shared):
    return jax.vmap(function, (0, None))(copies, shared)


def _scan(function, copies, shared):
    return jax.lax.map(lambda copy: function(copy, shared), copies)


def _shard_map(function, copies, shared):
    devices = jax.devices(jax.config.jax_default_device.platform)[:2]
    mesh = jax.sharding.Mesh(np.array(devices), "copy")

    def on_a_device(copies, shared):
        return jnp.stack([function({name: x[i] for name, x in copies.items()}, shared) for i in range(2 // mesh.size)])

    return jax.shard_map(on_a_device, mesh=mesh, in_specs=(jax.P("copy"), jax.P()), out_specs=jax.P("copy"))(
        copies, shared
    )


def _cond(function, _):
    def never(arrays):
        return arrays["query"].astype(jnp.float32) + sum(array.sum() for array in arrays.values())

    return lambda arrays: jax.lax.cond(arrays["query"].sum() < jnp.inf, function, never, arrays)


# Each takes a function of a dict of arrays, and the names of those to map over.
TRANSFORMATIONS = {
    "jit": lambda function, _: jax.jit(function),
    "checkpoint": lambda function, _: jax.checkpoint(function),
    "saving_checkpoint": lambda function, _: jax.checkpoint(function, policy=jaxflash.remat_policy),
    "vmap": _over_copies(_vmap),
    "scan": _over_copies(_scan),
    "shard_map": _over_copies(_shard_map),
    "cond": _cond,
}


def in_a_while_loop(function):
    """Reverse mode cannot enter such a loop, so it goes round a whole gradient, as in a training loop."""

    def transformed(*arguments):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
        return jax.lax.while_loop(
            lambda state: state[0] < 1, lambda state: (state[0] + 1, function(*arguments)), (0, zeros)
        )[1]

    return transformed


def _tangent(function):
    """Along the arguments themselves."""
    return lambda trained, frozen: jax.jvp(lambda moved: function(moved, frozen), (trained,), (trained,))[1]


def _linearized(function):
    return lambda trained, frozen: jax.linearize(lambda moved: function(moved, frozen), trained)[1](trained)


def _penalty(function):
    """The squared norm of the gradient."""
    return lambda *arrays: sum((x.astype(jnp.float32) ** 2).sum() for x in jax.tree.leaves(jax.grad(function)(*arrays)))


def _against_detached_tangent(function):
    return lambda *arrays: function(*arrays) * jax.lax.stop_gradient(_tangent(function)(*arrays))


# Each turns a loss into a function whose result is like its gradient. Beside it stands whether it needs `forward_mode`.
DERIVATIVES = {
    "grad of jvp": (lambda loss: jax.grad(_tangent(loss)), True),
    "jvp of grad": (lambda loss: _tangent(jax.grad(loss)), False),
    "detached jvp": (lambda loss: jax.grad(_against_detached_tangent(loss)), True),
    "grad of grad": (lambda loss: jax.grad(_penalty(loss)), False),
    "grad of linearize": (lambda loss: jax.grad(_linearized(loss)), True),
    "grad in forward mode": (jax.grad, True),
}


@dataclass(frozen=True)
class Layer:
    trained: tuple[str, ...]
    is_causal: bool
    follows_the_last: bool  # whether the output before it is added to its query
    nesting: tuple[tuple[str, tuple[str, ...]], ...]  # from the inside out: a transformation, and what it maps over


def subset(rng, names):
    return tuple(sorted(rng.sample(names, rng.randint(1, len(names)))))


def draw_layer(rng, names, patterns):
    """`patterns` are the subsets that may be trained. They are few, since a stale cache shows when one comes again."""
    nesting = tuple((name, subset(rng, names)) for name in rng.sample(list(TRANSFORMATIONS), rng.randint(0, 3)))
    return Layer(rng.choice(patterns), rng.random() < 0.2, rng.random() < 0.2, nesting)


def loss(layers, attention, trained, frozen, is_transformed=True):
    """A number that depends on every layer. `trained` and `frozen` hold a dict of arrays for each."""
    total = out = 0.0
    for layer, *parts in zip(layers, trained, frozen, strict=True):
        arrays = parts[0] | parts[1]
        if layer.follows_the_last:
            arrays["query"] = (arrays["query"] + out).astype(arrays["query"].dtype)

        def function(arrays, layer=layer):
            return attention(**arrays, is_causal=layer.is_causal).astype(jnp.float32)

        for name, mapped in layer.nesting * is_transformed:
            function = TRANSFORMATIONS[name](function, mapped)
        out = function(arrays)
        total += jnp.sin(out).sum()
    return total
