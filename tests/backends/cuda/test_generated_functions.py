"""The CUDA code that is generated for `score_mod` and `mask_mod`. Compiling it needs no GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import assert_close, check, inputs, normal, ragged_call, results
from contract.random_functions import TABLES, random_mask, random_score

import jaxflash
from jaxflash import masks
from jaxflash.arguments import canonical, parsing
from jaxflash.backends.cuda import compiler, decode, sm80, sm90, tasks
from jaxflash.core.spec import Wanted

slow = pytest.mark.slow
on_cuda = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


def _random(seed):
    return lambda *tables: {"score_mod": random_score(seed, tables), "mask_mod": random_mask(seed)}


def _logs(family, size, make, tables=(), queries=4096, reproducible=False):
    """The compiler's log for each kernel that holds the functions."""
    if reason := compiler.unavailable():
        pytest.skip(reason)
    specs = []

    def describe(query, key, tables):
        spec, operands = canonical.dense(*parsing.parse(query, key, key, reproducible=reproducible, **make(*tables)))
        specs.append(spec)
        return operands

    shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((2, queries, 4, size), (2, 4096, 2, size)))
    operands, spec = jax.eval_shape(describe, *shapes, tables), specs[0]
    moving = spec.score_mod.arrays if spec.score_mod else ()
    wanted = Wanted(captured=tuple(number in moving for number in range(len(operands.captured))) if moving else ())
    programs = family.forward(spec, operands, 90).programs
    if family is not decode:
        programs |= family.backward(spec, operands, 90, wanted).programs
    return {role: compiler.compile_program(program).log for role, program in programs.items() if role != "rows"}


def _distances(table):
    return {"score_mod": lambda s, b, h, q, k: s + table[h, jnp.clip(k - q, -128, 128) + 128]}


def _slopes():
    return {"score_mod": lambda s, b, h, q, k: s + jnp.arange(4.0)[h] * (k - q), "is_causal": True}


@pytest.mark.parametrize(
    ("size", "make", "tables"),
    [
        pytest.param(64, _distances, [normal(0, 4, 257)], id="distances"),
        pytest.param(128, lambda: {"mask_mod": masks.prefix_lm(1500)}, [], id="prefix"),
        pytest.param(128, _distances, [normal(0, 4, 257)], id="wide distances", marks=slow),
        pytest.param(128, _slopes, [], id="slopes", marks=slow),
        pytest.param(64, lambda: {"mask_mod": masks.neighbourhood((64, 64), (7, 7))}, [], id="image", marks=slow),
        pytest.param(256, lambda: {"mask_mod": masks.chunks(512)}, [], id="chunks", marks=slow),
    ],
)
def test_usual_functions_stay_in_hoppers_registers(size, make, tables):
    for role, log in _logs(sm90, size, make, tables).items():
        assert not re.findall(r"[1-9]\d* bytes (?:stack frame|spill \w+)|C75\d\d|warning.*", log), role


@pytest.mark.parametrize("size", [128, pytest.param(64, marks=slow), pytest.param(256, marks=slow)])
def test_a_ragged_call_with_a_mask_hardly_spills(size):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    query, pool = (jnp.zeros(shape, jnp.bfloat16) for shape in ((512, 8, size), (1, 16, 2, size)))
    lengths, table = jnp.zeros(3, jnp.int32), jnp.zeros((3, 512), jnp.int32)
    call = ragged_call(query, pool, table, lengths, jnp.zeros(4, jnp.int32), masks.chunks(4096))
    log = compiler.compile_program(tasks.forward(*call, 90).programs["hopper"]).log
    assert not re.findall(r"C75\d\d|warning.*", log)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= 16


@slow
@pytest.mark.parametrize(("family", "queries", "seed"), [(sm90, 4096, 0), (sm80, 4096, 1), (decode, 1, 2)])
def test_random_functions_compile_without_warnings(family, queries, seed):
    for role, log in _logs(family, 64, _random(seed), TABLES, queries, reproducible=True).items():
        assert not re.findall(r"C75\d\d|warning.*", log), role


@on_cuda
@pytest.mark.parametrize("dtype", [jnp.float16, np.float32])
def test_a_long_function(implementation, dtype):
    def make(weights):
        def score_mod(score, batch, head, query, key):
            weight = weights[head, (key - query) % 5]
            for _ in range(8):
                score += weight * jnp.tanh(score) / 8
            return score

        return {"score_mod": score_mod, "is_causal": True}

    check(implementation, make, inputs(300, 300, size=128, dtype=dtype), normal(3, 4, 5))


