"""The devices, options and fixtures that all tests share."""

import os

# Set before the libraries load. Test processes run side by side, so none may take every core or the whole GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Where there is a driver, NVRTC has a cache of its own, whose hits lack what ptxas says of spills.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")

import contextlib

import jax
import pytest
from backends.ascend.stand_in_fixture import ascend_stand_in, loaded_stand_in  # noqa: F401
from backends.cuda.older_cards import OLDER_CARDS_KB, card_with
from contract import support
from quick_compiling import unoptimized_programs  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption("--backends", default=",".join(support.BY_DEFAULT), help="implementations to test, as a,b")
    parser.addoption("--random-cases", type=int, default=14, help="how many calls the property test draws")
    parser.addoption("--random-programs", type=int, default=5, help="how many programs of several calls to draw")
    parser.addoption(
        "--older-card",
        type=int,
        choices=OLDER_CARDS_KB,
        help="run the portable CUDA kernels as on a card before Hopper, with this many KB of shared memory",
    )


def pytest_configure(config):
    unknown = set(config.getoption("backends").split(",")) - set(support.IMPLEMENTATIONS)
    if unknown:
        raise pytest.UsageError(f"--backends got {sorted(unknown)}; expected some of {support.IMPLEMENTATIONS}")
    if config.getoption("markexpr").startswith("memcheck"):
        # Inside XLA's memory pool, a stray access is invisible to compute-sanitizer.
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    if config.getoption("markexpr").startswith("large"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # a pool that grows in pieces has no room for such arrays


def pytest_generate_tests(metafunc):
    chosen_by_test = any("implementation" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "implementation" in metafunc.fixturenames and not chosen_by_test:
        metafunc.parametrize("implementation", metafunc.config.getoption("backends").split(","), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "pallas" in item.name or "amd.md" in item.name:
            item.add_marker(support.needs_pallas_triton)
        if item.path.parent.name != "contract" or "implementation" not in item.fixturenames:
            continue
        implementation = item.callspec.params["implementation"]
        if item.get_closest_marker("large"):
            item.add_marker(pytest.mark.xdist_group("large"))  # one at a time, in one process's memory pool
            item.add_marker(pytest.mark.slow)  # which on a GPU would leave the other processes no memory
        elif support.is_emulated(implementation) and not item.get_closest_marker("essential"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def on_the_host():
    """Makes the CPU the default device, also where there is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def implementation(request):
    """The name of each implementation in turn, with the device that it runs on as JAX's default."""
    name = request.param
    if name.startswith("cuda") and not support.has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if name == "ascend":
        request.getfixturevalue("ascend_stand_in")
    shared_kb = request.config.getoption("older_card")
    with jax.default_device(support.device(name)), card_with(shared_kb) if shared_kb else contextlib.nullcontext():
        yield name
