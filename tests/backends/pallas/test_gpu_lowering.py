"""What the backend emits for AMD and NVIDIA GPUs. Lowering needs neither."""

import math

import jax
import jax.numpy as jnp
import pytest
import triton_compiler
from contract import support
from contract.cases import CASES
from contract.running import program, traced_inputs

import jaxflash
from jaxflash.backends.pallas.target import Target, detect

pytestmark = support.needs_pallas_triton

BOTH_PASSES = {"jaxflash_forward", "jaxflash_dq", "jaxflash_dkv"}


def kernels(device, case, implementation="pallas"):
    call = CASES[case]()
    return triton_compiler.lower(device, program(call, implementation), traced_inputs(call))


@pytest.mark.parametrize("device", ["gfx942", "NVIDIA H100"])
def test_all_options_together_lower_to_valid_triton(device):
    found = kernels(device, "everything")
    assert set(found) == BOTH_PASSES | {"jaxflash_dbias"}
    assert all("tt.dot" in triton_compiler.source(kernel) for kernel in found.values())


@pytest.mark.filterwarnings("error")
def test_rocm_picks_these_kernels_with_no_ptx_and_no_warning():
    found = kernels("gfx950", "gpt_oss", implementation=None)
    assert set(found) == BOTH_PASSES
    assert not any("inline_asm" in triton_compiler.source(kernel) for kernel in found.values())


@pytest.mark.parametrize(
    ("case", "expected"), [("only_d_query", "dq"), ("only_d_value_and_d_sinks", "dkv"), ("only_d_bias", "dbias")]
)
def test_unwanted_gradients_launch_no_kernel(case, expected):
    assert set(kernels("gfx942", case)) == {"jaxflash_forward", f"jaxflash_{expected}"}


@pytest.mark.parametrize(
    ("platform", "device", "expected"),
    [
        ("rocm", "gfx942", Target.GFX942),
        ("rocm", "gfx950", Target.GFX950),
        ("rocm", "gfx90a", Target.GFX942),
        ("rocm", "gfx1100", Target.GFX1100),
        ("rocm", "gfx1151", Target.GFX1100),
        ("rocm", "gfx1200", Target.GFX1201),
        ("cuda", "NVIDIA H200", Target.SM90),
        ("cuda", "NVIDIA L4", Target.SM80),
        ("cpu", "cpu", Target.INTERPRETER),
    ],
)
def test_the_device_picks_the_tile_table(platform, device, expected):
    with triton_compiler.abstract_device(device):
        assert detect(platform) is expected


def test_a_mask_of_over_two_billion_entries_gets_64_bit_offsets():
    def attend(x, mask):
        return jaxflash.attention(x, x, x, mask=mask)

    tokens = 2**16
    x, mask = jax.ShapeDtypeStruct((tokens, 1, 64), jnp.bfloat16), jax.ShapeDtypeStruct((tokens, tokens), bool)
    assert "xi64>" in triton_compiler.source(triton_compiler.lower("gfx942", attend, x, mask)["jaxflash_forward"])


@pytest.mark.parametrize("shape", [(70_000, 16, 1, 16), (1, 2**24, 1, 16)], ids=["batch", "tokens"])
def test_no_grid_has_more_rows_than_a_gpu_takes(shape):
    def loss(x, bias):
        return jaxflash.attention(x, x, x, bias).sum()

    x, bias = jax.ShapeDtypeStruct(shape, jnp.bfloat16), jax.ShapeDtypeStruct(shape[1:2], jnp.float32)
    grids = [kernel.grid for kernel in triton_compiler.lower("gfx942", jax.grad(loss, (0, 1)), x, bias).values()]
    assert len(grids) == 4
    assert all(max(grid[1:]) < 2**16 < math.prod(grid) for grid in grids)


def test_64_bit_mode_changes_no_kernel_arithmetic():
    with jax.enable_x64():
        found = kernels("gfx942", "everything")
    assert set(found) == BOTH_PASSES | {"jaxflash_dbias"}
    assert not any("xf64>" in triton_compiler.source(kernel) for kernel in found.values())
