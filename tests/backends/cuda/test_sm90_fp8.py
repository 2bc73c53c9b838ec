"""The forward pass with e4m3 products, against exact attention over the same stored numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import oracle, support

import jaxflash
from jaxflash.backends.cuda import device

E4M3 = jnp.float8_e4m3fn
SIDES = ("query", "key", "value")
pytestmark = pytest.mark.skipif(
    not support.has_nvidia_gpu() or device.architecture() != device.HOPPER, reason="needs an H100 or H200"
)


def draw(queries=200, keys=700, heads=(4, 2), sizes=(128, 128), batch=2):
    rng = np.random.default_rng(0)
    shapes = (queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    return [rng.standard_normal((batch, *shape), np.float32) for shape in shapes]


def quantized(arrays, per="head"):
    arguments = {}
    for side, array in zip(SIDES, arrays, strict=True):
        arguments[side], arguments[f"{side}_scale"] = jaxflash.quantize(array, E4M3, per)
    return arguments


def check(arguments, **options):
    """The error may be 1.5 times that of exact attention whose weights, the largest 256, are rounded to e4m3."""
    assert jaxflash.explain(**arguments, **options).kernel.startswith("sm90_fp8")
    out, lse = jaxflash.attention(**arguments, **options, return_residual=True)
    assert out.dtype == jnp.bfloat16

    true = {
        side: np.asarray(arguments[side], np.float64) * np.asarray(arguments[f"{side}_scale"], np.float64)[..., None]
        for side in SIDES
    }
    exact = oracle.Attention(true | options, oracle.dense_geometry(true | options))
    top = np.maximum(exact.probs.max(-1, keepdims=True), 1e-300) / 256
    rounded = ((exact.probs / top).astype(E4M3).astype(np.float64) * top) @ exact.value

    def error(result):
        return np.sqrt(np.mean((np.asarray(result, np.float64) - exact.out) ** 2))

    assert error(np.asarray(out).swapaxes(-2, -3)) <= 1.5 * error(rounded.astype(jnp.bfloat16))
    return np.asarray(out, np.float64), np.asarray(lse), exact


@pytest.mark.parametrize(
    ("heads", "sizes"),
    [((4, 2), (128, 128)), ((7, 1), (64, 64)), ((2, 2), (72, 72)), ((2, 1), (256, 256)), ((2, 2), (192, 160))],
)
def test_head_sizes(heads, sizes):
    arguments = quantized(draw(heads=heads, sizes=sizes))
    for options in (
        {},
        {"is_causal": True, "query_offset": 500},
        {"local_window_size": (150, 20), "query_offset": 333},
    ):
        _, lse, exact = check(arguments, **options)
        np.testing.assert_allclose(lse, exact.results()["lse"], atol=0.01)


@pytest.mark.parametrize("per", ["tensor", "token"])
def test_scales(per):
    arrays = draw()
    spread = np.exp(np.random.default_rng(1).normal(size=(2, 700, 2, 1))).astype(np.float32)
    check(quantized([arrays[0], arrays[1] * spread**0.3, arrays[2] * spread], per))


@pytest.mark.parametrize("factor", [-1, 0])
def test_scales_that_are_not_positive(factor):
    arguments = quantized(draw())
    arguments["key_scale"] *= np.array([1, factor])
    check(arguments, is_causal=True)


@pytest.mark.memcheck
@pytest.mark.parametrize("per", ["head", "token"])
def test_padding_may_hold_anything(per):
    arguments = quantized(draw(batch=3), per)
    lengths = np.array([130, 0, 700])
    is_padding = (np.arange(700) >= lengths[:, None])[..., None]
    for side in ("key", "value"):
        arguments[side] = jnp.where(is_padding[..., None], jnp.nan, arguments[side]).astype(E4M3)
        if per == "token":
            arguments[f"{side}_scale"] = jnp.where(is_padding, jnp.nan, arguments[f"{side}_scale"])
    out, *_ = check(arguments, key_value_seq_lengths=lengths, query_seq_lengths=np.array([200, 200, 77]))
    assert not out[1].any()


@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 2.0, "sinks": np.arange(4, dtype=np.float32)},
        {"alibi_slopes": np.float32([0.5, 0.1, 0.01, 0]), "is_causal": True},
        {
            "bias": np.random.default_rng(2).standard_normal((1, 4, 200, 700)).astype(jnp.bfloat16),
            "mask": np.random.default_rng(3).random((2, 1, 200, 700)) < 0.5,
        },
        {"segment_ids": (np.arange(200)[None].repeat(2, 0) // 70, np.arange(700)[None].repeat(2, 0) // 250)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    check(quantized(draw()), **options)


def test_dropout_keeps_the_pattern_of_16_bits():
    query, key, _ = draw(keys=128)
    arguments = quantized([query / 8, key, np.broadcast_to(np.eye(128, dtype=np.float32)[:, None], key.shape)])
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)}
    wide = [
        (arguments[side].astype(np.float32) * arguments[f"{side}_scale"][:, None]).astype(jnp.bfloat16)
        for side in SIDES
    ]
    expected = np.asarray(jaxflash.attention(*wide, **options), np.float32)
    np.testing.assert_allclose(np.asarray(jaxflash.attention(**arguments, **options), np.float32), expected, rtol=0.08)


def test_huge_logits_pick_the_largest():
    rng = np.random.default_rng(0)
    _, key, value = draw()
    winners = rng.integers(700, size=200)
    arguments = quantized([np.repeat(key[:, winners], 2, -2), key, value])
    out, *_ = check(arguments, scale=1e9)
    assert np.isfinite(out).all()


@pytest.mark.parametrize("lead", [0, 12], ids=["flat tail", "dominant first key"])
def test_the_last_of_128k_keys_still_count(lead):
    """A lead of 12 puts every other weight below e4m3's range, though together they weigh as much as the first."""
    query, key, value = draw(queries=32, keys=2**17, heads=(1, 1), batch=1)
    query[..., 0], key[..., 0], key[..., 1:] = 4, 0, key[..., 1:] / 4
    key[:, 0] = np.eye(128)[0] * lead * 128**0.5 / 4  # one term, so that the first product has nothing to drop
    out, _, exact = check(quantized([query, key, value + np.linspace(0, 4, 2**17, dtype=np.float32)[:, None, None]]))
    np.testing.assert_allclose(out.swapaxes(-2, -3), exact.out, rtol=0.01, atol=0.01)
