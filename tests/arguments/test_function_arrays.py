"""Small arrays that depend on the score or on both tokens, which a kernel holds as so many scalars."""

import jax
import jax.numpy as jnp
import pytest
from contract.functions import check, inputs, normal

pytestmark = pytest.mark.usefixtures("on_the_host")


def product(pair):
    first, second = pair
    return first * second


@jax.custom_jvp
def first_two(x):
    return x[0] * x[1]


first_two.defjvp(lambda xs, ts: (first_two(*xs), (xs[0][1::-1] * ts[0][:2]).sum()))

# Each moves the elements of an array `[2, 3]`.
MOVES = {
    "element": lambda x: x[1, 2],
    "strides": lambda x: x.ravel()[1::2],
    "rows": product,
    "unstack": lambda x: product(jnp.unstack(x, axis=1)[1:]),
    "split": lambda x: product(jnp.split(x, [1], 1)),
    "transpose": lambda x: x.T,
    "reshape by columns": lambda x: jax.lax.reshape(x, (6,), (1, 0)),
    "reverse": lambda x: x[:, ::-1],
    "roll": lambda x: jnp.roll(x, 1, 1),
    "pad": lambda x: jax.lax.pad(x, x[0, 1], [(1, 0, 0), (-1, 2, 1)]),
    "pad nothing": lambda x: jax.lax.pad(x[:0], x[0, 1], [(1, 1, 2), (0, -1, 0)]),
    "stack": lambda x: jnp.stack([x[0], x[1] ** 2], 1),
    "own derivative": lambda x: first_two(x[1]),
}
SCORES = {
    "maximum": lambda s, t, q, k: jnp.stack([s, t[q], t[k]]).max(),
    "logsumexp": lambda s, t, q, k: jax.nn.logsumexp(jnp.array([s, t[q]])),
    "softmax": lambda s, t, q, k: jax.nn.softmax(jnp.array([s, t[q] * t[k]]))[0],
    "select": lambda s, t, q, k: jnp.select([q < k - 3, q <= k, k == 2], [s * t[0], s * t[q], t[k]], s),
}


def check_score(function):
    def make(table):
        return {"score_mod": lambda s, b, h, q, k: function(s, table, q, k)}

    check("cpu", make, inputs(24, 24, size=8), normal(3, 24))


@pytest.mark.parametrize("name", MOVES)
def test_elements_and_their_gradients_move_as_in_jax(name):
    def function(score, table, query, key):
        moved = jnp.ravel(MOVES[name](jnp.tanh(score * table[:6].reshape(2, 3))))
        return (moved * table[6 : 6 + moved.size]).sum()

    check_score(function)


@pytest.mark.parametrize("name", SCORES)
def test_scalars_may_be_gathered_and_reduced(name):
    check_score(SCORES[name])
