"""A handler that is given too little scratch raises an error. These tests need an NVIDIA GPU."""

import jax
import pytest
from contract.calls import dense
from contract.running import run

from jaxflash.backends.cuda.launch import Launch


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize("section, queries, wanted", [("split_outputs", 1, ()), ("stat_delta", 3, None)])
def test_a_short_section_is_refused(section, queries, wanted, implementation, monkeypatch):
    attributes = Launch.attributes

    def with_less(launch):
        if section in launch.scratch:
            launch.scratch[section] = 4
        return attributes(launch)

    monkeypatch.setattr(Launch, "attributes", with_less)
    call = dense(queries, 1777, batch=(1,), wanted=wanted, reproducible=True)  # which no other test has compiled
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"the scratch for {section} must hold"):
        run(call, implementation)
