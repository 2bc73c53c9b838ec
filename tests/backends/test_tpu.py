"""The TPU backend: splash attention interpreted on the CPU, and lowered for a TPU that is not there.

`pytest tests/contract --backends tpu -m ""` runs the whole shared suite on it.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.calls import FP32, dense
from contract.cases import CASES
from contract.checking import check
from contract.running import program, traced_inputs
from jax.sharding import AxisType

import jaxflash
from jaxflash.backends.tpu.blocks import Visibility
from jaxflash.core.spec import Operands, Spec

pytestmark = pytest.mark.usefixtures("on_the_host")

KERNELS = ["dkv", "dq", "fwd"]
SAMPLE = """gpt_oss_window float32 wild_lengths wild_offsets_in_window wild_ids wild_decode varlen_cross
    head_20_value_3 bottom_right_empty_rows segments_shuffled_pair sinks_extreme sharp_scores scale_traced softcap"""


def test_every_option_together():
    options = {"local_window_size": (70, 20), "query_offset": [3, -40], "softcap": 3.0, "sinks": True}
    lengths = {"query_seq_lengths": [140, 90], "key_value_seq_lengths": [100, 150]}
    check(dense(140, 150, (2, 1), d=16, return_residual=True, **options, **lengths), "tpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE.split())
def test_shared_case(name):
    check(CASES[name](), "tpu")


@pytest.mark.slow
def test_huge_equal_logits_share_the_weight():
    call = dense(40, heads=(1, 1), batch=(1,), d=4, dtype=FP32, wanted=("value",))
    call.arguments["query"][:] = call.arguments["key"][:] = 2.0**13
    check(call, "tpu")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["ring", "automatic mesh"])
def test_on_several_devices(where):
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 64, 2, 8), np.float32)
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    split = jax.P(None, "x") if where == "ring" else jax.P("x")
    options = {"is_causal": True, "sinks": np.ones(2, np.float32)}

    def attend(*arrays):
        if where == "ring":
            return jaxflash.ring_attention(*arrays, axis_name="x", implementation="tpu", **options)
        return jaxflash.attention(*arrays, implementation="tpu", **options)

    def gradients(function):
        return jax.jit(jax.grad(lambda arrays: jnp.sin(function(*arrays)).sum()))

    function = jax.shard_map(attend, mesh=mesh, in_specs=split, out_specs=split) if where == "ring" else attend
    arrays = jax.device_put((query, key, value), jax.NamedSharding(mesh, split))
    compiled = gradients(function).lower(arrays).compile()
    assert "all-gather" not in compiled.as_text()
    expected = gradients(lambda *arrays: jaxflash.attention(*arrays, **options))((query, key, value))
    np.testing.assert_allclose(compiled(arrays), expected, atol=2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_the_lists_hold_every_block_with_a_visible_pair_once(seed):
    rng = np.random.default_rng(seed)
    queries, keys = 700, 900
    left, right = (int(side) if side < 300 else None for side in rng.integers(400, size=2))
    offsets = rng.integers(-200, 400, queries if seed % 4 == 0 else 1, np.int32)
    ids = [np.sort(rng.integers(-1, 3, tokens, np.int32)) for tokens in (queries, keys)]
    arrays = (np.empty((tokens, 1, 1)) for tokens in (queries, keys, keys))
    operands = Operands(*arrays, offsets=offsets, query_segments=ids[0], key_segments=ids[1])

    @jax.jit
    def lists(operands):
        visibility = Visibility(Spec(left=left, right=right), operands)
        return [info[:3:2] for info in (visibility.keys_of_queries(), visibility.queries_of_keys())]

    distance = (np.arange(queries) + offsets)[:, None] - np.arange(keys)
    visible = (ids[0][:, None] == ids[1]) & (ids[1] >= 0)
    visible &= (distance <= (np.inf if left is None else left)) & (-distance <= (np.inf if right is None else right))
    needed = {tuple(pair) for pair in np.unique(np.argwhere(visible) // 128, axis=0)}
    (key_blocks, runs), (query_blocks, runs_by_key) = jax.device_get(lists(operands))
    by_query = [(i, key_blocks[0, i, step]) for i, step in np.argwhere(runs[0])]
    by_key = [(query_blocks[0, step, j], j) for step, j in np.argwhere(runs_by_key[0])]
    assert by_query == sorted(set(by_query)) == sorted(by_key)
    assert needed <= set(by_query)
    assert len(by_query) < 6 * 8


def lowered_kernels(function, *arguments):
    """The splash kernels in a program for a TPU. Lowering turns them into Mosaic, which only a TPU compiles further."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    return sorted(re.findall(r'@tpu_custom_call.*kernel_name = "splash_mha_([a-z]+)', text))


@pytest.mark.filterwarnings("error::jaxflash.FallbackWarning")
@pytest.mark.parametrize(
    "name", ["gpt_oss", *(pytest.param(name, marks=pytest.mark.slow) for name in ("varlen_cross", "float32_head_256"))]
)
def test_a_tpu_gets_splash_attention(name):
    call = CASES[name]()
    assert lowered_kernels(program(call, None), traced_inputs(call)) == KERNELS


@pytest.mark.parametrize(
    ("sizes", "last_axis", "expected"),
    [
        ((2, 2), AxisType.Explicit, ["fwd"]),
        ((2, 1), AxisType.Auto, ["fwd"]),
        ((2, 2), AxisType.Auto, []),  # left to XLA, which cannot split a Pallas kernel
    ],
)
def test_lowering_for_a_mesh_of_tpus(sizes, last_axis, expected):
    devices = jax.devices("cpu")[: np.prod(sizes)]
    mesh = jax.make_mesh(sizes, ("data", "model"), (AxisType.Explicit, last_axis), devices=devices)
    array = jax.ShapeDtypeStruct((2, 8192, 4, 128), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    assert lowered_kernels(lambda x: jaxflash.attention(x, x, x, is_causal=True), array) == expected


def test_what_splash_lacks_runs_blockwise_with_a_warning():
    array = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    with pytest.warns(jaxflash.FallbackWarning, match="tpu backend cannot serve this call.*alibi_slopes"):
        assert not lowered_kernels(lambda x: jaxflash.attention(x, x, x, alibi_slopes=np.ones(2)), array)
