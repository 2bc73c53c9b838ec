"""What a JAX that lacks Pallas-Triton gives."""

import sys

import numpy as np
import pytest
import triton_compiler

import jaxflash

X = np.ones((1, 3, 1, 5), np.float32)  # a shape that no other test has left in JAX's caches


@pytest.fixture(autouse=True)
def remove_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)


def test_forcing_it_names_the_cause():
    with pytest.raises(ValueError, match=r"lacks Pallas-Triton.*install a JAX that has it"):
        jaxflash.attention(X, X, X, implementation="pallas")


def test_rocm_falls_back_and_names_the_cause():
    with pytest.warns(jaxflash.FallbackWarning, match="lacks Pallas-Triton"):
        assert not triton_compiler.lower("gfx942", jaxflash.attention, X, X, X)


def test_other_implementations_work():
    np.testing.assert_allclose(jaxflash.attention(X, X, X, implementation="reference"), 1, 1e-6)
