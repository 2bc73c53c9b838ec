"""Ring attention on host devices, against the reference on the whole sequence."""

import functools
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from ring_calls import TOKENS_SPLIT, assert_close, on_ring, random_arrays, unsplit, with_gradients

import jaxflash

pytestmark = pytest.mark.usefixtures("on_the_host")


def ring_of(devices):
    return jax.sharding.Mesh(jax.devices("cpu")[:devices], ("ring",))


def check(arrays, devices, layout="contiguous", **options):
    actual = with_gradients(on_ring(ring_of(devices), layout, **options))(arrays)
    assert_close(actual, with_gradients(unsplit(**options))(arrays))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_every_option_at_once_with_nan_in_the_padding(layout):
    lengths = np.int32([41, 20]), np.int32([37, 48])
    arrays = random_arrays(48, 48) | {
        "query_seq_lengths": lengths[0],
        "key_value_seq_lengths": lengths[1],
        "segment_ids": np.int32([[0] * 28 + [-1] * 3 + [1] * 17, [2, 5] * 24]),
        "alibi_slopes": np.float32([0.2, 0.1, 0.05, 0]),
        "scale": np.float32(0.4),
        "dropout_rng": jax.random.key(1),
    }
    for name, length in (("query", lengths[0]), ("key", lengths[1]), ("value", lengths[1])):
        arrays[name][np.arange(48) >= length[:, None]] = np.nan
    check(arrays, 8, layout, is_causal=True, softcap=3.0, dropout_rate=0.25, return_residual=True)


@pytest.mark.parametrize(
    ("devices", "layout", "queries", "keys", "options"),
    [
        (3, "contiguous", 12, 21, {}),
        (8, "contiguous", 32, 32, {"local_window_size": (6, 2)}),
        (4, "zigzag", 40, 16, {"local_window_size": (2, 3), "return_residual": True}),
        (1, "zigzag", 6, 6, {"is_causal": True}),
    ],
    ids=["unmasked", "two-sided window", "rows that see nothing", "one device"],
)
def test_shapes_and_windows(devices, layout, queries, keys, options):
    arrays = random_arrays(queries, keys)
    if "return_residual" in options:
        del arrays["sinks"]
    check(arrays, devices, layout, **options)


def test_bfloat16_is_as_accurate_as_one_call():
    arrays = random_arrays(128, 128, jnp.bfloat16)
    exact = with_gradients(unsplit())(jax.tree.map(np.float32, arrays))
    single = with_gradients(lambda arrays: jaxflash.attention(**arrays))(arrays)
    ring = with_gradients(on_ring(ring_of(8)))(arrays)
    for ours, theirs, truth in zip(*map(jax.tree.leaves, (ring, single, exact)), strict=True):
        assert ours.dtype == theirs.dtype
        # The terms of dsink cancel, so one call's error in its four numbers is too much a matter of luck.
        allowance = float(jnp.finfo(jnp.bfloat16).eps) * np.linalg.norm(truth) if truth.ndim == 1 else 0
        assert np.linalg.norm(np.float32(ours) - truth) <= 2 * np.linalg.norm(np.float32(theirs) - truth) + allowance


def test_batch_and_heads_split_beside_the_ring_on_an_explicit_mesh():
    mesh = jax.make_mesh((2, 2, 2), ("batch", "ring", "heads"), devices=jax.devices("cpu"))
    arrays = random_arrays(8, 8) | {"dropout_rng": jax.random.split(jax.random.key(0), (2, 4))}
    tokens = jax.P("batch", "ring", "heads")
    specs = dict.fromkeys(arrays, tokens) | {"sinks": jax.P("heads"), "dropout_rng": jax.P("batch", "heads")}
    options = {"is_causal": True, "dropout_rate": 0.5}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=tokens)
    def attend(arrays):
        return jaxflash.ring_attention(**arrays, axis_name="ring", **options)

    split = {name: jax.device_put(array, jax.NamedSharding(mesh, specs[name])) for name, array in arrays.items()}
    assert_close(with_gradients(attend)(split), with_gradients(unsplit(**options))(arrays))


def test_a_ring_over_two_axes_beside_an_explicit_one():
    mesh = jax.make_mesh((2, 2, 2), ("batch", "host", "chip"), devices=jax.devices("cpu"))
    query = random_arrays(8, 8)["query"]

    def attend(x, axes):
        ring = functools.partial(jaxflash.ring_attention, axis_name=axes, is_causal=True)
        spec = jax.P(None, axes)
        return jax.shard_map(ring, in_specs=spec, out_specs=spec, axis_names=set(axes))(x, x, x)

    with jax.set_mesh(mesh):
        attend = jax.jit(attend, static_argnums=1)
        out = attend(jax.device_put(query, jax.P("batch", ("host", "chip"))), ("host", "chip"))
        with pytest.raises(ValueError, match="in the mesh's order"):
            attend(jax.device_put(query, jax.P("batch", ("chip", "host"))), ("chip", "host"))
    assert_close(out, jaxflash.attention(query, query, query, is_causal=True, implementation="reference"))


def test_pmap_of_vmap_of_an_unbatched_call():
    arrays = random_arrays(8, 8)
    inputs = [arrays[name] for name in ("query", "key", "value")]
    attend = jax.vmap(functools.partial(jaxflash.ring_attention, axis_name="ring", is_causal=True))
    mapped = jax.pmap(attend, "ring", in_axes=1, out_axes=1, devices=jax.devices("cpu")[:2])
    out = mapped(*(x.reshape(2, 2, 4, *x.shape[2:]) for x in inputs))
    assert_close(np.reshape(out, (2, 8, 4, 5)), jaxflash.attention(*inputs, is_causal=True, implementation="reference"))


