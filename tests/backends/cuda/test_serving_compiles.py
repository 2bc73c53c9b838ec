"""Which kernels the calls of a serving engine get, and that those compile within their registers. No GPU is needed."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxflash.backends import cuda
from jaxflash.backends.cuda import compiler
from jaxflash.core.spec import Operands, Spec

SEQUENCES = 32


def launch_of(architecture=90, batch=1, queries=512, keys=8192, size=128, dtype="bfloat16", cache=None, has="", **spec):
    """`has` names further operands, and "ragged"."""

    def integers(*shape):
        return jax.ShapeDtypeStruct((batch, *shape), jnp.int32)

    key = jax.ShapeDtypeStruct((batch, keys, 8, size), jnp.dtype(cache or dtype))
    arrays = {name: integers(queries) for name in has.split() if name != "ragged"}
    if "ragged" in has:
        arrays |= {"query_starts": integers(SEQUENCES + 1), "token_spans": integers(queries, 2)}
        arrays["offsets"], spec = integers(queries), {"page_size": 16} | spec
    if "page_size" in spec:
        arrays["page_table"] = integers((SEQUENCES if "ragged" in has else 1) * (keys // spec["page_size"]))
    spec = Spec(right=0, **spec)
    operands = Operands(jax.ShapeDtypeStruct((batch, queries, 32, size), jnp.dtype(dtype)), key, key, **arrays)
    return cuda.family(spec, operands, architecture).forward(spec, operands, architecture)


@pytest.mark.parametrize(
    "call, roles",
    [
        (dict(has="ragged"), ["hopper"]),
        (dict(has="ragged", architecture=80), ["long", "short"]),
        (dict(has="ragged", architecture=80, queries=4), ["short"]),
        (dict(page_size=16), ["hopper"]),
        (dict(has="ragged", cache="int8"), ["hopper", "short"]),
        (dict(has="ragged", cache="int8", size=72), ["long", "short"]),
        (dict(cache="float8_e4m3fn", queries=8192), ["hopper"]),
        (dict(queries=64, keys=131072), ["hopper"]),
        (dict(queries=64, keys=131072, architecture=89), ["long"]),
        (dict(queries=1, batch=257, has="key_lengths"), ["short"]),
        (dict(queries=1, batch=256, has="key_lengths"), ["decode"]),
        (dict(queries=8192), ["forward"]),
    ],
    ids=str,
)
def test_the_kernels_suit_the_call(call, roles):
    assert sorted(launch_of(**call).programs.keys() - {"tasks"}) == roles


@pytest.mark.parametrize("tokens, keys", [(SEQUENCES, 64), (512, 128), (8192, 64)])
def test_a_step_that_mixes_decodes_and_a_chunk_gets_long_tiles_of_keys(tokens, keys):
    assert launch_of(has="ragged", queries=tokens).settings["hopper_keys"] == keys


@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize("size", [8, 64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_batch_invariance_fixes_the_family_and_the_tile_of_keys(architecture, size, dtype):
    calls = [dict(queries=1, keys=100), dict(queries=40), dict(has="query_segments key_segments"), dict(left=30)]
    calls += [dict(has="ragged", page_size=page_size) for page_size in (1, 7, 256)]
    found = set()
    for call in calls:
        settings = launch_of(architecture, size=size, dtype=dtype, batch_invariant=True, **call).settings
        for role in ("hopper", "long", "short"):
            if f"{role}_keys" in settings:
                found.add((role == "hopper", settings[f"{role}_keys"], settings[f"{role}_slots"]))
    ((_, _, slots),) = found
    assert slots == 0


def slow(role, **call):
    return pytest.param(role, call, marks=pytest.mark.slow)


ROW_SCALES = "key_row_scales value_row_scales"


@pytest.mark.parametrize(
    "role, call",
    [
        ("tasks", dict(has="ragged")),
        ("hopper", dict(has="ragged")),
        ("short", dict(has=f"ragged {ROW_SCALES}", cache="float8_e4m3fn", architecture=80)),
        slow("hopper", has="ragged", queries=8192),
        slow("hopper", has="ragged", batch_invariant=True, page_size=7),
        slow("hopper", has="query_segments key_segments", batch_invariant=True, size=256),
        slow("hopper", has="ragged draft_mask alibi_slopes", size=64),
        slow("hopper", has="ragged", size=64, keys=2048, dtype="float16"),
        slow("hopper", queries=64, page_size=16, has="key_lengths"),
        slow("hopper", has="ragged", cache="float8_e4m3fn"),
        slow("hopper", has=f"ragged {ROW_SCALES}", cache="int8", size=80),
        slow("hopper", has=f"ragged alibi_slopes {ROW_SCALES}", cache="float8_e5m2", size=256, dtype="float16"),
        slow("decode", queries=1, cache="int8", page_size=16, has="key_lengths"),
        slow("long", has=f"ragged {ROW_SCALES}", cache="float8_e5m2", size=40, dtype="float32", architecture=120),
        slow("long", has="ragged query_positions", batch_invariant=True, architecture=89),
    ],
    ids=str,
)
def test_kernel_stays_in_registers(role, call):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    log = compiler.compile_program(launch_of(**call).programs[role]).log
    assert "warning" not in log and not re.search(r"C75\d\d", log), log
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}, log
