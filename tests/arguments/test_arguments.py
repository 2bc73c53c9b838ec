"""What the public functions accept, what they make of it, and how they refuse the rest."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close, attend, make

import jaxflash
from jaxflash.arguments import canonical, parsing
from jaxflash.core.spec import MAX_OFFSET

ARRAYS = {name: np.asarray(array) for name, array in make(only=()).items()}
QUERY, KEY, VALUE = ARRAYS.values()
PACKED = {"query": QUERY[0], "key": KEY[0], "value": VALUE[0], "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 7, 9]}
PAGED = {
    "query": QUERY,
    "key_pages": KEY,
    "value_pages": VALUE,
    "page_table": [[0], [1]],
    "key_value_seq_lengths": [7, 9],
}
attention = functools.partial(jaxflash.attention, precision="highest")


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def prepared(**options):
    """The description and the operands' shapes of a call under `jit`."""
    specs = []

    def prepare():
        spec, operands = canonical.dense(*parsing.parse(**{**ARRAYS, **options}))
        specs.append(spec)
        return operands

    operands = jax.eval_shape(prepare)
    return specs[0], operands


def check_refusal(function, valid, name, value, error, came):
    with pytest.raises(error, match=rf"^{name} must .* but got .*{re.escape(came)}"):
        function(**{**valid, name: value})