@on_cuda
@pytest.mark.parametrize("offset", [7, np.int32([7, -20])], ids=["static", "traced"])
def test_a_function_of_the_distance_on_ungrouped_heads(implementation, offset):
    def make():
        return {"score_mod": lambda s, b, h, q, k: s - abs(q - k) * jnp.float32([0.1, 0.02])[h], "query_offset": offset}

    check(implementation, make, inputs(333, 400, heads=2, kv_heads=2, size=128, dtype=jnp.float16))


@on_cuda
@pytest.mark.parametrize("side", [16, 64, 128])
def test_an_image_whose_rows_are_a_power_of_two(implementation, side):
    options = {"mask_mod": masks.neighbourhood((1152 // side, side), (5, 7))}
    check(implementation, lambda: options, inputs(1152, 1152, (1,), heads=1, kv_heads=1, size=64, dtype=jnp.float16))


@on_cuda
@pytest.mark.parametrize("seed", range(6))
def test_random_functions(implementation, seed):
    dtype = np.float32 if seed % 2 else jnp.float16
    check(implementation, _random(seed), inputs(300, 400, heads=2, kv_heads=1, dtype=dtype), *TABLES)


OPERATIONS = [
    *(jnp.floor, jnp.round, jnp.sqrt, jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, jax.lax.erf, jnp.sin, jnp.cos),
    lambda x: jnp.minimum(jnp.log(x), 1),
    lambda x: jnp.maximum(1, jnp.log(x)),
    lambda x: jnp.arctan2(x, 2 - x),
    lambda x: abs(x) ** jnp.tanh(x),
    lambda x: 1 / (1 + jnp.exp(x)),
    lambda x: x.astype(jnp.int32) // 7 * 1.0,
    lambda x: x.astype(jnp.int32) % 1009 * 1.0,
]


@on_cuda
def test_each_operation_is_as_exact_as_the_softmax(implementation):
    """With one key, L is the new score. Each head tries one operation."""
    sizes = np.concatenate([np.geomspace(1e-6, 1e6, 100), np.arange(0, 12, 0.25)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)

    def score_mod(score, batch, head, query, key):
        return jnp.select([head == at for at in range(len(OPERATIONS))], [one(score) for one in OPERATIONS])

    query, ones = np.broadcast_to(x[:, None, None], (len(x), len(OPERATIONS), 1)), np.ones((1, 1, 1), np.float32)
    options = {"precision": "highest", "return_residual": True, "implementation": implementation}
    found = jaxflash.attention(query, ones, ones, score_mod=score_mod, **options)[1]
    expected = np.array(jax.jit(lambda x: jnp.stack([one(x) for one in OPERATIONS], 1))(x))
    expected[expected == np.inf] = np.nan  # as in any softmax
    wrong = ~np.isclose(found, expected, rtol=2e-6, atol=1e-6, equal_nan=True)
    assert not wrong.any(), [(at, x[row], float(found[row, at])) for row, at in np.argwhere(wrong)[::5]]


@pytest.mark.parametrize("implementation", ["cuda", "cuda_sm80"], indirect=True)
def test_hidden_tiles_are_never_read(implementation):
    """They hold NaN here, which a product with zero weights would spread."""

    def make():
        return {"mask_mod": lambda batch, head, query, key: (key < 128 - query) | (key >= 4352 + query * head)}

    query, key, value = (np.array(array) for array in inputs(40, 4500, (1,), dtype=jnp.float16))
    attend = functools.partial(jaxflash.attention, implementation=implementation)
    expected = results(functools.partial(attend, implementation="reference"), make, (query, key, value), ())
    key[:, 128:4352] = value[:, 128:4352] = np.nan
    assert_close(results(attend, make, (query, key, value), ()), expected, jnp.float16)


@on_cuda
def test_a_second_derivative_by_a_table_is_reproducible(implementation):
    """No kernel serves it, and XLA's own gradient of a lookup would add in no fixed order."""
    arrays, table = inputs(600, 600, dtype=jnp.float16), normal(3, 4, 17)

    def loss(table, reproducible):
        def score_mod(score, batch, head, query, key):
            return score + table[head, jnp.clip(key - query, -8, 8) + 8]

        out = jaxflash.attention(*arrays, score_mod=score_mod, reproducible=reproducible, implementation=implementation)
        return jnp.square(out.astype(jnp.float32)).sum()

    @functools.partial(jax.jit, static_argnums=1)
    def product(table, reproducible):
        return jax.jvp(lambda table: jax.grad(loss)(table, reproducible), (table,), (table,))[1]

    first = product(table, True)
    np.testing.assert_allclose(first, product(table, False), atol=2e-3 * abs(first).max())
    for _ in range(3):
        np.testing.assert_array_equal(product(table, True), first)
