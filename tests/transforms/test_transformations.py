"""JAX's transformations on one device, with that device's default implementation."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close, attend, loss, make, with_gradients

import jaxflash
from jaxflash.backends.ffi import header

pytestmark = pytest.mark.filterwarnings("error::jaxflash.FallbackWarning")

both_passes = jax.jit(with_gradients(attend))
reference = functools.partial(attend, implementation="reference")


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def variants(names, count=3, **sizes):
    """Calls that differ only in the named arrays, then the same as one call with vmap's axes for it."""
    base = make(**sizes)
    calls = [{**base, **{name: make(seed=seed, **sizes)[name] for name in names}} for seed in range(count)]
    joined = {**base, **{name: np.stack([call[name] for call in calls]) for name in names}}
    return calls, joined, {name: 0 if name in names else None for name in base}


def kernel_results(function, *arguments):
    """How many results each kernel call of the lowered program has, as `{"forward": [...], "backward": [...]}`."""
    text = jax.jit(function).lower(*arguments).as_text()
    counts = {"forward": [], "backward": []}
    for target, slots in re.findall(r"custom_call @(jaxflash_\w+).*results = \w+<(?:i32: |\[)?([\d, ]+)", text):
        direction = "backward" if "backward" in target else "forward"
        counts[direction].append(sum(int(slot) != header.SCRATCH_SLOT for slot in slots.split(",")))
    return counts


def test_jit_and_eager_calls_match_the_reference():
    arrays = make()
    expected = jax.jit(with_gradients(reference))(arrays)
    assert_close(both_passes(arrays), expected)
    assert_close(with_gradients(attend)(arrays), expected)


def test_disable_jit():
    arrays = make(only=())
    expected = attend(arrays)
    with jax.disable_jit():
        assert_close(attend(arrays), expected)


@pytest.mark.parametrize(
    "names",
    [
        tuple(make()),
        ("query",),
        ("key", "value", "mask"),
        ("bias", "sinks", "scale"),
        ("alibi_slopes", "dropout_rng", "query_offset"),
        ("query_seq_lengths", "key_value_seq_lengths", "query_ids", "key_ids"),
    ],
    ids=lambda names: "all" if len(names) > 4 else "+".join(names),
)
def test_vmap_of_grad_equals_a_loop(names):
    calls, joined, axes = variants(names)
    assert_close(jax.jit(jax.vmap(both_passes, (axes,)))(joined), stack(map(both_passes, calls)))


def test_grad_of_vmap_sums_over_what_is_shared():
    calls, joined, axes = variants(("query", "mask"))
    results, gradients = stack(map(both_passes, calls))
    gradients = {name: gradient if name == "query" else gradient.sum(0) for name, gradient in gradients.items()}
    assert_close(jax.jit(with_gradients(jax.vmap(attend, (axes,))))(joined), (results, gradients))


def test_nested_vmap_over_inner_axes():
    arrays = make()
    queries, biases = ([make(seed=seed)[name] for seed in range(count)] for name, count in (("query", 3), ("bias", 2)))

    def call(query, bias):
        return both_passes({**arrays, "query": query, "bias": bias})

    mapped = jax.jit(jax.vmap(jax.vmap(call, (None, 4)), (2, None)))(np.stack(queries, 2), np.stack(biases, 4))
    assert_close(mapped, stack(stack(call(query, bias) for bias in biases) for query in queries))


def test_vmap_of_unbatched_calls_is_the_batched_call():
    arrays = make(only=("bias", "key_value_seq_lengths"))
    assert_close(jax.vmap(attend)(arrays), attend(arrays))


def test_vmap_over_nothing():
    out, lse = jax.vmap(attend)(make((0, 2), only=("bias",)))
    assert (out.shape, lse.shape) == ((0, 2, 6, 4, 8), (0, 2, 6, 4))


def test_vmap_does_not_copy_a_shared_bias_or_mask():
    _, joined, axes = variants(("query",), only=("bias", "mask"), bias=(1, 4), mask=(1, 4))
    text = jax.jit(jax.vmap(attend, (axes,))).lower(joined).as_text()
    assert "1x1x4x6x10x" in text
    assert not re.search(r"<3x\dx4x6x10x", text)


@pytest.mark.parametrize("names", [("query", "page_table"), ("key", "value", "page_table"), ("value",)], ids="+".join)
def test_vmap_of_paged_attention(names):
    tables = np.array([[[0, 1], [1, 0]], [[1, 5], [-3, 0]], [[1, 1], [0, 0]]], np.int32)
    calls, joined, axes = variants([name for name in names if name != "page_table"], only=())
    axes["page_table"] = 0 if "page_table" in names else None
    joined["page_table"] = tables if "page_table" in names else tables[1]
    calls = [{**call, "page_table": tables[index if "page_table" in names else 1]} for index, call in enumerate(calls)]

    def paged(a):
        return jaxflash.paged_attention(
            a["query"], a["key"], a["value"], a["page_table"], [20, 14], precision="highest"
        )

    assert_close(jax.vmap(paged, (axes,))(joined), stack(map(paged, calls)))


def test_vmap_of_attention_varlen():
    calls, joined, axes = variants(("query", "key"), 2, batch=(), only=("sinks",))
    ends = np.array([[[0, 2, 6], [0, 7, 9]], [[0, 0, 5], [0, 4, 10]]], np.int32)

    @jax.jit
    @with_gradients
    def packed(a):
        options = {"is_causal": True, "sinks": a["sinks"], "return_residual": True}
        return jaxflash.attention_varlen(a["query"], a["key"], a["value"], *a["ends"], precision="highest", **options)

    mapped = jax.vmap(packed, ({**axes, "ends": 0},))({**joined, "ends": ends})
    assert_close(mapped, stack(packed({**call, "ends": end}) for call, end in zip(calls, ends, strict=True)))


