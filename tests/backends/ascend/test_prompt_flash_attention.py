"""`jaxflash.ascend.prompt_flash_attention` gives what the operator's page describes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.calls import BF16, FP16, normal

from jaxflash.ascend import prompt_flash_attention

pytestmark = pytest.mark.parametrize("implementation", ["ascend"], indirect=True)

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, SIZE = 2, 5, 8, 4, 2, 32
AHEAD = np.arange(KEYS) - np.arange(QUERIES)[:, None]  # of each key, from each query
SURPLUS = KEYS - QUERIES


def inputs(dtype=FP16, queries=(BATCH, QUERIES, HEADS, SIZE), keys=(BATCH, KEYS, KV_HEADS, SIZE)):
    rng = np.random.default_rng(0)
    if dtype == np.int8:
        return [rng.integers(-100, 100, shape, np.int8) for shape in (queries, keys, keys)]
    return [normal(rng, shape, dtype) for shape in (queries, keys, keys)]


def expected(query, key, value, visible=True, shift=0, scale=None, weights=lambda exact: exact):
    """Attention over BSND arrays, in float64."""
    group = query.shape[2] // key.shape[2]
    key, value = (np.repeat(array.astype(float), group, 2) for array in (key, value))
    scores = np.einsum("btnd,bsnd->bnts", query.astype(float), key) * (scale or query.shape[-1] ** -0.5) + shift
    terms = np.exp(scores) * visible
    return np.einsum("bnts,bsnd->btnd", weights(terms / np.maximum(terms.sum(-1, keepdims=True), 1e-300)), value)


def assert_rounds(got, exact, dtype=FP16):
    assert got.dtype == dtype
    if dtype == np.int8:
        np.testing.assert_allclose(np.asarray(got, float), exact.clip(-128, 127), atol=0.501)
    else:
        np.testing.assert_allclose(np.asarray(got, float), exact, rtol=float(jnp.finfo(dtype).eps), atol=1e-5)


def _to_bnsd(array):
    return array.swapaxes(1, 2)


def _to_bsh(array):
    return array.reshape(*array.shape[:2], -1)


@pytest.mark.parametrize(
    ("layout", "arrange", "arrange_output"),
    [
        ("BSND", np.asarray, np.asarray),
        ("BNSD", _to_bnsd, _to_bnsd),
        ("BNSD_BSND", _to_bnsd, np.asarray),
        ("BSH", _to_bsh, _to_bsh),
    ],
)
def test_layouts(implementation, layout, arrange, arrange_output):
    arrays = inputs(BF16)
    out = prompt_flash_attention(*map(arrange, arrays), input_layout=layout, num_heads=HEADS, scale=0.3)
    assert_rounds(out, arrange_output(expected(*arrays, scale=0.3)), BF16)


@pytest.mark.parametrize(("sparse_mode", "as_lengths"), [(0, list), (3, np.array)])
def test_packed_layout(implementation, sparse_mode, as_lengths):
    query, key, value = inputs(BF16, (5, 8, 192), (9, 8, 192))
    value = value[..., :128]
    totals = {"actual_seq_lengths": as_lengths([2, 5]), "actual_seq_lengths_kv": as_lengths([5, 9])}
    out = prompt_flash_attention(query, key, value, input_layout="TND", sparse_mode=sparse_mode, **totals)
    for rows, columns in ((slice(0, 2), slice(0, 5)), (slice(2, 5), slice(5, 9))):
        queries, keys = len(query[rows]), len(key[columns])
        visible = np.tri(queries, keys, keys - queries) if sparse_mode else True
        exact = expected(query[None, rows], key[None, columns], value[None, columns], visible)
        assert_rounds(np.asarray(out)[rows], exact[0], BF16)


HIDDEN = np.random.default_rng(1).random((BATCH, 1, QUERIES, KEYS)) < 0.3 * (np.abs(AHEAD) > 0)
EMPTY_ROW = np.broadcast_to(np.arange(QUERIES)[:, None] == 2, AHEAD.shape)


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"pre_tokens": 0, "next_tokens": 0}, True),
        ({"atten_mask": HIDDEN, "pre_tokens": 1, "next_tokens": 2}, ~HIDDEN & (AHEAD >= -1) & (AHEAD <= 2)),
        ({"atten_mask": HIDDEN[:, 0].astype(np.int8), "sparse_mode": 1, "next_tokens": 0}, ~HIDDEN),
        ({"atten_mask": np.pad(HIDDEN[0, 0], (0, 24), constant_values=1).astype(np.uint8)}, ~HIDDEN[0]),
        ({"atten_mask": EMPTY_ROW, "inner_precise": 2}, ~EMPTY_ROW),
        ({"atten_mask": EMPTY_ROW, "inner_precise": 3}, ~EMPTY_ROW),
        ({"sparse_mode": 2, "inner_precise": 1}, AHEAD <= 0),
        ({"sparse_mode": 3, "atten_mask": ~np.tri(2048, dtype=bool)}, AHEAD <= SURPLUS),
        ({"sparse_mode": 4, "pre_tokens": 2, "next_tokens": -1}, (AHEAD >= SURPLUS - 2) & (AHEAD <= SURPLUS - 1)),
    ],
)
def test_sparse_modes(implementation, options, visible):
    assert_rounds(prompt_flash_attention(*inputs(), **options), expected(*inputs(), visible))


def test_pse_shift_may_be_padded(implementation):
    shift = normal(np.random.default_rng(2), (1, HEADS, QUERIES + 1, 16), FP16)
    exact = expected(*inputs(), shift=shift[..., :QUERIES, :KEYS])
    assert_rounds(prompt_flash_attention(*inputs(), pse_shift=shift), exact)


@pytest.mark.parametrize("as_lengths", [tuple, np.array])
def test_actual_lengths(implementation, as_lengths):
    lengths = {"actual_seq_lengths": as_lengths([3]), "actual_seq_lengths_kv": as_lengths([8, 4, 99])}
    out = prompt_flash_attention(*inputs(), sparse_mode=3, **lengths)
    visible = np.array([8 - 3, 4 - 3]).reshape(-1, 1, 1, 1) >= AHEAD
    assert_rounds(np.asarray(out)[:, :3], expected(*inputs(), visible)[:, :3])


@pytest.mark.parametrize("length", [9, -1, 2**32 + 3])
def test_traced_lengths_are_checked_before_the_operator_is_called(implementation, ascend_stand_in, length):
    with ascend_stand_in.counting() as counted, pytest.raises(Exception, match="kv must lie between 0 and 8"):
        prompt_flash_attention(*inputs(), actual_seq_lengths_kv=np.array([2, length])).block_until_ready()
    assert not counted["aclnnPromptFlashAttentionV3GetWorkspaceSize"]


FROM_INT8 = {"deq_scale1": 2.0**-12, "quant_scale1": 127.0, "deq_scale2": 2.0**-13}
PER_CHANNEL = np.linspace(20, 90, HEADS * SIZE, dtype=np.float32).reshape(HEADS, SIZE)


def _expected_from_int8():
    scale = SIZE**-0.5 * FROM_INT8["deq_scale1"]
    return expected(*inputs(np.int8), scale=scale, weights=lambda exact: np.rint(exact * 127)) * FROM_INT8["deq_scale2"]


def test_int8_to_float16(implementation):
    assert_rounds(prompt_flash_attention(*inputs(np.int8), **FROM_INT8), _expected_from_int8())


def test_int8_to_int8_with_a_uint64_factor(implementation):
    packed = np.array([FROM_INT8["deq_scale1"]], np.float32).view(np.uint32).astype(np.uint64)
    with jax.enable_x64(True):
        out = prompt_flash_attention(*inputs(np.int8), **FROM_INT8 | {"deq_scale1": packed}, quant_scale2=50.0)
    assert_rounds(out, 50 * _expected_from_int8(), np.int8)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [(FP16, 100.0, -7.0), (FP16, PER_CHANNEL, PER_CHANNEL / 9), (BF16, PER_CHANNEL.astype(BF16), None)],
)
def test_float_to_int8(implementation, dtype, scale, offset):
    out = prompt_flash_attention(*inputs(dtype), quant_scale2=scale, quant_offset2=offset)
    assert_rounds(out, expected(*inputs(dtype)) * np.asarray(scale, float) + (0 if offset is None else offset), np.int8)


def test_inference_cards_zero_the_rows_that_see_no_key(implementation, ascend_stand_in):
    arrays = inputs(queries=(2, 128, 2, 16), keys=(2, 128, 2, 16))
    visible = np.random.default_rng(0).random((128, 128)) < 0.02
    options = {"atten_mask": ~visible, "next_tokens": 0, "actual_seq_lengths_kv": [128, 40], "inner_precise": 2}
    with ascend_stand_in.chip("Ascend310P3"):
        out = prompt_flash_attention(*map(_to_bnsd, arrays), input_layout="BNSD", **options)
    within = np.arange(128) < np.array([128, 40])[:, None, None, None]
    assert_rounds(_to_bnsd(out), expected(*arrays, np.tril(visible) & within))


def test_empty_arrays(implementation):
    query, key, value = inputs()
    assert prompt_flash_attention(query[:, :0], key, value).shape == (BATCH, 0, HEADS, SIZE)
    assert_rounds(prompt_flash_attention(query, key[:, :0], value[:, :0]), np.zeros(query.shape))


def test_vmap(implementation):
    query, key, value = inputs()
    out = jax.vmap(lambda query: prompt_flash_attention(query, key, value))(np.stack([query, -query]))
    assert_rounds(out, np.stack([expected(query, key, value), expected(-query, key, value)]))


def test_it_has_no_gradient(implementation):
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda *arrays: prompt_flash_attention(*arrays).sum())(*inputs())


def test_it_is_never_emitted_for_another_platform(implementation):
    with pytest.raises(ValueError, match="runs on the platform cpu or jaxflash_ascend, not on tpu"):
        jax.jit(prompt_flash_attention).trace(*inputs()).lower(lowering_platforms=("tpu",))
