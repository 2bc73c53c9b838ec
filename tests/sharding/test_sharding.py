"""Meshes of 8 host devices: the results of one device, and no gather."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close, attend, loss, make, with_gradients
from jax import P
from jax.sharding import AxisType

import jaxflash
from jaxflash.backends.cuda import compiler
from jaxflash.sharding import automatic

pytestmark = [pytest.mark.filterwarnings("error::jaxflash.FallbackWarning"), pytest.mark.usefixtures("on_the_host")]

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
MIXED = (AxisType.Explicit, AxisType.Auto)
# With "exported", the call is split by XLA alone, whatever copies that takes.
ROUTES = ["automatic", "explicit", "exported"]
RESHARDING = re.compile("all-gather|all-to-all|collective-permute")
AXES = {
    **dict.fromkeys(("query", "key", "value"), ("data", None, "model")),
    **dict.fromkeys(("bias", "mask"), ("data", "model")),
    **dict.fromkeys(("sinks", "alibi_slopes", "scale", "dropout_rng"), ()),
}


def make_mesh(types=AUTO, shape=(2, 4)):
    return jax.make_mesh(shape, ("data", "model"), types, devices=jax.devices("cpu")[: np.prod(shape)])


def specs_for(arrays, mesh):
    """Batch on "data" and heads on "model", wherever they divide."""
    return {
        name: P(*(
            axis if axis and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(AXES.get(name, ("data",)), array.shape, strict=False)
        ))
        for name, array in arrays.items()
    }  # fmt: skip


def place(arrays, mesh, **specs):
    specs = {**specs_for(arrays, mesh), **specs}
    return {name: jax.device_put(array, jax.NamedSharding(mesh, specs[name])) for name, array in arrays.items()}


def run_split(function, arrays, route="automatic", mesh=None, **specs):
    """The results of a function on sharded arrays, and its compiled program."""
    mesh = mesh or make_mesh(EXPLICIT if route == "explicit" else AUTO)
    arrays = place(arrays, mesh, **specs)
    with jax.set_mesh(mesh):
        if route == "exported":
            export = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=jaxflash.export_checks())
            function = export(arrays).call
        compiled = jax.jit(function).lower(arrays).compile()
        return compiled(arrays), compiled.as_text()


def check_split(function, arrays, *route, **specs):
    results, program = run_split(function, arrays, *route, **specs)
    assert_close(results, jax.jit(function)(arrays))
    assert not RESHARDING.findall(program)
    return results, program


def kernel_calls(program):
    """The sizes of each kernel call's results and operands."""
    lines = (line for line in program.splitlines() if 'custom_call_target="jaxflash' in line)
    shapes = (re.findall(r"\w\[([\d,]+)\]", line.split("metadata=")[0].split("backend_config=")[0]) for line in lines)
    return [[int(np.prod([int(size) for size in shape.split(",")])) for shape in call] for call in shapes]


both_passes = with_gradients(attend)


