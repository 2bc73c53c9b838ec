"""Tests that need JAX to have found the plugin when it started. test_ascend_processes.py runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.ascend import workloads
from backends.ascend.stand_in_fixture import CHIP
from backends.ascend.workloads import INPUT, break_call
from contract.calls import dense
from contract.checking import Expected
from contract.running import program, traced_inputs
from jax.sharding import PartitionSpec as P

import jaxflash
from jaxflash.ascend import prompt_flash_attention

pytestmark = pytest.mark.usefixtures("ascend_stand_in")

PLATFORM = "jaxflash_ascend"
COPIES = ("bytes_to_device", "bytes_to_host")


@pytest.fixture
def npu():
    return jax.devices(PLATFORM)[1]


def test_it_lists_every_npu_and_is_not_the_default(npu):
    assert [(device.id, device.device_kind) for device in jax.devices(PLATFORM)] == [(id, CHIP) for id in range(16)]
    assert npu.platform == PLATFORM != jax.default_backend()


@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.uint16, jnp.bfloat16, jnp.float32, jnp.complex64, jnp.float64])
def test_transfers(npu, dtype):
    whole = np.arange(24).reshape(2, 3, 4).astype(dtype)
    with jax.enable_x64(True):
        for array in (whole, whole.T, whole[:, ::-2], np.broadcast_to(whole[:1], (3, 3, 4)), whole[0, 0, 1], whole[:0]):
            there = jax.device_put(array, npu)
            for device in (jax.devices(PLATFORM)[0], jax.devices("cpu")[0]):
                moved = jax.device_put(there, device)
                assert moved.device == device
                np.testing.assert_array_equal(moved, array, strict=True)


def test_a_deleted_array_frees_its_memory(npu, ascend_stand_in):
    array = jax.device_put(INPUT, npu)
    held = ascend_stand_in.live()["bytes"]
    array.delete()
    assert ascend_stand_in.live()["bytes"] == held - INPUT.nbytes


def _twice(query, key, value):
    return jaxflash.attention(jaxflash.attention(query, key, value), key, value, is_causal=True)


def _alibi(query, key, value):
    return jaxflash.attention(query, query, query, alibi_slopes=np.array([0.5, 0.25], np.float32))


def _unbatched(query, key, value):
    return jaxflash.attention(*(array.reshape(-1, *array.shape[2:]) for array in (query, key, value)), is_causal=True)


@pytest.mark.parametrize(
    "function",
    [
        jaxflash.attention,
        functools.partial(jaxflash.attention, is_causal=True, align="bottom_right"),
        functools.partial(jaxflash.attention, local_window_size=(2, 1), query_offset=1, scale=0.5),
        functools.partial(jaxflash.attention, local_window_size=(2, 0), sinks=np.array([1, -2], np.float32)),
        _alibi,
        _twice,
        _unbatched,
        jax.vmap(functools.partial(jaxflash.attention, is_causal=True)),
        functools.partial(prompt_flash_attention, sparse_mode=3, actual_seq_lengths_kv=[6, 5], quant_scale2=40.0),
        functools.partial(
            prompt_flash_attention, pse_shift=np.ones((1, 2, 4, 6), np.float16), atten_mask=np.eye(6) > 0
        ),
    ],
)
def test_inference_makes_no_host_copy(npu, ascend_stand_in, function):
    arrays = INPUT[:, :4], INPUT[:, :, :1], -INPUT[:, :, 1:]  # grouped heads
    placed, jitted = jax.device_put(arrays, npu), jax.jit(function)
    jitted(*placed)  # the first call uploads the constants and the compressed mask
    with ascend_stand_in.counting() as counted:
        out = jitted(*placed)
    assert counted["launches_on_1"] and not any(counted[name] for name in COPIES)
    assert out.device == npu
    on_host = jitted(*jax.device_put(arrays, jax.devices("cpu")[0]))
    np.testing.assert_allclose(np.asarray(out, float), np.asarray(on_host, float), atol=4e-3)


@pytest.mark.parametrize(("batch", "sinks_shape", "launches"), [(1, (8,), 1), (3, (8,), 1), (3, (3, 8), 3)])
def test_gpt_oss_makes_no_host_copy(npu, ascend_stand_in, batch, sinks_shape, launches):
    call = dense(20, heads=(8, 1), batch=(batch,), wanted=(), is_causal=True, local_window_size=(7, 0), sinks=True)
    call.arguments["sinks"] = np.random.default_rng(0).standard_normal(sinks_shape, np.float32)
    placed, jitted = jax.device_put(traced_inputs(call), npu), jax.jit(program(call, None))
    jitted(placed)
    with ascend_stand_in.counting() as counted:
        results = jitted(placed)
    assert counted["aclnnFlashAttentionScoreV3"] == launches and not any(counted[name] for name in COPIES)
    Expected(call).judge(jax.device_get(results), "ascend")


def test_other_operations_run_on_the_host_and_attention_on_their_npu(npu, ascend_stand_in):
    def loss(array, key, implementation=None):
        def layer(hidden, _):
            return jnp.tanh(jaxflash.attention(hidden, hidden, hidden, implementation=implementation)), None

        return jax.lax.scan(layer, array + jax.random.normal(key, array.shape), length=2)[0].sum()

    arguments = INPUT.astype(np.float32), jax.random.key(0)
    with ascend_stand_in.counting() as counted:
        gradient = jax.jit(jax.grad(loss))(*jax.device_put(arguments, npu))
    assert gradient.device == npu and counted["launches_on_1"] == 4 and not counted["launches_on_0"]
    reference = jax.jit(jax.grad(functools.partial(loss, implementation="reference")))(*arguments)
    np.testing.assert_allclose(gradient, reference, atol=1e-5)


def test_eager_operations_and_explain(npu):
    with jax.default_device(npu):
        array = jnp.ones((1, 4, 2, 16), jnp.bfloat16)
        assert jaxflash.explain(array, array, array).implementation == "ascend"
    assert array.device == npu and float((array * 2).sum()) == 256


def test_what_the_operators_lack_falls_back_with_a_warning(npu):
    array = jax.device_put(INPUT, npu)
    with pytest.warns(jaxflash.FallbackWarning, match="softcap"):
        assert jaxflash.attention(array, array, array, softcap=2.0).device == npu


def test_what_the_platform_lacks_is_an_error(npu):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(PLATFORM)[:2], "batch"), P("batch"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="runs on one NPU"):
        jax.jit(jnp.sin)(jax.device_put(INPUT, sharding))
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot hold"):
        jax.device_put(np.zeros(4, jnp.int4), npu)


# Host device n stages to NPU n. No other test touches these.
@pytest.mark.parametrize(("platform", "ordinals"), [("cpu", (2, 3, 4)), (PLATFORM, (9, 10, 11))])
def test_a_failure_at_each_call_that_an_npu_needs_only_once(ascend_stand_in, platform, ordinals):
    works = [functools.partial(workloads.run, workloads.inference, jax.devices(platform)[n]) for n in ordinals]
    held = ascend_stand_in.live()
    for function in ("aclrtSetDevice", "aclrtGetCurrentContext", "aclrtCreateStream"):
        ascend_stand_in.fail("aclrtResetDevice")  # so that clearing up fails too
        assert break_call(ascend_stand_in, function, 0, works[0])
        assert ascend_stand_in.live() == held
    right = works[0]()
    one_npu = {kind: count - held[kind] for kind, count in ascend_stand_in.live().items()}

    # These reach the compressed mask and the workspace, whose failure leaves an executor to discard.
    for function, work in zip(("aclrtMalloc", "aclrtMemcpy"), works[1:], strict=True):
        held = ascend_stand_in.live()
        for after in range(100):
            ascend_stand_in.fail("aclSetAclOpExecutorRepeatable")
            ascend_stand_in.fail("aclDestroyAclOpExecutor")
            if not break_call(ascend_stand_in, function, after, work):
                break
        np.testing.assert_array_equal(work(), right)
        assert {kind: count - held[kind] for kind, count in ascend_stand_in.live().items()} == one_npu
    assert ascend_stand_in.counts()["aclDestroyAclOpExecutor"]
