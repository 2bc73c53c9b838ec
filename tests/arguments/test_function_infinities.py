"""What XLA computes for each token or head may hold infinities, and may have derivatives that are not finite."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import check, inputs, normal, plain

import jaxflash

pytestmark = pytest.mark.usefixtures("on_the_host")

ARRAYS = inputs(24, 24, size=8)
TABLE = normal(3, 4, 24)
HOLE = np.arange(24) == 5


def holed(row, filler=-jnp.inf):
    return jnp.where(HOLE, filler, row)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))


@jax.custom_jvp
def sum_of_roots(x):
    return jnp.sqrt(x).sum()


sum_of_roots.defjvp(lambda xs, ts: (sum_of_roots(*xs), (ts[0] * (0.5 / jnp.sqrt(xs[0]))).sum()))

# Each gives a term of the score from a head's row of the table. JAX's own gradient of these is finite.
TERMS = {
    "stack": lambda row, h, k: jnp.stack([row[k], -jnp.inf]).max(),
    "reverse": lambda row, h, k: holed(row)[::-1][k],
    "pad": lambda row, h, k: jnp.pad(row, (1, 0), constant_values=-jnp.inf)[k],
    "sort": lambda row, h, k: jnp.sort(holed(row))[k],
    "top_k": lambda row, h, k: jax.lax.top_k(holed(row), 24)[0][k],
    "cumsum": lambda row, h, k: jnp.cumsum(holed(row))[k],
    "cummax": lambda row, h, k: jax.lax.cummax(jnp.roll(holed(row), -5))[k],
    "maxima": lambda row, h, k: jnp.stack([holed(row), holed(row[::-1])]).max(0)[k],
    "scatter": lambda row, h, k: row.at[h + 1].set(-jnp.inf)[k],
    "broadcast": lambda row, h, k: (holed(row) * (h + 1.0))[k],
    "own tangent": lambda row, h, k: jax.nn.log_sigmoid(holed(row))[k],
    "own gradient": lambda row, h, k: doubled(holed(row))[k],
    "scan": lambda row, h, k: jax.lax.scan(lambda total, x: (total + x,) * 2, 0.0, holed(row))[1][k],
}
# JAX's own gradient of each first form is NaN. The second has the same values without that fault.
TWINS = {
    "log": (
        lambda row, k: jnp.log(row**2 * ~HOLE)[k],
        lambda row, k: holed(jnp.log(row**2))[k],
    ),
    "factor": (
        lambda row, k: (holed(row) * row[0] ** 2)[k],
        lambda row, k: holed(row * row[0] ** 2)[k],
    ),
    "matrix": (
        lambda row, k: (holed(row)[:, None] @ row[:1] ** 2)[k],
        lambda row, k: holed(row * row[0] ** 2)[k],
    ),
    "cumprod": (
        lambda row, k: -jnp.cumprod(holed(row**2, jnp.inf))[k],
        lambda row, k: jnp.where(k < 5, -jnp.cumprod(row**2)[k], -jnp.inf),
    ),
    "one root of zero": (
        lambda row, k: sum_of_roots(row**2 * ~HOLE) * row[k] / 16,
        lambda row, k: holed(abs(row), 0).sum() * row[k] / 16,
    ),
}


def with_term(term):
    return lambda table: {"score_mod": lambda s, b, h, q, k: s + term(table[h], h, k)}


@pytest.mark.parametrize("name", TERMS)
def test_an_infinite_element_leaves_the_others_their_gradients(name):
    check("cpu", with_term(TERMS[name]), ARRAYS, TABLE)


@pytest.mark.parametrize("name", TWINS)
def test_no_gradient_passes_where_a_derivative_is_not_finite(name):
    def make(table):
        return {"table": table}

    def attend(attention, term, *arrays, table, **options):
        return attention(*arrays, **with_term(lambda row, h, k: term(row, k))(table), **options)

    ours, oracle = (
        functools.partial(attend, *pair) for pair in zip((jaxflash.attention, plain), TWINS[name], strict=True)
    )
    check("cpu", make, ARRAYS, TABLE, attend=ours, oracle=oracle)


def test_a_negative_base_has_a_gradient_though_its_exponent_has_none():
    def gradient(attention):
        def loss(table, powers):
            return (attention(*ARRAYS, score_mod=lambda s, b, h, q, k: s + table[h, k] ** powers[h]) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(TABLE, jnp.array([1.0, 2, 1, 2]))[0]

    np.testing.assert_allclose(gradient(jaxflash.attention), gradient(plain), rtol=1e-3, atol=1e-4)


def test_an_operation_needs_no_derivative_unless_it_is_differentiated():
    def make(table):
        def decayed(start, steps):
            return jax.lax.fori_loop(0, steps, lambda _, x: 0.9 * x, start)

        return {"score_mod": lambda s, b, h, q, k: s * table[h, q] + decayed(jnp.asarray(TABLE)[h, k], k)}

    check("cpu", make, ARRAYS, TABLE)


def test_a_hidden_diagonal_leaves_second_derivatives_finite():
    def product(attention, distance):
        def loss(pair):
            def score_mod(s, b, h, q, k):
                return s - pair[0] * jnp.log1p(pair[1] * distance(q - k)) ** 2

            return (attention(*ARRAYS, score_mod=score_mod, is_causal=True) ** 2).sum()

        return jax.jit(jax.grad(lambda pair: jax.grad(loss)(pair).sum()))(jnp.array([0.3, 0.5]))

    np.testing.assert_allclose(product(jaxflash.attention, lambda x: x), product(plain, abs), rtol=1e-3)
