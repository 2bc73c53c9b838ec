"""The public functions name each argument that they pass on, so one could be forgotten. None is."""

import inspect

import numpy as np
import pytest

import jaxflash
from jaxflash.arguments import parsing


class Reached(Exception):
    pass


@pytest.mark.parametrize(
    "function",
    [jaxflash.attention, jaxflash.attention_varlen, jaxflash.paged_attention, jaxflash.ragged_paged_attention],
)
def test_every_option_reaches_the_parser(function, monkeypatch):
    signature = inspect.signature(parsing.parse)

    def parse(*arguments, **options):
        raise Reached(signature.bind(*arguments, **options).arguments)

    monkeypatch.setattr(parsing, "parse", parse)
    given = {name: np.zeros(1, np.int32) for name in inspect.signature(function).parameters}
    with pytest.raises(Reached) as reached:
        function(**given)
    (passed,) = reached.value.args
    assert [name for name in given.keys() & signature.parameters if passed.get(name) is not given[name]] == []
