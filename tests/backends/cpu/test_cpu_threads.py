"""Every way of sharing out the work gives the right result, and the same bits each time."""

import dataclasses

import jax
import numpy as np
import pytest
from contract.calls import FP32, bias, dense, segments
from contract.checking import Expected
from contract.running import program, run, traced_inputs
from contract.steps import step
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflash

ONE_KV_HEAD = {"heads": (3, 1), "batch": (1,), "d": 16, "dtype": FP32}
CALLS = {
    "one_kv_head": lambda: dense(470, **ONE_KV_HEAD, is_causal=True, sinks=True, scale=np.array(0.2, FP32)),
    "short_documents": lambda: dense(470, **ONE_KV_HEAD, local_window_size=40, segment_ids=segments(5, padded=True)),
    "bias_shared_by_all": lambda: dense(200, 330, batch=(3,), d=16, dtype=FP32, bias=bias("111s")),
    "bias_shared_by_batch": lambda: dense(150, 330, batch=(3,), d=16, dtype=FP32, bias=bias("1nts")),
    "decode": lambda: dense(
        1, 3000, (4, 1), d=16, key_value_seq_lengths=[2900, 70], sinks=True, return_residual=True, wanted=()
    ),
}


@pytest.fixture(autouse=True)
def fresh_lowering(on_the_host):
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", CALLS)
def test_any_thread_count_is_right_and_repeats_its_bits(monkeypatch, name):
    call = CALLS[name]()
    expected, inputs = Expected(call), traced_inputs(call)
    for threads in (1, 5):
        monkeypatch.setenv("JAXFLASH_CPU_THREADS", str(threads))
        jax.clear_caches()
        compiled = jax.jit(program(call, "cpu"))
        first = jax.device_get(compiled(inputs))
        expected.judge(first, "cpu")
        for _ in range(10):
            np.testing.assert_equal(jax.device_get(compiled(inputs)), first)


def test_threads_share_a_ragged_batch_and_leave_invariant_bits_alone(monkeypatch):
    one, found = step([(1, 9), (2, 2500), (130, 200), (1, 1500)], heads=(4, 1), d=16, dtype=FP32), []
    invariant = dataclasses.replace(one.call, arguments=one.call.arguments | {"batch_invariant": True})
    for threads in (1, 16):
        monkeypatch.setenv("JAXFLASH_CPU_THREADS", str(threads))
        jax.clear_caches()
        Expected(one.dense).judge(run(one.call, "cpu"), "cpu")
        found.append(run(invariant, "cpu"))
    np.testing.assert_equal(*found)


@pytest.mark.timeout(120, method="thread")
def test_devices_that_fill_the_pool_do_not_wait_for_each_other(monkeypatch):
    monkeypatch.setenv("JAXFLASH_CPU_THREADS", "16")
    mesh, spec = Mesh(np.array(jax.devices("cpu")), ("batch",)), PartitionSpec("batch")
    entry = dense(300, **ONE_KV_HEAD).arguments["query"]
    gradient = jax.grad(lambda x: jaxflash.attention(x, x[:, :, :1], x[:, :, :1], implementation="cpu").sum())
    sharded = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=spec, out_specs=spec))
    entries = jax.device_put(entry.repeat(mesh.size, 0), NamedSharding(mesh, spec))

    results = [sharded(entries) for _ in range(5)]
    alone = np.asarray(jax.jit(gradient)(entry))
    for result in results:
        np.testing.assert_array_equal(result, alone.repeat(mesh.size, 0))
