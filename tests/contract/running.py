"""Runs a call as one jitted program, so that a GPU compiles nothing else."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash


def traced_inputs(call):
    """The call's arrays, cotangents included."""
    inputs = {**call.arguments, "d_out": call.d_out, "d_lse": call.d_lse}
    return {
        name: value
        for name, value in inputs.items()
        if any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value))
    }


def result_names(call):
    flags = {"lse": "return_residual", "max_logit": "return_max_logit"}
    return ["out", *(name for name, flag in flags.items() if call.arguments.get(flag))]


def program(call, implementation, function=None):
    """A function from `traced_inputs` to the results, named as the oracle names them."""
    function = function or getattr(jaxflash, call.function)

    def evaluate(inputs):
        arguments = {name: inputs.get(name, value) for name, value in call.arguments.items()}
        if "dropout_rng" in arguments:
            arguments["dropout_rng"] = jax.random.wrap_key_data(arguments["dropout_rng"])

        def forward(primals):
            returned = function(**arguments | primals, implementation=implementation)
            results = dict(
                zip(result_names(call), returned if isinstance(returned, tuple) else (returned,), strict=True)
            )
            return {name: result for name, result in results.items() if f"d_{name}" in inputs}, results

        if not call.wanted:
            return forward({})[1]
        differentiated, pullback, results = jax.vjp(forward, {name: inputs[name] for name in call.wanted}, has_aux=True)
        (gradients,) = pullback({name: inputs[f"d_{name}"] for name in differentiated})
        return results | {f"d_{name}": gradient for name, gradient in gradients.items()}

    return evaluate


def _dirty_memory(inputs):
    """Leaves NaN in freed buffers of the results' sizes: fresh memory is often zero, which hides a missing write."""
    garbage = [np.full(leaf.nbytes, 0xFF, np.uint8) for leaf in jax.tree.leaves(inputs)]
    jax.block_until_ready(jax.device_put(garbage * 2))


def run(call, implementation, function=None):
    """The call's results, on the host. `function` stands in for the one that the call names."""
    inputs = jax.device_put(traced_inputs(call))
    compiled = jax.jit(program(call, implementation, function)).lower(inputs).compile()
    _dirty_memory(inputs)
    return jax.device_get(compiled(inputs))


def run_repeated(call, implementation, copies):
    """The least and the greatest results over `copies` of the batch, which exist on the device alone.

    Every array of the call must start with its one batch axis.
    """

    def evaluate(inputs):
        repeated = jax.tree.map(lambda array: jnp.tile(array, (copies,) + (1,) * (array.ndim - 1)), inputs)
        results = program(call, implementation)(repeated)
        stacked = {name: result.reshape(copies, -1, *result.shape[1:]) for name, result in results.items()}
        return [{name: extreme(result, axis=0) for name, result in stacked.items()} for extreme in (jnp.min, jnp.max)]

    return jax.device_get(jax.jit(evaluate)(traced_inputs(call)))
