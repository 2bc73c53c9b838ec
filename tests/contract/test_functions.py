"""`score_mod` and `mask_mod` on every backend. Shapes cross the tiles of the backend under test."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from contract import support
from contract.functions import assert_close, check, inputs, normal, packed_calls, plain, results
from jaxflash import masks, scores

BF16, FP16 = jnp.bfloat16, jnp.float16
REFUSING = {"ascend", "tpu"}
slow = pytest.mark.slow


@pytest.fixture
def tokens(implementation):
    """How many to use. It also checks that a backend which does not serve the functions says so."""
    if implementation in REFUSING:
        with pytest.raises((ValueError, NotImplementedError), match="mask_mod"):
            jaxflash.attention(*inputs(8, 8, dtype=BF16), mask_mod=masks.chunks(4), implementation=implementation)
        pytest.skip("refuses the functions")
    return 600 if support.runs_on_gpu(implementation) else 72 if support.is_emulated(implementation) else 200


def _learned_alibi(n):
    return lambda slopes: {"score_mod": lambda s, b, h, q, k: s + slopes[h] * (k - q), "is_causal": True}, [
        np.float32([0.5, 0.1, 0.02, 0.004])
    ]


def _t5(n):
    return lambda table: {"score_mod": scores.t5_buckets(table, max_distance=40)}, [normal(3, 16, 4)]


def _gates_of_each_token(n):
    def make(rows, columns, temperature):
        return {"score_mod": lambda s, b, h, q, k: s * jax.nn.sigmoid(rows[b, q, h]) * temperature + columns[k] ** 2}

    return make, [normal(3, 2, n, 4), normal(4, n), np.float32(1.3)]


def _table_of_pairs(n):
    def make(table, kinds):
        return {"score_mod": lambda s, b, h, q, k: jax.nn.gelu(s + table[kinds[b, q], kinds[b, k], h])}

    return make, [normal(3, 5, 5, 4), np.random.default_rng(0).integers(0, 5, (2, n), np.int32)]


def _hidden_by_the_score(n):
    def score_mod(s, b, h, q, k):
        return jnp.where((q % 7 == 3) | ((q + k) % 3 == 0), -jnp.inf, 4 * jnp.tanh(s / 4))

    return lambda: {"score_mod": score_mod}, []


def _prefix(n):
    return lambda lengths: {"mask_mod": masks.prefix_lm(lengths)}, [np.int32([n // 2, 3])]


def _chosen_blocks(n):
    chosen = np.random.default_rng(0).random((2, 4, 5, 3)) < 0.4
    return lambda chosen: {"mask_mod": masks.blocks(chosen, (-(-n // 5), -(-n // 3)))}, [chosen]


def _spans(n):
    ids = np.where(np.arange(n) % (n // 2) < n // 3, np.arange(n) // (n // 2), -1).astype(np.int32)
    return lambda ids: {"mask_mod": masks.bidirectional_spans(ids), "local_window_size": n // 2}, [ids]


def _more_arrays_than_a_kernel_takes(n):
    """So they are joined, and an index that strays from one must not read the next."""

    def make(table, *marks):
        def score_mod(s, b, h, q, k):
            return s + table[h, marks[0][0, k] + 1] + table[0, q % 5] * marks[1][b, k - q]

        def mask_mod(b, h, q, k):
            stray = (one[0].at[q + k - n // 2].get(mode="clip", wrap_negative_indices=False) for one in marks)
            return masks.bidirectional_spans(marks[0])(b, h, q, k) & (sum(stray) != 3) | (k == marks[2][h % 2, 0] + 1)

        return {"score_mod": score_mod, "mask_mod": mask_mod}

    return make, [normal(3, 4, 5), *np.sort(np.random.default_rng(0).integers(-1, 3, (3, 2, n), np.int32))]


def _with_every_option(n):
    rng = np.random.default_rng(0)
    options = {
        "bias": np.where(rng.random((1, 4, n, n)) < 0.1, -np.inf, normal(5, 1, 4, n, n)).astype(np.float32),
        "mask": rng.random((2, 1, n, n)) < 0.9,
        "softcap": 3.0,
        "alibi_slopes": np.float32([0.1, 0.05, 0.02, 0.01]),
        "segment_ids": np.int32([np.arange(n) // (n // 2 + 1)] * 2),
        "key_value_seq_lengths": np.int32([n, n - 9]),
    }

    def make(table, offsets, scale):
        def score_mod(s, b, h, q, k):
            return jnp.tanh(s) * 3 + table[h, jnp.clip(k - q, -8, 8) + 8]

        functions = {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: (q + h) % 5 != k % 3}
        return options | functions | {"query_offset": offsets, "scale": scale}

    # The scale's gradient is one sum of both signs. At this scale it does not happen to cancel, for any `n` in use.
    return make, [normal(3, 4, 17), np.int32([5, -3]), np.float32(0.15)]


def _case(case, dtype, size, *marks):
    name = f"{case.__name__.strip('_')}-{np.dtype(dtype).name}-{size}"
    return pytest.param(case, dtype, size, id=name, marks=marks)


@pytest.mark.parametrize(
    ("case", "dtype", "size"),
    [
        _case(_t5, BF16, 64, pytest.mark.essential, pytest.mark.memcheck),
        _case(_t5, np.float32, 32, slow),
        _case(_learned_alibi, FP16, 128, slow),
        _case(_gates_of_each_token, np.float32, 32),
        _case(_gates_of_each_token, BF16, 128, slow),
        _case(_table_of_pairs, BF16, 64, slow),
        _case(_hidden_by_the_score, BF16, 256, slow),
        _case(_prefix, BF16, 128),
        _case(_chosen_blocks, BF16, 64, pytest.mark.memcheck),
        _case(_chosen_blocks, np.float32, 32, slow),
        _case(_spans, FP16, 256, slow),
        _case(_more_arrays_than_a_kernel_takes, BF16, 64),
        _case(_more_arrays_than_a_kernel_takes, np.float32, 32, slow),
        _case(_with_every_option, np.float32, 32),
        _case(_with_every_option, BF16, 64, slow),
    ],
)
def test_functions(implementation, tokens, case, dtype, size):
    make, tables = case(tokens)
    check(implementation, make, inputs(tokens, tokens, size=size, dtype=dtype), *tables)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(BF16, marks=slow)])
def test_a_hidden_pair_may_be_nan(implementation, tokens, dtype):
    def make(is_safe, outer, inner):
        def score_mod(s, b, h, q, k):
            distance = abs(q - k) if is_safe else q - k
            return s * jnp.sqrt(1 + distance * inner[0]) / 8 - outer[h] * jnp.log1p(inner[1] * distance)

        return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: k <= q}

    arrays, tables = inputs(tokens, tokens, dtype=dtype), (np.float32([0.1, 0.2, 0.3, 0.4]), np.float32([0.25, 0.5]))
    attend = functools.partial(jaxflash.attention, implementation=implementation)
    got = results(attend, functools.partial(make, False), arrays, tables)
    assert_close(got, results(plain, functools.partial(make, True), arrays, tables), dtype)


@pytest.mark.parametrize("reproducible", [pytest.param(False, marks=slow), True])
def test_gradients_of_every_pattern_of_index(implementation, tokens, reproducible):
    if support.runs_on_gpu(implementation):
        tokens = 1100  # where Hopper sums them in either of its kernels

    def make(number, of_head, of_query, of_key, of_diagonal, of_pair):
        def score_mod(s, b, h, q, k):
            bias = number * (k % 2) + of_head[b, h] * (k % 3) + of_query[h, q] * (k % 5) + of_key[b, k]
            return s + (bias + of_diagonal[k - q + tokens] + of_pair[q // 50 % 3, k % 7]) / 4

        return {"score_mod": score_mod, "is_causal": True, "query_offset": 11}

    shapes = (), (2, 4), (4, tokens + 11), (2, tokens + 7), (2 * tokens + 7,), (3, 7)
    arrays, tables = inputs(tokens, tokens + 7, dtype=FP16), [normal(3, *shape) for shape in shapes]
    attend = functools.partial(jaxflash.attention, implementation=implementation, reproducible=reproducible)
    got = results(attend, make, arrays, tables)
    assert_close(got, results(plain, make, arrays, tables), FP16)
    if reproducible and support.runs_on_gpu(implementation):
        np.testing.assert_equal(results(attend, make, arrays, tables), got)


def test_lookups_that_many_tokens_share_are_reproducible(implementation, tokens):
    """XLA makes these before the kernel."""

    def make(table, kinds, by_kind):
        t5 = scores.t5_buckets(table, max_distance=40)

        def score_mod(s, b, h, q, k):
            filled = jnp.tanh(by_kind[h // 3]).at[kinds[b, k]].get(mode="fill", fill_value=0.5)
            return t5(s, b, h, q, k) + by_kind[1, kinds[b, q] % 5] * filled

        return {"score_mod": score_mod, "query_offset": np.int32([0, 5, -7])}

    kinds = np.random.default_rng(0).integers(0, 7, (3, tokens), np.int32)
    arrays, tables = inputs(tokens, tokens, (3,), dtype=FP16), [normal(3, 16, 4), kinds, normal(4, 2, 5)]
    attend = functools.partial(jaxflash.attention, implementation=implementation, reproducible=True)
    got = results(attend, make, arrays, tables)
    assert_close(got, results(plain, make, arrays, tables), FP16)
    if support.runs_on_gpu(implementation):
        np.testing.assert_equal(results(attend, make, arrays, tables), got)


@slow
@pytest.mark.parametrize("shape", [(70, 9000), (9000, 70)], ids=["keys", "queries"])
def test_a_mask_that_shows_a_short_part_of_a_long_side(implementation, tokens, shape):
    if support.is_emulated(implementation):
        pytest.skip("too long to emulate")

    def mask_mod(b, h, q, k):
        short, long = (q, k) if shape[0] < shape[1] else (k, q)
        return (abs(long - 4000 * b - 3 * short) < 150) & (short % 64 > 2)

    check(implementation, lambda: {"mask_mod": mask_mod}, inputs(*shape, heads=2, kv_heads=1, dtype=BF16))


def _positional(table):
    return {
        "score_mod": lambda s, b, h, q, k: s + table[h, jnp.clip(q - k, -9, 9)] + jnp.sin(q * 0.1 + b) * (k % 4),
        "mask_mod": lambda b, h, q, k: (k < 3 + b) | (q // 16 == k // 16) | (table[0, k % 19] > 1),
    }


@pytest.mark.parametrize("align", [pytest.param("top_left", marks=slow), "bottom_right"])
def test_positions_count_within_a_packed_sequence(implementation, tokens, align):
    bounds = np.int32([[0, 20, 20, tokens - 30, tokens], [0, 31, 33, tokens - 10, tokens + 9]])
    arrays = inputs(tokens, tokens + 9, (), dtype=BF16)
    check(implementation, _positional, arrays, normal(3, 4, 19), **packed_calls(*bounds, align))


@pytest.mark.parametrize("queries", [1, pytest.param(3, marks=slow), pytest.param(40, marks=slow)])
def test_decoding_from_pages(implementation, tokens, queries):
    lengths, table = np.int32([tokens - 1, 45]), np.arange(tokens // 4, dtype=np.int32)[::-1].reshape(2, -1)

    def paged(query, key, value, **options):
        pools = (array.reshape(-1, 8, *array.shape[2:])[::-1] for array in (key, value))
        return jaxflash.paged_attention(query, *pools, table, lengths, **options)

    oracle = functools.partial(plain, is_causal=True, key_value_seq_lengths=lengths, query_offset=lengths - queries)
    arrays = inputs(queries, tokens, dtype=BF16)
    check(implementation, _positional, arrays, normal(3, 4, 19), attend=paged, oracle=oracle, differentiate=False)


@slow
def test_vmap_maps_what_the_functions_close_over(implementation, tokens):
    def mapped(attend, query, key, value, tables, shared, **options):
        def one(query, table):
            functions = {
                "score_mod": lambda s, b, h, q, k: s + table[b, (q - k) % 7] * shared[h],
                "mask_mod": lambda b, h, q, k: table[b, k % 7] < 1,
            }
            return attend(query, key, value, **functions, **options)

        return jax.vmap(one)(jnp.stack([query, -query, query / 2]), tables)

    check(
        implementation,
        lambda tables, shared: {"tables": tables, "shared": shared},
        inputs(tokens, tokens),
        normal(3, 3, 2, 7),
        normal(4, 4),
        attend=functools.partial(mapped, jaxflash.attention),
        oracle=functools.partial(mapped, plain),
    )
