import jax
import pytest

pytest.importorskip("flax.nnx", reason="Flax often follows a new JAX only later", exc_type=ImportError)


@pytest.fixture(autouse=True)
def highest_precision():
    """By default a GPU rounds the projections' float32 inputs to 10 bits, which would hide small faults."""
    with jax.default_matmul_precision("highest"):
        yield
