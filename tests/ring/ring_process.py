"""One of two processes in a ring of four devices. Arguments: the coordinator's address and this process's number."""

import sys

import jax
from ring_calls import assert_close, on_ring, random_arrays, specs, unsplit, with_gradients


def main(address, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("ring",), axis_types=(jax.sharding.AxisType.Auto,))
    whole = random_arrays(32, 32)
    split = {
        name: jax.make_array_from_callback(whole[name].shape, jax.NamedSharding(mesh, spec), whole[name].__getitem__)
        for name, spec in specs(whole).items()
    }

    results = with_gradients(on_ring(mesh, is_causal=True))(split)
    expected = jax.device_get(with_gradients(unsplit(is_causal=True))(whole))
    for actual, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert not actual.is_fully_addressable
        for shard in actual.addressable_shards:
            assert_close(shard.data, wanted[shard.index])
    print(f"process {jax.process_index()} of {jax.process_count()} agrees")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
