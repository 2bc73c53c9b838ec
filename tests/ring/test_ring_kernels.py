"""The ring on the default device's kernels, GPUs included: `vmap` stands in for the devices.

Here a kernel's backward pass gets one block of keys with the output and L of all of them, which no other call does.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ring_calls import assert_close, unsplit, with_gradients

import jaxflash

DEVICES, SHARD = 2, 160


@pytest.mark.parametrize(
    "options",
    [{"local_window_size": (127, 0)}, {"is_causal": True, "dropout_rate": 0.25}],
    ids=["narrow window", "causal with dropout"],
)
def test_blocks_of_keys_add_up(options):
    random = np.random.default_rng(0)
    arrays = {
        name: random.standard_normal((DEVICES * SHARD, heads, 64), np.float32).astype(jnp.bfloat16)
        for name, heads in (("query", 8), ("key", 1), ("value", 1))
    }
    shared = {"sinks": np.linspace(-1, 3, 8, dtype=np.float32), "dropout_rng": jax.random.key(0)}

    def on_ring(whole):
        def attend(shards):
            return jaxflash.ring_attention(**whole | shards, axis_name="ring", **options)

        shards = {name: whole[name].reshape(DEVICES, SHARD, -1, 64) for name in arrays}
        return jax.vmap(attend, axis_name="ring")(shards).reshape(whole["query"].shape)

    expected = with_gradients(unsplit(**options))(jax.tree.map(np.float32, arrays) | shared)
    assert_close(with_gradients(on_ring)(arrays | shared), expected, 2 * float(jnp.finfo(jnp.bfloat16).eps))
