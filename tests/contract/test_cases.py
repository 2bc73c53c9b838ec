"""Every call of the table matches the oracle."""

import pytest

from contract.cases import CASES, ESSENTIAL
from contract.checking import check

SAMPLED = (pytest.mark.essential, pytest.mark.memcheck)


@pytest.mark.parametrize("name", [pytest.param(name, marks=SAMPLED if name in ESSENTIAL else ()) for name in CASES])
def test_case(implementation, name):
    check(CASES[name](), implementation)
