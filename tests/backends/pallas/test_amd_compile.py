"""Compiles the kernels to AMD code objects, with no AMD GPU. `make test-amd` installs Triton and runs this."""

import itertools

import jax
import jax.numpy as jnp
import pytest
import triton_compiler
from contract import steps
from contract.cases import CASES
from contract.running import program, traced_inputs

import jaxflash
from jaxflash.backends import pallas

LDS_KB = {"gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "gfx1201": 64}

pytestmark = pytest.mark.slow

# Batch, tokens, query heads, KV heads, head size, options.
MODELS = {
    "gpt_oss": (1, 8192, 64, 8, 64, {}),
    "gpt_oss_window": (1, 8192, 64, 8, 64, {"local_window_size": (127, 0)}),
    "llama": (2, 8192, 32, 8, 128, {}),
    "gemma": (1, 8192, 16, 8, 256, {}),
}


@pytest.fixture
def compile_all(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # as in XLA

    def compile_function(function, *arguments):
        assert pallas.has_triton(), f"JAX {jax.__version__} lacks Pallas-Triton: see docs/amd.md"
        kernels = triton_compiler.lower(architecture, function, *arguments)
        objects = {name: triton_compiler.compile_for_amd(x, architecture, tmp_path) for name, x in kernels.items()}
        assert objects
        for name, code in objects.items():
            print(f"{architecture} {name}: {code.registers} registers, {code.lds_bytes / 1024:.0f} KiB of LDS")
            assert code.binary.startswith(b"\x7fELF"), name
            assert code.matrix_instructions > 0, name
            assert code.lds_bytes <= 1024 * LDS_KB[architecture], name
        return objects

    return compile_function


@pytest.mark.parametrize(
    ("architecture", "model"),
    [
        *itertools.product(LDS_KB, ["gpt_oss", "llama"]),
        *itertools.product(["gfx942", "gfx950"], ["gpt_oss_window"]),
        *itertools.product(["gfx1100", "gfx1201"], ["gemma"]),
    ],
)
def test_models_compile_without_spills(compile_all, model):
    batch, tokens, heads, kv_heads, size, options = MODELS[model]
    query, key = (jax.ShapeDtypeStruct((batch, tokens, count, size), jnp.bfloat16) for count in (heads, kv_heads))
    sinks = jax.ShapeDtypeStruct((heads,), jnp.float32) if model.startswith("gpt_oss") else None

    def both_passes(d_out, *inputs):
        out, pullback = jax.vjp(
            lambda q, k, v, s: jaxflash.attention(q, k, v, sinks=s, is_causal=True, **options), *inputs
        )
        return out, pullback(d_out)

    objects = compile_all(both_passes, query, query, key, key, sinks)
    spills = {name: (code.spilled_registers, code.scratch_bytes) for name, code in objects.items()}
    assert spills == dict.fromkeys(["jaxflash_forward", "jaxflash_dq", "jaxflash_dkv"], (0, 0))


# Every option, and the calls that take the most LDS.
@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        ("gfx942", "everything"),
        ("gfx942", "bias_shared_by_heads"),
        ("gfx942", "head_256"),
        ("gfx942", "float32_highest"),
        ("gfx942", "float32_head_256"),
        ("gfx942", "paged"),
        ("gfx950", "head_256"),
        ("gfx1100", "everything"),
    ],
)
def test_options_compile_within_lds(compile_all, case):
    call = CASES[case]()
    compile_all(program(call, None), traced_inputs(call))


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])
def test_a_serving_step_compiles_within_lds(compile_all):
    storage = {"layout": "interleaved", "layers": 2, "cache": steps.E4M3, "scales": "token"}
    call = steps.step([(200, 300), (5, 70)], d=128, draft_width=8, local_window_size=99, **storage).call
    compile_all(program(call, None), traced_inputs(call))