@pytest.mark.parametrize(
    "name, value, error, came",
    [
        ("query", None, TypeError, "None"),
        ("query", "text", TypeError, "text"),
        ("query", [[1.0], [2.0, 3.0]], TypeError, "[[1.0]"),
        ("query", zeros(6, 8), ValueError, "(6, 8)"),
        ("query", zeros(2, 6, 4, 8, dtype=np.int32), TypeError, "int32"),
        ("query", zeros(2, 6, 4, 8, dtype=jnp.float8_e4m3fn), TypeError, "float8_e4m3fn"),
        ("query", zeros(2, 6, 3, 8), ValueError, "3 heads"),
        ("query", zeros(2, 6, 0, 8), ValueError, "(2, 6, 0, 8)"),
        ("query", zeros(2, 6, 4, 0), ValueError, "(2, 6, 4, 0)"),
        ("key", zeros(2, 10, 2, 4), ValueError, "(2, 10, 2, 4)"),
        ("key", zeros(3, 10, 2, 8), ValueError, "(3, 10, 2, 8)"),
        ("key", zeros(10, 2, 8), ValueError, "(10, 2, 8)"),
        ("key", zeros(2, 10, 2, 8, dtype=np.float16), TypeError, "float16"),
        ("value", zeros(2, 9, 2, 8), ValueError, "(2, 9, 2, 8)"),
        ("value", zeros(2, 10, 4, 8), ValueError, "(2, 10, 4, 8)"),
        ("bias", zeros(2, 2, 6, 10), ValueError, "(2, 2, 6, 10)"),
        ("bias", zeros(1, 2, 4, 6, 10), ValueError, "(1, 2, 4, 6, 10)"),
        ("bias", zeros(10, dtype=bool), TypeError, "bool"),
        ("mask", zeros(10), TypeError, "float32"),
        ("mask", zeros(10, 6, dtype=bool), ValueError, "(10, 6)"),
        ("scale", zeros(4), ValueError, "(4,)"),
        ("scale", float("nan"), ValueError, "nan"),
        ("scale", 1e39, ValueError, "1e+39"),
        ("scale", True, TypeError, "bool"),
        ("is_causal", "yes", TypeError, "yes"),
        ("is_causal", jnp.array(True), TypeError, "array"),
        ("query_seq_lengths", [1.0, 2.0], TypeError, "float32"),
        ("query_seq_lengths", [1], ValueError, "(1,)"),
        ("key_value_seq_lengths", [[1, 2]], ValueError, "(1, 2)"),
        ("local_window_size", -1, ValueError, "-1"),
        ("local_window_size", (1, 2, 3), ValueError, "(1, 2, 3)"),
        ("local_window_size", (1.5, 0), TypeError, "1.5"),
        ("implementation", "flash", ValueError, "flash"),
        ("implementation", ["cpu"], ValueError, "cpu"),
        ("return_residual", None, TypeError, "None"),
        ("sinks", zeros(2), ValueError, "(2,)"),
        ("sinks", zeros(4, dtype=np.int32), TypeError, "int32"),
        ("segment_ids", zeros(2, 6, dtype=np.int32), ValueError, "one array"),
        ("segment_ids", (zeros(2, 6), zeros(2, 10)), TypeError, "float32"),
        ("segment_ids", (zeros(2, 6, dtype=np.int32),) * 2, ValueError, "(2, 6)"),
        ("segment_ids", (zeros(2, 6, dtype=np.int32),) * 3, ValueError, "3 items"),
        ("segment_ids", (np.full((2, 6), 2**32), np.full((2, 10), 0)), ValueError, str(2**32)),
        ("align", "left", ValueError, "left"),
        ("query_offset", 1.5, TypeError, "float32"),
        ("query_offset", None, TypeError, "None"),
        ("query_offset", [1, 2, 3], ValueError, "(3,)"),
        ("softcap", 0, ValueError, "0"),
        ("softcap", np.float16(0), ValueError, "0"),
        ("softcap", np.float16("inf"), ValueError, "inf"),
        ("softcap", 10**400, ValueError, "1000"),
        ("scale", np.float16("inf"), ValueError, "inf"),
        ("segment_ids", (zeros(3, 6, dtype=np.int32), zeros(10, dtype=np.int32)), ValueError, "(3, 6)"),
        ("softcap", float("inf"), ValueError, "inf"),
        ("softcap", jnp.array(30.0), TypeError, "array"),
        ("alibi_slopes", zeros(3, 4), ValueError, "(3, 4)"),
        ("dropout_rate", 1.0, ValueError, "1.0"),
        ("dropout_rate", -0.1, ValueError, "-0.1"),
        ("dropout_rate", float("nan"), ValueError, "nan"),
        ("dropout_rate", 10**400, ValueError, "1000"),
        ("dropout_rate", "0.1", TypeError, "0.1"),
        ("dropout_rng", 0, TypeError, "int32"),
        ("dropout_rng", zeros(3, dtype=np.uint32), TypeError, "(3,)"),
        ("dropout_rng", zeros(3, 2, dtype=np.uint32), ValueError, "(3,)"),
        ("precision", "exact", ValueError, "exact"),
        ("reproducible", 1, TypeError, "1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_attention_names_the_bad_argument(name, value, error, came):
    check_refusal(jaxflash.attention, ARRAYS, name, value, error, came)
    check_refusal(jaxflash.explain, ARRAYS, name, value, error, came)


@pytest.mark.parametrize(
    "function, valid, name, value, error, came",
    [
        (jaxflash.attention, {**ARRAYS, "dropout_rate": 0.1}, "dropout_rng", None, ValueError, "None"),
        (jaxflash.attention_varlen, PACKED, "query", QUERY, ValueError, "(2, 6, 4, 8)"),
        (jaxflash.attention_varlen, PACKED, "cu_seqlens_q", [0.0, 2.0, 6.0], TypeError, "float32"),
        (jaxflash.attention_varlen, PACKED, "cu_seqlens_q", [[0, 2, 6]], ValueError, "(1, 3)"),
        (jaxflash.attention_varlen, PACKED, "cu_seqlens_q", zeros(0, dtype=np.int32), ValueError, "(0,)"),
        (jaxflash.attention_varlen, PACKED, "cu_seqlens_k", [0, 9], ValueError, "(2,)"),
        (jaxflash.attention_varlen, PACKED, "cu_seqlens_k", None, ValueError, "None"),
        (jaxflash.paged_attention, PAGED, "key_pages", KEY[0], ValueError, "(10, 2, 8)"),
        (jaxflash.paged_attention, PAGED, "value_pages", VALUE[:1], ValueError, "(1, 10, 2, 8)"),
        (jaxflash.paged_attention, PAGED, "page_table", [[0.0], [1.0]], TypeError, "float32"),
        (jaxflash.paged_attention, PAGED, "page_table", [0, 1], ValueError, "(2,)"),
        (jaxflash.paged_attention, PAGED, "key_value_seq_lengths", None, TypeError, "None"),
        (jaxflash.paged_attention, {**PAGED, "value_pages": VALUE[:0]}, "key_pages", KEY[:0], ValueError, "(0, 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_functions_name_the_bad_argument(function, valid, name, value, error, came):
    check_refusal(function, valid, name, value, error, came)


def test_explain_names_an_unknown_option():
    with pytest.raises(TypeError, match=r"attention.* 'causal'"):
        jaxflash.explain(**ARRAYS, causal=True)


@pytest.mark.parametrize(
    "parts, error, message",
    [
        ((), TypeError, "at least one pair"),
        ((QUERY, QUERY[..., 0]), TypeError, "part 0 of merge must be a pair"),
        (((QUERY, QUERY[..., 0]), (KEY, KEY[..., 0])), ValueError, "out of part 1"),
        (((QUERY, QUERY),), ValueError, "L of part 0"),
    ],
)
def test_merge_names_the_bad_part(parts, error, message):
    with pytest.raises(error, match=message):
        jaxflash.merge(*parts)


@pytest.mark.parametrize(
    "shape, unit", [((1, 2**28 + 1, 1, 1), "tokens"), ((1, 1, 2**16, 1), "heads"), ((2**11, 2**10, 2**10, 1), "rows")]
)
def test_limits_are_refused_while_tracing(shape, unit):
    array = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    for function in (jaxflash.attention, jax.vmap(jaxflash.attention)):
        with pytest.raises(ValueError, match=rf"query may have at most \d+ {unit}"):
            jax.eval_shape(function, array, array, array)


def test_symbolic_sizes_are_refused_by_name():
    array = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, t, 2, 8"), jnp.float32)
    with pytest.raises(TypeError, match="query must have a fixed"):
        jax.eval_shape(jaxflash.attention, array, array, array)


def test_what_cannot_be_differentiated_raises():
    with pytest.raises(TypeError, match="alibi_slopes cannot be differentiated"):
        jax.grad(lambda slopes: jaxflash.attention(**ARRAYS, alibi_slopes=slopes).sum())(zeros(4))
    with pytest.raises(TypeError, match="paged_attention is forward only"):
        jax.grad(lambda query: jaxflash.paged_attention(**{**PAGED, "query": query}).sum())(QUERY)


@pytest.mark.parametrize("batched", [True, False])
def test_it_is_a_drop_in(batched):
    arrays = [array if batched else array[0] for array in ARRAYS.values()]
    options = {
        "bias": np.linspace(-1, 1, 60, dtype=np.float32).reshape(1, 1, 6, 10),
        "mask": np.arange(10) != 1,
        "scale": 0.5,
        "is_causal": True,
        "local_window_size": (3, 0),
        "key_value_seq_lengths": np.array([9, 4][: 1 + batched], np.int32),
    }
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda: jax.nn.dot_product_attention(*arrays, **options))()
        assert_close(jaxflash.attention(*arrays, **options), expected)


@pytest.mark.parametrize("batch, queries, keys", [(0, 6, 10), (2, 0, 10), (2, 6, 0), (2, 0, 0)])
@pytest.mark.filterwarnings("error::jaxflash.FallbackWarning")
def test_empty_arrays(batch, queries, keys):
    inputs = QUERY[:batch, :queries], KEY[:batch, :keys], VALUE[:batch, :keys], np.arange(4, dtype=np.float32)

    @jax.jit
    def run(*inputs):
        results, pull_back = jax.vjp(lambda *x: attention(*x[:3], sinks=x[3], return_residual=True), *inputs)
        return results, pull_back(jax.tree.map(jnp.ones_like, results))

    results = np.zeros_like(inputs[0]), np.broadcast_to(inputs[3], (batch, queries, 4))
    assert_close(run(*inputs), (results, (*map(np.zeros_like, inputs[:3]), np.full(4, batch * queries, np.float32))))


def test_no_sequences_and_no_pages():
    assert not jaxflash.attention_varlen(**{**PACKED, "cu_seqlens_q": [0], "cu_seqlens_k": [0]}).any()
    assert not jaxflash.paged_attention(**{**PAGED, "page_table": zeros(2, 0, dtype=np.int32)}).any()


def test_a_float16_scale_of_zero_is_zero():
    assert_close(attention(**ARRAYS, scale=np.float16(0)), attention(0 * QUERY, KEY, VALUE))


@pytest.mark.parametrize("softcap", [1e36, np.finfo(np.float32).max])
def test_a_huge_softcap_changes_nothing(softcap):
    np.testing.assert_array_equal(attention(**ARRAYS, softcap=softcap), attention(**ARRAYS))


def test_segment_ids_broadcast_over_the_batch():
    ids = np.arange(6) // 3, np.arange(10)[None] // 4
    whole = tuple(np.broadcast_to(side, (2, side.shape[-1])) for side in ids)
    np.testing.assert_array_equal(attention(**ARRAYS, segment_ids=ids), attention(**ARRAYS, segment_ids=whole))


@pytest.mark.parametrize("integer", [int, np.int64])
def test_eager_steps_with_a_new_offset_compile_nothing(integer, caplog):
    def step(offset):
        return attention(QUERY[:, :1], KEY, VALUE, is_causal=True, query_offset=offset)

    step(integer(1))
    with jax.log_compiles():
        steps = [step(integer(offset)) for offset in range(2, 8)]
    assert "Compiling" not in caplog.text
    assert_close(steps[0], jax.jit(lambda: step(2))())


def test_static_positions_stay_static():
    spec, call = prepared(is_causal=True, local_window_size=(2**30, 5), align="bottom_right", query_offset=-1)
    assert (spec.left, spec.right, spec.offset, call.offsets) == (None, 0, 3, None)
    assert prepared(is_causal=True, query_offset=-(10**30))[0].offset == -MAX_OFFSET
    assert prepared(query_offset=[1, 2])[1].offsets is None


@pytest.mark.parametrize(
    "precision, default, expected",
    [
        (None, None, False),
        (None, "float32", True),
        (None, "tensorfloat32", False),
        ("default", "highest", False),
        ("highest", None, True),
        (jax.lax.Precision.HIGHEST, None, True),
        (jax.lax.Precision.HIGH, None, False),
        (("default", "highest"), None, True),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, None, True),
    ],
)
def test_precision(precision, default, expected):
    with jax.default_matmul_precision(default):
        assert prepared(precision=precision)[0].highest_precision is expected


@pytest.mark.parametrize("scale", [0, -0.5])
def test_scale_of_any_sign(scale):
    assert_close(attention(**ARRAYS, scale=scale), attention(QUERY * np.float32(scale), KEY, VALUE, scale=1))


@pytest.mark.parametrize("x64", [False, True])
def test_wide_integers_are_clamped_and_not_wrapped(x64):
    options = {"is_causal": True, "align": "bottom_right"}
    expected = attention(**ARRAYS, key_value_seq_lengths=[10, 0], query_offset=[99, 0], **options)
    with jax.enable_x64(x64):
        convert = jnp.asarray if x64 else np.asarray
        lengths, offsets = convert([2**32 + 1, -(2**32) + 5]), convert(np.array([2**32 - 1, 0], np.uint32))
        assert_close(attention(**ARRAYS, key_value_seq_lengths=lengths, query_offset=offsets, **options), expected)


def test_64_bit_segment_ids_do_not_collide():
    ids = (np.arange(12).reshape(2, 6) % 4 - 1, np.arange(20).reshape(2, 10) % 3 - 1)
    expected = attention(**ARRAYS, segment_ids=ids)
    with jax.enable_x64():
        assert_close(attention(**ARRAYS, segment_ids=tuple(jnp.asarray(side << 32) for side in ids)), expected)


@pytest.mark.parametrize("wild, tame", [([-5, 4, 2, 2**31 - 1], [0, 4, 4, 6]), ([9, 1, 0, 3], [6, 6, 6, 6])])
def test_cu_seqlens_are_made_monotone(wild, tame):
    def run(ends):
        return jaxflash.attention_varlen(QUERY[0], KEY[0, :6], VALUE[0, :6], jnp.array(ends), is_causal=True)

    np.testing.assert_array_equal(run(wild), run(tame))


def test_many_packed_sequences_get_the_same_ids_as_few():
    padded = {name: PACKED[name] + PACKED[name][-1:] * 200 for name in ("cu_seqlens_q", "cu_seqlens_k")}
    options = {"is_causal": True, "align": "bottom_right"}
    assert_close(*(jaxflash.attention_varlen(**call, **options) for call in (PACKED, {**PACKED, **padded})))


def test_old_and_new_keys_give_the_same_dropout():
    old, new = (attention(**ARRAYS, dropout_rate=0.5, dropout_rng=f(1)) for f in (jax.random.PRNGKey, jax.random.key))
    np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("name", [None, "reference"])
def test_strict_promotion_rules(name):
    arrays = make(only=("bias", "sinks", "scale", "dropout_rng", "query_offset"))
    arrays.update({argument: arrays[argument].astype(jnp.bfloat16) for argument in (*ARRAYS, "sinks")})
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = jax.jit(lambda arrays: jaxflash.merge(attend(arrays, name), attend(arrays, name))).lower(arrays)
    assert [result.dtype for result in results.out_info] == [jnp.bfloat16, jnp.float32]
