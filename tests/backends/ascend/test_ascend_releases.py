"""A release of CANN that lacks the newer operators serves the same calls with the older ones."""

import pytest
from backends.ascend.stand_in_fixture import NEWER_LIBRARY
from contract.calls import BF16, bias, dense, paged, varlen
from contract.cases import CAUSAL, ESSENTIAL
from contract.checking import check

from jaxflash.backends.ascend.operators import GRADIENT_OF, PROMPT, SCORE, SCORE_GRAD, VARLEN

pytestmark = pytest.mark.usefixtures("on_the_host")

CALLS = {
    "sinks": (dense(9, d=16, **CAUSAL, sinks=True, wanted=()), SCORE),
    "bias": (dense(9, d=16, bias=bias("1nts", BF16, hidden=0.3), wanted=("query", "key")), SCORE_GRAD),
    "ALiBi": (varlen([0, 4, 9], d=16, alibi_slopes=True, wanted=()), SCORE),
    "statistics by head": (varlen([0, 4, 4, 13], tail=2, d=16, return_residual=True), GRADIENT_OF[VARLEN]),
    "pages": (paged(1, [40, 17], 16, d=16), PROMPT),
}


@pytest.mark.parametrize("name", CALLS)
def test_without_the_newer_operators(ascend_stand_in, name):
    call, operator = CALLS[name]
    with ascend_stand_in.older_release():
        check(call, "ascend")
    assert ascend_stand_in.ran()[0] == operator


@pytest.mark.slow
@pytest.mark.parametrize("name", ESSENTIAL)
def test_essential_cases_without_the_newer_operators(ascend_stand_in, name):
    with ascend_stand_in.older_release():
        check(ESSENTIAL[name](), "ascend")


LOOKING_UP = """
import jax, numpy, jaxflash
jax.config.update("jax_default_device", "cpu")
array = numpy.ones((1, 2, 1, 16), numpy.float16)
try:
    print("kernel:", jaxflash.explain(array, array, array, sinks=numpy.ones(1), implementation="ascend").kernel, ".")
except ValueError as error:
    print(error)
"""


def _look_up(stand_in, folder, broken):
    for library in stand_in.folder.glob("*.so"):
        (folder / library.name).write_bytes(b"" if library.name == broken else library.read_bytes())
    return stand_in.python("-c", LOOKING_UP, JAXFLASH_CANN_PATH=str(folder))


def test_operators_are_looked_up_at_run_time(loaded_stand_in, tmp_path):
    assert f"kernel: {SCORE} ." in _look_up(loaded_stand_in, tmp_path, broken=NEWER_LIBRARY)


def test_a_refusal_says_why_a_library_did_not_load(loaded_stand_in, tmp_path):
    output = _look_up(loaded_stand_in, tmp_path, broken="libopapi.so")
    assert f"has no {SCORE}" in output and "libopapi.so: file too short" in output
