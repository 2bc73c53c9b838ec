"""What depends on the CANN that a process finds when JAX starts."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent
CONTRACT = HERE.parents[1] / "contract"


def _pytest_with_plugin(stand_in, *arguments):
    """The session also fails if the plugin is not found, since plugin_checks.py asks for it."""
    listing = f"{HERE / 'plugin_checks.py'}::test_it_lists_every_npu_and_is_not_the_default"
    options = ("-q", "-p", "no:cacheprovider", "--backends", "ascend")
    output = stand_in.python("-m", "pytest", *options, listing, *arguments, STAND_IN_DEVICES="16")
    print(output.strip().splitlines()[-1])


def test_through_the_plugin(loaded_stand_in):
    files = ("plugin_checks.py", "test_ascend_robustness.py", "test_prompt_flash_attention.py")
    _pytest_with_plugin(loaded_stand_in, *(HERE / name for name in files))


@pytest.mark.slow
def test_shared_suite_through_the_plugin(loaded_stand_in):
    _pytest_with_plugin(loaded_stand_in, CONTRACT, "-m", "", "-k", "ascend")


WITHOUT_CANN = """
import sys, jax, jax.extend, numpy, pytest
assert "jaxflash_ascend" not in jax.extend.backend.backends()
assert "jax_plugins.jaxflash_ascend" in sys.modules and "jaxflash" not in sys.modules

import jaxflash.ascend
jax.config.update("jax_default_device", "cpu")
array = numpy.ones((1, 2, 1, 16), numpy.float16)
with pytest.raises(ValueError, match="CANN did not load.*libascendcl.so"):
    jaxflash.attention(array, array, array, implementation="ascend")
with pytest.raises(RuntimeError, match="CANN did not load"):
    jaxflash.ascend.prompt_flash_attention(array, array, array)
"""


def test_without_cann_it_is_silent_and_not_even_imported(loaded_stand_in, tmp_path):
    assert "ascend" not in loaded_stand_in.python("-c", WITHOUT_CANN, JAXFLASH_CANN_PATH=str(tmp_path)).lower()


FAILING_START = """
import os, pathlib, jax, jax.extend, numpy, pytest, jaxflash.ascend
from backends.ascend.stand_in_fixture import StandIn

stand_in = StandIn(pathlib.Path(os.environ["JAXFLASH_CANN_PATH"]))
stand_in.fail("aclInit")
assert "jaxflash_ascend" not in jax.extend.backend.backends() and stand_in.counts()["injected"] == 1

jax.config.update("jax_default_device", "cpu")
array = numpy.ones((1, 2, 1, 16), numpy.float16)
for function in ("aclInit", "aclrtGetDeviceCount", "aclrtGetSocName"):
    stand_in.fail(function)
    with pytest.raises(RuntimeError, match=f"{function} failed.*injected failure"):
        jaxflash.ascend.prompt_flash_attention(array, array, array)
    assert not any(stand_in.live().values())
assert (jaxflash.ascend.prompt_flash_attention(array, array, array) == array).all()
"""


def test_a_failure_at_each_call_of_the_start(loaded_stand_in):
    assert "ascend" not in loaded_stand_in.python("-c", FAILING_START).lower()


@pytest.mark.slow
def test_the_check_command(loaded_stand_in):
    command = ("-m", "jaxflash", "check", "--implementation", "ascend")
    assert " 0 failed" in loaded_stand_in.python(*command, JAX_PLATFORMS="jaxflash_ascend,cpu")
