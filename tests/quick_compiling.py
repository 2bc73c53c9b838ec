"""Makes XLA compile for the CPU with little optimisation: the tests' programs take far longer to compile than to run.

Two of these settings would reach a GPU's programs too, so a machine with a GPU keeps XLA's defaults.
"""

import os
import shutil

import jax
import pytest

IS_ON = not any(map(shutil.which, ("nvidia-smi", "rocm-smi")))

if IS_ON:
    flags = ["--xla_backend_optimization_level=1", "--xla_llvm_disable_expensive_passes=true"]
    flags.append("--xla_cpu_parallel_codegen_split_count=1")
    if jax.__version_info__ < (0, 11):  # later releases stop at this flag
        flags.append("--xla_cpu_use_fusion_emitters=false")
    # In the environment, so that the processes which tests start have them too.
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


@pytest.fixture(autouse=True)
def unoptimized_programs(request):
    """Turns LLVM's optimiser off altogether, unless the test asks for it, or runs for long: interpreted Pallas does."""
    is_marked = any(map(request.node.get_closest_marker, ("optimized", "large")))
    is_optimized = is_marked or "pallas" in request.node.nodeid
    jax.config.update("jax_disable_most_optimizations", IS_ON and not is_optimized)