def test_no_keys_give_zeros_and_the_sinks():
    # Under vmap, because JAX 0.11.2 crashes on shard_map with empty arrays, whatever the function.
    query, key, value, sinks = random_arrays(4, 0).values()
    attend = functools.partial(jaxflash.ring_attention, axis_name="ring", sinks=sinks, return_residual=True)
    out, lse = jax.vmap(attend, axis_name="ring")(query, key, value)
    assert_close((out, lse), (np.zeros((2, 4, 4, 5)), np.broadcast_to(sinks, (2, 4, 4))))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def traced(function, arrays):
    return list(equations(with_gradients(function).trace(arrays).jaxpr.jaxpr))


def count(found, name):
    return sum(equation.primitive.name == name for equation in found)


def test_transfers_in_a_step_wait_for_no_kernel_and_no_kernel_waits_for_them():
    found = traced(on_ring(ring_of(8), is_causal=True), random_arrays(16, 16))
    steps = [equation.params["jaxpr"].jaxpr for equation in found if equation.primitive.name == "scan"]
    assert len(steps) == 2
    for step, transfers in zip(steps, (2, 4), strict=True):
        (skippable_kernel,) = (equation for equation in step.eqns if equation.primitive.name == "cond")
        sends = [equation for equation in step.eqns if equation.primitive.name == "ppermute"]
        assert sum(len(send.invars) for send in sends) == transfers
        assert all(sent in step.invars for send in sends for sent in send.invars)
        arriving = {id(array) for send in sends for array in send.outvars}
        for equation in step.eqns:
            if any(id(array) in arriving for array in equation.invars):
                assert equation is not skippable_kernel
                arriving.update(map(id, equation.outvars))


def test_a_narrow_window_visits_one_neighbour_and_remat_keeps_the_output():
    attend = jax.checkpoint(on_ring(ring_of(8), local_window_size=(2, 0)), policy=jaxflash.remat_policy)
    found = traced(attend, random_arrays(16, 16))
    assert [count(found, name) for name in ("jaxflash_forward", "jaxflash_backward", "scan")] == [2, 2, 0]


def test_memory_per_device_follows_its_shard_and_not_the_ring():
    def temporary_bytes(devices, shard):
        arrays = random_arrays(devices * shard, devices * shard)
        compiled = with_gradients(on_ring(ring_of(devices), is_causal=True)).lower(arrays).compile()
        assert "all-gather" not in compiled.as_text()
        return compiled.memory_analysis().temp_size_in_bytes

    base = temporary_bytes(4, 2048)
    assert temporary_bytes(8, 2048) <= 1.01 * base
    assert temporary_bytes(4, 4096) <= 2.02 * base


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": np.zeros(3)}, TypeError, "does not take bias"),
        ({"mask": np.ones(3, bool)}, TypeError, "does not take mask"),
        ({"align": "bottom_right"}, TypeError, "does not take align"),
        ({"query_offset": 1}, TypeError, "does not take query_offset"),
        ({"layout": "striped"}, ValueError, "layout must be"),
        ({"layout": "zigzag"}, ValueError, "even number of tokens"),
        ({"axis_name": "rung"}, ValueError, "axis_name must name"),
        ({"axis_name": ["ring"]}, ValueError, "axis_name must name"),
        ({"causal": True}, TypeError, "no option 'causal'"),
        ({"softcap": -1.0}, ValueError, "softcap"),
    ],
    ids=lambda argument: next(iter(argument)) if isinstance(argument, dict) else "",
)
def test_bad_arguments_raise(options, error, message):
    @jax.shard_map(mesh=ring_of(2), in_specs=TOKENS_SPLIT, out_specs=TOKENS_SPLIT)
    def attend(x):
        return jaxflash.ring_attention(x, x, x, **{"axis_name": "ring"} | options)

    with pytest.raises(error, match=message):
        jax.eval_shape(attend, np.zeros((2, 6, 1, 4), np.float32))


def test_segment_ids_wider_than_int32_raise():
    arrays = random_arrays(4, 4) | {"segment_ids": np.zeros((2, 4), np.uint32)}
    with pytest.raises(TypeError, match="segment_ids must fit int32"):
        jax.eval_shape(on_ring(ring_of(2)), arrays)


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("ring_process.py"), address]
    processes = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)]
    try:
        for i, process in enumerate(processes):
            assert f"process {i} of 2 agrees" in process.communicate(timeout=280)[0]
            assert process.returncode == 0
    finally:
        for process in processes:
            process.kill()


def test_equal_huge_logits_share_the_weight_round_the_ring():
    mesh, tokens = jax.sharding.Mesh(jax.devices("cpu")[:4], "ring"), jax.P(None, "ring")
    huge = np.full((1, 16, 1, 4), 1e4, np.float32)

    @jax.shard_map(mesh=mesh, in_specs=tokens, out_specs=tokens)
    def ring(query, value):
        return jaxflash.ring_attention(query, query, value, axis_name="ring", is_causal=True)

    value = np.arange(64, dtype=np.float32).reshape(huge.shape)
    out, d_value = jax.jit(lambda: (ring(huge, value), jax.grad(lambda value: ring(huge, value).sum())(value)))()
    weights = np.tri(16) / np.arange(1, 17)[:, None]
    np.testing.assert_allclose(out[0, :, 0], weights @ value[0, :, 0], rtol=1e-5)
    np.testing.assert_allclose(d_value[0, :, 0, 0], weights.sum(0), rtol=1e-5)
