"""The Hopper kernels that take a direction compile with no spill and no serialised product. No GPU is needed."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxflash.backends.cuda import compiler
from jaxflash.backends.cuda.sm90 import directions
from jaxflash.core.spec import Gradients, Operands, Spec, Wanted

ALL = "query key value"
IRREGULAR = "mask query_segments key_lengths"


def case(sizes, options="", moving=ALL, wanted=ALL, marks=pytest.mark.slow):
    name = "-".join(["{}x{}".format(*sizes), options or "plain", moving, wanted or "tangent"]).replace(" ", "+")
    return pytest.param(sizes, options.split(), moving.split(), wanted.split(), id=name, marks=marks)


CASES = [
    case((128, 128), marks=()),
    case((64, 64)),
    case((128, 128), IRREGULAR),
    case((64, 64), IRREGULAR),
    case((128, 128), "query_segments key_lengths"),
    case((128, 128), moving="query", wanted="query"),
    case((24, 72), moving="key", wanted="value"),
    case((64, 64), moving="value"),
    case((128, 128), f"softcap dropout_seeds {IRREGULAR}", wanted=""),
    case((64, 64), f"alibi_slopes dropout_seeds {IRREGULAR}", wanted=""),
]


@pytest.mark.parametrize("sizes, options, moving, wanted", CASES)
def test_kernels_stay_in_registers_and_keep_their_products_asynchronous(sizes, options, moving, wanted):
    if reason := compiler.unavailable(90):
        pytest.skip(reason)
    shapes = {"query": (4096, 4, sizes[0]), "key": (4096, 1, sizes[0]), "value": (4096, 1, sizes[1])}
    shapes |= {name: (4, 4096, 4096) for name in options if name != "softcap"}
    operands = Operands(**{name: jax.ShapeDtypeStruct((1, *shape), jnp.bfloat16) for name, shape in shapes.items()})
    spec = Spec(right=0, softcap=30.0 if "softcap" in options else None)
    direction = Gradients(**{name: getattr(operands, name) for name in moving})
    assert directions.serves(spec, operands, direction, None)
    programs = {"tangent": directions.tangent(spec, operands, 90, direction).programs["forward"]}
    if wanted:
        flags = Wanted(*(name in wanted for name in ALL.split()))
        launch = directions.backward(spec, operands, 90, flags, direction)
        programs |= {role: launch.programs[role] for role in launch.programs.keys() & {"queries", "keys"}}
    fault = re.compile(r"[1-9]\d* bytes (?:stack frame|spill \w+)|C75\d\d|warning.*")
    faults = {role: fault.findall(compiler.compile_program(program).log) for role, program in programs.items()}
    assert not any(faults.values()), faults
