"""Each step of a ring sees only some of a row's keys, so its derivatives must count O and L as inputs."""

import jax
import jax.numpy as jnp
import pytest
from ring_calls import assert_close, on_ring, random_arrays, unsplit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_the_host")]


def test_both_products_with_the_hessian_are_those_of_the_whole_sequence():
    mesh = jax.make_mesh((2,), ("ring",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    arrays, options = random_arrays(8, 8), {"is_causal": True, "return_residual": True}

    def products(function, arrays):
        gradient = jax.grad(lambda arrays: sum(jnp.sin(result).sum() for result in function(arrays)))
        return jax.jvp(gradient, (arrays,), (arrays,))[1], jax.vjp(gradient, arrays)[1](arrays)

    run = jax.jit(products, static_argnums=0)
    assert_close(run(on_ring(mesh, **options), arrays), run(unsplit(**options), arrays))
