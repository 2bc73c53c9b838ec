"""Compiles the Pallas kernels of a JAX function for a GPU that is not there, with the `triton` package.

XLA bundles its own Triton, so the results are a proxy for what XLA would produce.
"""

import re
from typing import NamedTuple

import jax
from jax.extend.mlir import ir


class Kernel(NamedTuple):
    name: str
    bytecode: bytes
    warps: int
    stages: int
    grid: tuple[int, int, int]


class CodeObject(NamedTuple):
    binary: bytes
    matrix_instructions: int
    registers: int
    spilled_registers: int
    scratch_bytes: int
    lds_bytes: int


def abstract_device(name):
    """A context in which JAX lowers as if for the named GPU."""
    device = jax.sharding.AbstractDevice(name, None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lower(device, function, *arguments):
    """The Triton kernels in `function`, by name, when it is lowered for the named device."""
    platform = "rocm" if device.startswith("gfx") else "cuda"
    with abstract_device(device):
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    kernels = {}

    def collect(operation):
        if operation.name == "stablehlo.custom_call" and "triton" in operation.attributes["call_target_name"].value:
            config = operation.attributes["mhlo.backend_config"]
            name = config["name"].value
            grid = tuple(config[f"grid_{axis}"].value for axis in "xyz")
            kernels[name] = Kernel(
                name, config["ir"].value_bytes, config["num_warps"].value, config["num_stages"].value, grid
            )
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(collect)
    return kernels


def source(kernel):
    """The kernel's Triton IR as text. Parsing verifies it."""
    from jax._src.pallas.triton.lowering import _new_ir_context

    with _new_ir_context():
        return str(ir.Module.parse(kernel.bytecode))


def compile_for_amd(kernel, architecture, folder):
    import triton
    from triton.backends.compiler import GPUTarget

    path = folder / f"{kernel.name}.ttir"
    path.write_text(source(kernel))
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    lanes = 64 if architecture.startswith("gfx9") else 32
    compiled = triton.compile(str(path), target=GPUTarget("hip", architecture, lanes), options=options)
    assembly = compiled.asm["amdgcn"]

    def metadata(field):
        return int(re.search(rf"\.{field}:\s+(\d+)", assembly)[1])

    return CodeObject(
        binary=compiled.asm["hsaco"],
        matrix_instructions=assembly.count("v_mfma_") + assembly.count("v_wmma_"),
        registers=metadata("vgpr_count"),
        spilled_registers=metadata("vgpr_spill_count"),
        scratch_bytes=metadata("private_segment_fixed_size"),
        lds_bytes=compiled.metadata.shared,
    )