@pytest.mark.parametrize("route", ROUTES)
def test_every_option_splits_by_batch_and_heads(route):
    arrays = make((8,), 16, 8)
    ((out, _), _), program = check_split(both_passes, arrays, route)
    assert out.sharding.shard_shape(out.shape) == (4, 6, 4, 8)
    assert [sizes[0] for sizes in kernel_calls(program)] == [out.size // 8] * 2


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("bias, mask", [((1, 4), (8, 1)), ((8, 1), (1, 4)), ((1, 1), (1, 1))], ids=str)
def test_broadcast_bias_and_mask(route, bias, mask):
    check_split(both_passes, make((8,), 4, 4, bias=bias, mask=mask, only=("bias", "mask", "sinks")), route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("heads, kv_heads", [(8, 1), (8, 2), (12, 6)])
def test_more_head_shards_than_kv_heads(route, heads, kv_heads):
    arrays = make((2,), heads, kv_heads, only=("sinks",))
    if route == "exported" and kv_heads > 1:
        # XLA may gather the KV heads that only some devices share, or their gradients.
        assert_close(run_split(both_passes, arrays, route)[0], jax.jit(both_passes)(arrays))
    else:
        check_split(both_passes, arrays, route)


@pytest.mark.parametrize("route", ["automatic", "explicit"])
def test_data_parallelism_copies_neither_keys_nor_bias(route):
    arrays = make((8,), 8, 1, bias=(1, 1), only=("bias",))
    mesh = make_mesh(EXPLICIT if route == "explicit" else AUTO, (8, 1))
    _, program = check_split(attend, arrays, route, mesh)
    query, key, value = (arrays[name].size // 8 for name in ("query", "key", "value"))
    assert [sizes[-4:] for sizes in kernel_calls(program)] == [[query, key, value, arrays["bias"].size]]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_paged(route, kv_heads):
    arrays = make((4,), 8, kv_heads, only=("sinks",))
    arrays["page_table"] = jnp.array([[0, 1], [3, 2], [2, 2], [1, 9]])
    arrays["lengths"] = jnp.array([20, 13, 7, 10])

    def paged(a):
        return jaxflash.paged_attention(
            a["query"], a["key"], a["value"], a["page_table"], a["lengths"], sinks=a["sinks"]
        )

    pages = P(None, None, "model" if kv_heads > 1 else None)
    check_split(paged, arrays, route, key=pages, value=pages)


@pytest.mark.parametrize("route", ["automatic", "explicit"])
def test_varlen_and_merge_split_by_heads(route):
    arrays = {**make((), 8, 4, only=("sinks",)), "ends": jnp.array([[0, 2, 6], [0, 7, 9]])}

    def packed(a):
        options = {"is_causal": True, "sinks": a["sinks"], "return_residual": True}
        part = jaxflash.attention_varlen(a["query"], a["key"], a["value"], *a["ends"], **options)
        return jaxflash.merge(part, part)

    heads = dict.fromkeys(("query", "key", "value"), P(None, "model"))
    check_split(with_gradients(packed), arrays, route, ends=P(), **heads)


@pytest.mark.parametrize("route", ROUTES)
def test_vmap_over_a_sharded_axis(route):
    arrays = make((4,), 4, 4, bias=(4,), only=("bias", "sinks"))
    axes = {"query": 0, "key": 0, "value": 0, "bias": None, "sinks": None}
    check_split(with_gradients(jax.vmap(attend, (axes,))), arrays, route, bias=P("model"))


@pytest.mark.parametrize("route", ["automatic", "explicit"])
def test_sharded_sinks_slopes_and_dropout_keys(route):
    arrays = make((2,), 4, 4, only=("sinks", "alibi_slopes"))
    arrays["dropout_rng"] = jax.random.split(jax.random.key(0), (2, 4))
    check_split(both_passes, arrays, route, sinks=P("model"), alibi_slopes=P("model"), dropout_rng=P("data", "model"))


@pytest.mark.parametrize("route", ["automatic", "explicit"])
@pytest.mark.parametrize("name", ["pallas", "reference"])
def test_other_implementations(route, name):
    function = with_gradients(functools.partial(attend, implementation=name))
    arrays = make((2,), 4, 4 if name == "reference" else 2, bias=(1, 4), only=("bias", "sinks"))
    results, program = run_split(function, arrays, route)
    assert_close(results, jax.jit(both_passes)(arrays))
    if name == "pallas":
        assert not RESHARDING.findall(program)


def test_mesh_with_both_kinds_of_axes():
    check_split(both_passes, make((4,), 8, 4, bias=(1, 1), only=("bias", "sinks")), "mixed", make_mesh(MIXED))


def test_mesh_whose_size_is_no_power_of_two():
    check_split(both_passes, make((3,), 4, 1, bias=(1, 4), only=("bias",)), "automatic", make_mesh(AUTO, (3, 2)))


@pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
def test_eager_call_outside_set_mesh(types):
    arrays = make((2,), 4, 2, only=("sinks",))
    results = attend(place(arrays, make_mesh(types)))
    assert_close(results, attend(arrays))
    assert results[0].sharding.shard_shape(results[0].shape) == (1, 6, 1, 8)


@pytest.mark.parametrize("route", ROUTES)
def test_sharded_tokens_are_gathered_and_right(route):
    arrays = make((2,), 4, 2, only=("bias",), queries=8, keys=12)
    tokens = dict.fromkeys(("query", "key", "value"), P("data", "model"))
    results, _ = run_split(both_passes, arrays, route, bias=P("data", None, "model"), **tokens)
    assert_close(results, jax.jit(both_passes)(arrays))


@pytest.mark.parametrize("route", ["automatic", "exported"])
def test_uneven_constraint_is_right(route):
    arrays = make((6,), 2, 2, bias=(1, 2), only=("bias",))

    def constrained(arrays):
        constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=P("model"))
        return constrain(attend({**arrays, "query": constrain(arrays["query"])}))

    assert_close(run_split(with_gradients(constrained), arrays, route)[0], jax.jit(both_passes)(arrays))


@pytest.mark.parametrize("route", ["automatic", "explicit"])
@pytest.mark.parametrize("empty", ["queries", "keys"])
def test_empty_arrays(route, empty):
    arrays = make((2,), 4, 2, only=("sinks",), **{empty: 0})
    assert_close(run_split(both_passes, arrays, route)[0], jax.jit(both_passes)(arrays))


def test_second_derivative_on_an_explicit_mesh():
    arrays = make((2,), 4, 4, only=("sinks",))
    function = with_gradients(lambda arrays: (both_passes(arrays)[1]["query"], arrays["sinks"]))
    assert_close(run_split(function, arrays, "explicit")[0], jax.jit(function)(arrays))


@pytest.mark.parametrize(
    "manual, check_vma, name",
    [
        ({"data", "model"}, True, None),
        ({"data", "model"}, False, None),
        ({"data"}, True, None),
        ({"data", "model"}, True, "pallas"),
    ],
    ids=["check_vma", "no_check_vma", "partly_manual", "pallas"],
)
def test_shard_map_sums_the_gradients_of_shared_arrays(manual, check_vma, name):
    arrays = make((4,), 8, 4, bias=(1, 8), mask=(4, 1))
    del arrays["dropout_rng"]
    mesh = make_mesh()
    heads = P("model")
    specs = {**specs_for(arrays, mesh), "sinks": heads, "alibi_slopes": heads}
    specs, out = jax.tree.map(lambda spec: P(*(a if a in manual else None for a in spec)), (specs, specs["query"]))
    local = functools.partial(attend, implementation=name)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=out, axis_names=manual, check_vma=check_vma)
    results, program = run_split(with_gradients(mapped), arrays, sinks=heads, alibi_slopes=heads)
    assert_close(results, jax.jit(both_passes)(arrays))
    assert "all-gather" not in program


def test_pmap():
    arrays = make((4, 1), only=("bias", "key_value_seq_lengths", "sinks"))
    axes = {**dict.fromkeys(arrays, 0), "sinks": None}
    mapped = jax.pmap(both_passes, in_axes=(axes,), devices=jax.devices("cpu")[:4])
    assert_close(mapped(arrays), jax.jit(jax.vmap(both_passes, (axes,)))(arrays))


def test_programs_that_share_a_callback_outlive_each_other():
    arrays = make((2,), 4, 1, only=())
    placed = place(arrays, make_mesh())
    first = jax.jit(lambda arrays: loss(attend(arrays))).lower(placed)
    second = jax.jit(lambda arrays: -loss(attend(arrays))).lower(placed)
    del first
    jax.clear_caches()
    assert_close(second.compile()(placed), -loss(attend(arrays)))


CACHED = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", sys.argv[2] == "without_pointers")
import jaxflash, sharding.test_sharding as t
arrays = t.place(t.make((2,), 4, 1, bias=(1, 1), only=("bias",)), t.make_mesh())
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
for is_causal in (False, True):
    out = jaxflash.attention(**arrays, is_causal=is_causal)
    print(sum(name.endswith("cache_hits") for name in events), jax.device_get(out).sum())
"""


@pytest.mark.parametrize("mode", ["default", pytest.param("without_pointers", marks=pytest.mark.slow)])
def test_persistent_cache_hits_on_an_automatic_mesh(tmp_path, mode):
    def run():
        command = [sys.executable, "-c", CACHED, str(tmp_path), mode]
        environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
        process = subprocess.run(
            command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return zip(*(line.split() for line in process.stdout.splitlines()), strict=True)

    (first_hits, first_sums), (second_hits, second_sums) = run(), run()
    assert (first_hits, second_hits) == (("0", "0"), ("1", "2"))
    assert first_sums == second_sums
    assert first_sums[0] != first_sums[1]


def test_a_changed_kernel_outside_the_package_renames_the_call(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "KERNELS", tmp_path)
    digests = set()
    for text in ("before", "after"):
        (tmp_path / "forward.cu").write_text(text)
        digests.add(automatic._source_digest.__wrapped__())
    assert len(digests) == 2
