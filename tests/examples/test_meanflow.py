"""The MeanFlow example learns, and its loss follows that of the same model with plain attention."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def plain_attention(query, key, value, **_):
    scores = jnp.einsum("btnd,bsnd->bnts", query, key) / query.shape[-1] ** 0.5
    return jnp.einsum("bnts,bsnd->btnd", jax.nn.softmax(scores), value)


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_host")
def test_the_loss_follows_that_of_plain_attention():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "meanflow.py"))
    ours, plain = (
        example["train"](example["Transformer"](nnx.Rngs(0), **options), 60)[1]
        for options in ({}, {"attention_fn": plain_attention})
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    assert ours[-10:].mean() < 0.8 * ours[:3].mean()
