"""Beside a kernel that holds multiprocessors, as a collective does, the work is cut differently and stays right."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from jaxflash.backends.cuda import sm90
from jaxflash.backends.cuda.sm90 import makespan
from jaxflash.cli.bench import holding
from jaxflash.core.spec import Operands, Spec, Wanted

# Batch, tokens, heads, KV heads and head size.
TAILS, BAND = (2, 8192, 32, 8, 128), (1, 4096, 64, 8, 64)
CALLS = {
    "tails": (TAILS, {"is_causal": True}),
    "band": (BAND, {"local_window_size": (127, 0)}),
    "short_call": ((16, 1024, 4, 4, 64), {"is_causal": True}),
    "bias": ((48, 384, 4, 4, 32), {"bias": True}),
    "short_sequences": ((3072, 64, 4, 4, 32), {"bias": True}),
}


def shapes(batch, tokens, heads, kv_heads, size):
    return [jax.ShapeDtypeStruct((batch, tokens, n, size), jnp.bfloat16) for n in (heads, kv_heads, kv_heads)]


@pytest.mark.parametrize("shape, left, setting", [(TAILS, None, "keys_shared_jobs"), (BAND, 127, "band_runs")])
@pytest.mark.parametrize("reproducible", [False, True])
def test_the_cut_follows_the_free_multiprocessors_unless_the_bits_must_not(shape, left, setting, reproducible):
    spec = Spec(left=left, right=0, reproducible=reproducible)
    settings = sm90.backward(spec, Operands(*shapes(*shape)), 90, Wanted()).settings
    cuts = {settings[f"{setting}_{cut}"] for cut in range(len(makespan.FREE_BY_CUT))}
    assert len(cuts) == 1 if reproducible else len(cuts) >= 3


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
def test_results_do_not_depend_on_what_is_held(implementation, name):
    shape, options = CALLS[name]
    like = shapes(*shape) + [jax.ShapeDtypeStruct((1, shape[2], shape[1], shape[1]), jnp.bfloat16)] * (
        "bias" in options
    )
    arrays = [jax.random.normal(jax.random.key(i), one.shape, one.dtype) for i, one in enumerate(like)]
    options = {option: value for option, value in options.items() if option != "bias"}

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(reproducible, arrays):
        attend = functools.partial(jaxflash.attention, reproducible=reproducible, **options)
        out, pullback = jax.vjp(attend, *arrays)
        return out, *pullback(arrays[0])

    def run(reproducible, held):
        with holding.held(held):
            return jax.block_until_ready(both_passes(reproducible, arrays))

    # Loading a kernel waits for the whole card, so both programs run once before.
    _, expected = jax.block_until_ready([both_passes(reproducible, arrays) for reproducible in (False, True)])
    for held in (5, 16, 40):
        for result, fixed, free in zip(run(False, held), run(True, held), expected, strict=True):
            assert jnp.array_equal(fixed, free)
            errors = jnp.linalg.norm((result - free).astype(jnp.float32), axis=(2, 3))
            assert (errors <= 2**-7 * jnp.linalg.norm(free.astype(jnp.float32), axis=(2, 3)) + 1e-4).all()