def test_grad_of_scan_with_constant_slopes():
    arrays = make(only=("sinks", "alibi_slopes", "bias"))

    def layers(function, arrays):
        return jax.lax.scan(lambda query, _: function({**arrays, "query": query}), arrays["query"], length=2)

    actual, expected = (jax.jit(with_gradients(functools.partial(layers, f)))(arrays) for f in (attend, reference))
    assert_close(actual, expected)


def test_decoding_in_a_while_loop_equals_one_causal_call():
    query, key, value = make(only=(), queries=5, keys=5).values()
    call = functools.partial(jaxflash.attention, is_causal=True, precision="highest")

    def step(state):
        index, out = state
        token = jax.lax.dynamic_slice_in_dim(query, index, 1, 1)
        token = call(token, key, value, key_value_seq_lengths=index + 1, align="bottom_right")
        return index + 1, jax.lax.dynamic_update_slice_in_dim(out, token, index, 1)

    assert_close(jax.lax.while_loop(lambda state: state[0] < 5, step, (0, query))[1], call(query, key, value))


def test_hessian():
    arrays = make(only=("sinks",))

    def hessian(function):
        return jax.jit(jax.hessian(lambda sinks: loss(function({**arrays, "sinks": sinks}))))(arrays["sinks"])

    assert_close(hessian(attend), hessian(reference))


def test_the_reference_needs_no_flag_for_a_jvp():
    arrays = make(only=())
    _, tangent = jax.jit(lambda arrays: jax.jvp(lambda x: loss(reference(x)), (arrays,), (arrays,)))(arrays)
    assert_close(tangent, sum((both_passes(arrays)[1][name] * arrays[name]).sum() for name in arrays))


@pytest.mark.parametrize("policy, forward_calls", [(jaxflash.remat_policy, 1), (None, 2)], ids=["kept", "recomputed"])
def test_remat(policy, forward_calls):
    arrays = make(only=("bias", "sinks"))
    function = with_gradients(jax.checkpoint(attend, policy=policy))
    assert len(kernel_results(function, arrays)["forward"]) == forward_calls
    assert_close(jax.jit(function)(arrays), both_passes(arrays))


def test_kernels_give_only_what_is_read():
    arrays = make(only=("bias", "sinks", "scale"))

    def one_gradient(arrays):
        return jax.grad(lambda sinks: loss(attend({**arrays, "sinks": sinks})))(arrays["sinks"])

    assert kernel_results(lambda arrays: attend(arrays)[0], arrays) == {"forward": [1], "backward": []}
    assert kernel_results(one_gradient, arrays) == {"forward": [3], "backward": [1]}
    assert kernel_results(lambda arrays: both_passes(arrays)[1]["key"], arrays) == {"forward": [3], "backward": [1]}
    assert kernel_results(both_passes, arrays) == {"forward": [3], "backward": [6]}


def test_gradient_through_l_alone():
    arrays = make(only=("sinks",))
    actual, expected = (jax.jit(jax.grad(lambda a, f=f: f(a)[1].sum()))(arrays) for f in (attend, reference))
    assert_close(actual, expected)


def test_an_ordinary_call_is_one_operation():
    query, key = jax.ShapeDtypeStruct((2, 8, 4, 64), jnp.bfloat16), jax.ShapeDtypeStruct((2, 12, 2, 64), jnp.bfloat16)
    options = {"is_causal": True, "local_window_size": 3, "align": "bottom_right", "query_offset": -1, "scale": 0.1}
    text = jax.jit(functools.partial(jaxflash.attention, **options)).lower(query, key, key).as_text()
    assert re.findall(r"stablehlo\.(\w+)", text) == ["custom_call"]


def test_few_packed_sequences_need_no_loop():
    arrays = make((), only=())
    text = jax.jit(jaxflash.attention_varlen).lower(*arrays.values(), np.arange(17), np.arange(17)).as_text()
    assert "stablehlo.while" not in text


ANOTHER_PROCESS = """
import pathlib, sys, jax, jax.numpy as jnp, jaxflash
folder = pathlib.Path(sys.argv[1])
jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
query = jnp.sin(jnp.arange(64.0)).reshape(1, 4, 2, 8)
jaxflash.load_kernels()
exported = jax.export.deserialize(bytearray((folder / "export").read_bytes())).call(query)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
direct = jaxflash.attention(query, query, query)
print(sum(name.endswith("cache_hits") for name in events), bool((exported == direct).all()))
"""


def test_export_with_gradients():
    pytest.importorskip("flatbuffers")
    arrays = make()
    exported = jax.export.export(jax.jit(attend), disabled_checks=jaxflash.export_checks())(arrays)
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(arrays), attend(arrays))

    arrays = make(only=("bias", "sinks"))
    exported = jax.export.export(jax.jit(attend), disabled_checks=jaxflash.export_checks())(arrays)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_close(with_gradients(restored.call)(arrays), both_passes(arrays))


def test_another_process_runs_an_export_and_hits_the_persistent_cache(tmp_path):
    pytest.importorskip("flatbuffers")
    function = jax.jit(lambda query: jaxflash.attention(query, query, query))
    exported = jax.export.export(function, disabled_checks=jaxflash.export_checks())(jnp.zeros((1, 4, 2, 8)))
    (tmp_path / "export").write_bytes(exported.serialize())

    def run():
        environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, "-c", ANOTHER_PROCESS, str(tmp_path)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    assert [run(), run()] == [["0", "True"], ["1", "True"]]
