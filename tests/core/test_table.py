"""What follows from the table of operands: the C++ header, refusals, and a tail's way through the transformations."""

import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close

from jaxflash.backends import dispatch
from jaxflash.backends.ffi import header
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import OPERANDS, OPTIONS, Operands, Outputs, Spec
from jaxflash.transforms import autodiff

pytestmark = pytest.mark.usefixtures("on_the_host")

RANDOM = np.random.default_rng(0)
QUERY = RANDOM.standard_normal((2, 3, 4, 8), np.float32)
TAIL = (
    RANDOM.standard_normal((1, 4, 5), np.float32),
    RANDOM.integers(1, 3, (2, 1, 2), np.int32),
    RANDOM.standard_normal((2, 1, 7), np.float32),
)


def weigh(operands):
    """Not attention: the least arithmetic that reads each array of the tail by batch entry and head."""
    weight = sum(jnp.sin(array).sum(-1) for array in operands.captured)
    return operands.query * weight[..., None, :, None]


@pytest.fixture
def asked(monkeypatch):
    """Puts `weigh` in the place of the CPU's kernels, and lists the gradients that it is asked for."""
    asked = []

    def backward(spec, operands, outputs, cotangents, wanted):
        asked.append(wanted)
        return jax.vjp(lambda some: weigh(operands.replacing(some)), wanted.select(operands))[1](cotangents.out)[0]

    backend = types.SimpleNamespace(
        SERVES={"captured", "d_captured"},
        refusal=lambda *_: None,
        forward=lambda spec, operands: Outputs(weigh(operands), *[operands.query[..., 0]] * 2),
        backward=backward,
    )
    monkeypatch.setitem(sys.modules, "jaxflash.backends.cpu", backend)
    yield asked
    jax.clear_caches()


def gradients(function, query, first, last):
    def loss(query, first, last):
        return jnp.sin(function(Operands(query, QUERY, QUERY, captured=(first, TAIL[1], last)))).sum()

    return jax.grad(loss, (0, 1, 2))(query, first, last)


def attend(operands):
    return autodiff.attend(Spec(residuals=False, implementation="cpu"), operands)[0]


def test_the_header_is_current():
    path = Path(__file__).parents[2] / "xla_ffi" / "table.h"  # the checkout's, also where a wheel is being tested
    assert path.read_text() == header.text(), "run `python -m jaxflash.backends.ffi`"


@pytest.mark.parametrize("name", [name for name, row in OPERANDS.items() if row.public])
def test_a_backend_is_refused_each_operand_that_it_does_not_name(name, asked):
    sys.modules["jaxflash.backends.cpu"].SERVES = {*OPERANDS, *OPTIONS} - {name}
    operands = Operands(QUERY, QUERY, QUERY, **{name: TAIL if OPERANDS[name].is_tail else QUERY})
    with pytest.raises(ValueError, match=f"does not offer {OPERANDS[name].public}$"):
        dispatch.choose(Spec(implementation="cpu", platform="cpu"), operands)


def test_a_static_option_is_refused_only_when_it_is_used(asked):
    operands = Operands(QUERY, QUERY, QUERY)
    assert not dispatch.choose(Spec(platform="cpu"), operands).is_fallback
    assert dispatch.choose(Spec(platform="cpu", softcap=3.0), operands).reason.endswith("does not offer softcap")


def test_the_basics_are_rows():
    assert {name.removeprefix("d_") for name in BASICS} <= {*OPERANDS, *OPTIONS}


def test_only_the_gradients_of_a_tail_that_are_read_are_computed(asked):
    last = jax.jit(lambda *arrays: gradients(attend, *arrays)[2])(QUERY, *TAIL[::2])
    assert_close(last, gradients(weigh, QUERY, *TAIL[::2])[2])
    assert [(wanted.query, wanted.captured) for wanted in asked] == [(False, (False, False, True))]


def test_vmap_gives_each_entry_its_own_gradient_of_a_tail(asked):
    def mapped(function):
        each = jax.vmap(lambda query, last: gradients(function, query, TAIL[0], last))
        return jax.jit(each)(np.stack([QUERY, -QUERY]), np.stack([TAIL[2], 2 * TAIL[2]]))

    assert_close(mapped(attend), mapped(weigh))
