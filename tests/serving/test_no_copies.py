"""A compiled step holds no second copy of a pool, nor of any layer of it."""

import functools
import re

import jax
import numpy as np
import pytest
from contract import steps, support
from contract.calls import BF16, FP32
from contract.steps import E4M3, INT8
from jax.sharding import AxisType, NamedSharding

import jaxflash

PAGES, PAGE_SIZE, SIZE, LAYERS, TOKENS = 8192, 16, 128, 3, 8
HEAD_AXES = {"NHD": 2, "HND": 1, "head_major": 0, "interleaved": 2, "stacked": 3}
METADATA = np.zeros((2, 7), np.int32), np.array([100, 9], np.int32), np.array([0, 1, 8], np.int32)


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    if request.param == "cuda" and not support.has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU")
    with jax.default_device(support.device(request.param)):
        yield


def pool_shapes(layout, kv_heads, dtype, leading=(), mesh=None):
    """Of the two pools, and with 8 bits of their scales for each token."""
    marked = np.empty((5, 7, kv_heads, 1), bool)  # 5 and 7 stand for the pages and their size

    def shape(pool, trailing, dtype):
        sizes = [{5: PAGES, 7: PAGE_SIZE}.get(size, size) for size in pool.shape[:-1]]
        sharding = mesh and NamedSharding(mesh, jax.P(*[None] * (len(leading) + HEAD_AXES[layout]), "heads"))
        return jax.ShapeDtypeStruct((*leading, *sizes, *trailing), dtype, sharding=sharding)

    pools = steps.lay_out(layout, marked, marked)
    scales = jax.tree.map(lambda pool: shape(pool, (), FP32), pools) if dtype == INT8 else ()
    return *jax.tree.map(lambda pool: shape(pool, (SIZE,), dtype), pools), *scales


def layer_step(layout, cache, query, key, layer, **options):
    def scales(cache):
        return dict(zip(("key_scale", "value_scale"), cache[2:], strict=False))

    where = {"layout": layout, "layer": layer}
    cache = jaxflash.append_pages(*cache[:2], key, -key, *METADATA, **where, **scales(cache))
    return cache, jaxflash.ragged_paged_attention(query, *cache[:2], *METADATA, **where, **scales(cache), **options)


def compiled_model(layout, kv_heads, dtype=BF16, is_layered=True, mesh=None, **options):
    def model(cache, query, key):
        if not is_layered:
            return layer_step(layout, cache, query, key, None, **options)
        scan = lambda state, layer: (layer_step(layout, *state, key, layer, **options), None)  # noqa: E731
        return jax.lax.scan(scan, (cache, query), np.arange(LAYERS))[0]

    def tokens(heads):
        is_split = mesh and heads % mesh.size == 0
        sharding = mesh and NamedSharding(mesh, jax.P(None, "heads" if is_split else None))
        return jax.ShapeDtypeStruct((TOKENS, heads, SIZE), BF16, sharding=sharding)

    cache = pool_shapes(layout, kv_heads, dtype, (LAYERS,) * is_layered, mesh)
    if mesh and kv_heads == 1:
        cache = jax.tree.map(lambda pool: pool.update(sharding=NamedSharding(mesh, jax.P())), cache)
    return jax.jit(model, donate_argnums=0).lower(cache, tokens(8), tokens(kv_heads)).compile()


def assert_no_copy(compiled, least_bytes=PAGES * PAGE_SIZE * FP32.itemsize):
    """The least that could be copied is, by default, the scales of one head in one layer."""
    assert compiled.memory_analysis().temp_size_in_bytes < least_bytes
    # Inside a fusion these would take no memory, but as long as a copy.
    passes = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|convert|bitcast-convert|select)\(", compiled.as_text())
    assert all(np.prod(list(map(int, shape.split(",")))) < PAGES * PAGE_SIZE for shape in passes)


@pytest.mark.parametrize("layout", steps.LAYOUTS)
@pytest.mark.parametrize(
    ("kv_heads", "dtype", "is_layered"),
    [(2, INT8, True), (1, BF16, True), pytest.param(1, E4M3, False, marks=pytest.mark.slow)],
)
def test_a_step_works_in_place(layout, kv_heads, dtype, is_layered, platform):
    assert_no_copy(compiled_model(layout, kv_heads, dtype, is_layered))


@pytest.mark.parametrize("layout", ["head_major", "interleaved"])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_a_step_works_in_place_with_pallas(layout, dtype):
    if not support.runs_on_gpu("pallas"):
        pytest.skip("the interpreter copies its arrays")
    assert_no_copy(compiled_model(layout, 2, dtype, implementation="pallas"))


@pytest.mark.parametrize("layout", steps.LAYOUTS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("kv_heads", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_a_step_works_in_place_on_each_device(layout, axis_type, kv_heads):
    mesh = jax.make_mesh((2,), ("heads",), (axis_type,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):  # 8-bit integers, since XLA's scatter on a mesh of CPUs widens small floats
        assert_no_copy(compiled_model(layout, kv_heads, INT8, mesh=mesh))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_paged_attention_and_a_layer_of_a_dense_cache_are_read_in_place(kv_heads, platform):
    query = jax.ShapeDtypeStruct((2, 1, 8, SIZE), BF16)
    paged = jax.jit(jaxflash.paged_attention).lower(query, *pool_shapes("NHD", kv_heads, BF16), *METADATA[:2])
    assert_no_copy(paged.compile())
    cache = jax.ShapeDtypeStruct((LAYERS, 2, 4 * PAGES, kv_heads, SIZE), BF16)
    windowed = jax.jit(functools.partial(jaxflash.attention, local_window_size=(63, 0)))
    assert_no_copy(windowed.lower(query, cache, cache, layer=1).compile())
    # Without a window CUDA splits the keys, and their partial results take a few MB.
    one_head_of_one_entry = 4 * PAGES * SIZE * BF16.itemsize
    assert_no_copy(jax.jit(jaxflash.attention).lower(query, cache, cache, layer=1).compile(), one_head_of_one_entry)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("layout", ["head_major", "interleaved"])
def test_a_sharded_step_gives_the_values_of_one_device(layout, axis_type, on_the_host):
    step = steps.step([(1, 70), (9, 20)], heads=(8, 4), layout=layout, layers=2, cache=INT8, scales="token")
    arguments = step.call.arguments
    expected = jaxflash.ragged_paged_attention(**arguments)
    mesh = jax.make_mesh((2,), ("heads",), (axis_type,), devices=jax.devices("cpu")[:2])
    axes = dict.fromkeys(("key_pages", "value_pages", "key_scale", "value_scale"), 1 + HEAD_AXES[layout]) | {"query": 1}
    with jax.set_mesh(mesh):
        split = {name: jax.device_put(arguments[name], jax.P(*[None] * axis, "heads")) for name, axis in axes.items()}
        np.testing.assert_array_equal(jaxflash.ragged_paged_attention(**arguments | split), np.asarray(expected))
