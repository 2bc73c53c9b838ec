"""What tracing `score_mod` and `mask_mod` refuses, what it compiles, and what it leaves to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import check, inputs, normal

import jaxflash
from jaxflash.arguments import canonical, parsing
from jaxflash.core.expressions.format import MAX_OPERATIONS
from jaxflash.core.spec import MAX_TAIL

pytestmark = pytest.mark.usefixtures("on_the_host")
ARRAYS = inputs(24, 24, size=8)
TABLE = normal(3, 24, 6)


def trace(**functions):
    return jax.eval_shape(lambda: jaxflash.attention(*ARRAYS, **functions))


def spec_of(**options):
    return canonical.dense(*parsing.parse(*map(jnp.asarray, ARRAYS), **options))[0]


@pytest.mark.parametrize(
    ("name", "function", "operation"),
    [
        ("score_mod", lambda s, b, h, q, k: s + jnp.asarray(TABLE)[q] @ jnp.asarray(TABLE)[k], "dot_general"),
        ("score_mod", lambda s, b, h, q, k: jax.lax.lgamma(s), "lgamma"),
        ("score_mod", lambda s, b, h, q, k: jax.lax.cond(q < k, lambda: s, lambda: -s), "cond"),
        ("score_mod", lambda s, b, h, q, k: jax.lax.while_loop(lambda x: x < 1, lambda x: x + 1, s), "while"),
        ("mask_mod", lambda b, h, q, k: jnp.sort(jnp.stack([q, k]))[0] > 0, "sort"),
        ("mask_mod", lambda b, h, q, k: jnp.asarray(TABLE)[q * k].sum() > 0, "dynamic_slice of more than one"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(name, function, operation):
    with pytest.raises(TypeError, match=rf"{name} uses {operation}.*tracing.py:{function.__code__.co_firstlineno}\b"):
        trace(**{name: function})


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("score_mod", np.zeros(3), "must be a function"),
        ("score_mod", lambda s, b, h, q, k: None, "must return one float"),
        ("score_mod", lambda s, b, h, q, k: q < k, "must return one float"),
        ("score_mod", lambda s, b, h, q, k: jnp.stack([s, s]), r"shape \(2,\)"),
        ("score_mod", lambda s, b, h, q, k: s if q < k else -s, "use jnp.where"),
        ("score_mod", lambda s, b, h, q, k: s + TABLE[q, 0], "a JAX array"),
        ("score_mod", lambda s, b, h, q, k: jax.debug.print("{}", s) or s, "no side effects"),
        ("score_mod", lambda b, h, q, k: 0.0, r"must take \(score, batch, head, query, key\)"),
        ("mask_mod", lambda q, k: k <= q, r"must take \(batch, head, query, key\)"),
        ("mask_mod", lambda b, h, q, k: q - k, "must return one bool"),
    ],
)
def test_a_misused_function_is_named(name, function, message):
    with pytest.raises(TypeError, match=f"{name}.*{message}"):
        trace(**{name: function})


def test_the_limits_on_size():
    def long(s, b, h, q, k):
        for _ in range(MAX_OPERATIONS):
            s = jax.lax.tanh(s)
        return s

    with pytest.raises(ValueError, match=f"score_mod may take at most {MAX_OPERATIONS} operations"):
        trace(score_mod=long)
    tables = [jnp.asarray(TABLE[:, 0] + number) for number in range(MAX_TAIL + 1)]
    with pytest.raises(ValueError, match=f"at most {MAX_TAIL} arrays.* {MAX_TAIL + 1} of them are floats"):
        trace(score_mod=lambda s, b, h, q, k: sum(s * table[k] for table in tables))


def test_a_new_lambda_and_new_values_make_the_same_call():
    def functions(table, length):
        return {"score_mod": lambda s, b, h, q, k: s * table[q, k % 6], "mask_mod": lambda b, h, q, k: k < length}

    first, second = (spec_of(**functions(jnp.asarray(TABLE) * n, jnp.int32(n))) for n in (1, 2))
    assert first == second and hash(first) == hash(second)


def test_one_function_sees_what_its_array_holds_now():
    state = {}

    def mask_mod(b, h, q, k):
        return k == state["key"]

    for key in (3, 7):
        state["key"] = jnp.int32(key)
        np.testing.assert_allclose(jaxflash.attention(*ARRAYS, mask_mod=mask_mod)[:, 0, ::2], ARRAYS[2][:, key], 1e-6)


def test_any_code_may_depend_on_one_token_and_stray_indices_are_clamped():
    def make(table):
        def score_mod(s, b, h, q, k):
            of_query, of_key = jnp.sort(table[q]) @ table[0], jnp.cumsum(table[k])[3]
            return s * jnp.tanh(of_query) + of_key + table.at[q * k, k - q - 7].get(mode="clip")

        return {"score_mod": score_mod}

    check("cpu", make, ARRAYS, TABLE)


def test_nothing_grows_with_the_pairs():
    query = jax.ShapeDtypeStruct((1, 2**16, 2, 8), jnp.float32)

    def loss(table, query):
        functions = {"score_mod": jaxflash.scores.t5_buckets(table), "mask_mod": jaxflash.masks.prefix_lm(100)}
        return jaxflash.attention(query, query, query, **functions).sum()

    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.zeros((32, 2)), query).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * query.size * 4
