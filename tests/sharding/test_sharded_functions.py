"""`score_mod` and `mask_mod` on meshes and round a ring: the indices that they get, and their arrays' gradients."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import assert_close, check, inputs, normal, plain, results
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxflash

pytestmark = [pytest.mark.filterwarnings("error::jaxflash.FallbackWarning"), pytest.mark.usefixtures("on_the_host")]
ARRAYS, TABLES = inputs(24, 24, size=8), (normal(3, 4, 9), normal(4, 2, 24), normal(5))
SPLIT = P("data", None, "model")


def make(of_diagonal, of_key, number):
    def score_mod(s, b, h, q, k):
        return s * (number + jnp.sin(q + b)) + of_diagonal[h, jnp.clip(k - q, -4, 4) + 4] + of_key[b, k]

    return {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: (k < 2 + b + h) | (q // 5 >= k // 5)}


def make_crowded(of_diagonal, of_key, number):
    """With more arrays than a kernel takes, which are joined."""

    def mask_mod(b, h, q, k):
        return sum(of_key[b][k] * of_key[b, q] + of_diagonal[h][k // 3] > limit for limit in (-1, 0, 1)) != 2

    return make(of_diagonal, of_key, number) | {"mask_mod": mask_mod}


both_makes = pytest.mark.parametrize("make", [make, pytest.param(make_crowded, marks=pytest.mark.slow)])


@both_makes
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_indices_are_global_on_a_mesh(kind, make):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])
    expected = results(plain, make, ARRAYS, TABLES)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(ARRAYS, NamedSharding(mesh, SPLIT))

        def attend(*arrays, **functions):
            out = jaxflash.attention(*arrays, **functions)
            return jax.sharding.reshard(out, P()) if kind == AxisType.Explicit else out

        assert_close(results(attend, make, arrays, TABLES), expected, "float32")
        forward = jax.jit(lambda arrays, tables: jaxflash.attention(*arrays, **make(*tables)))
        assert not re.search("all-gather|all-to-all", forward.lower(arrays, TABLES).compile().as_text())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
@pytest.mark.parametrize("reproducible", [False, True])
@both_makes
def test_lookups_follow_offsets_that_are_split(kind, reproducible, make):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])

    def with_offsets(offsets, *tables):
        return make(*tables) | {"query_offset": offsets}

    def attend(*arrays, **functions):
        out = jaxflash.attention(*arrays, **functions, reproducible=reproducible)
        return jax.sharding.reshard(out, P()) if kind == AxisType.Explicit else out

    offsets = np.int32([0, 3])
    expected = results(plain, with_offsets, ARRAYS, (offsets, *TABLES))
    with jax.set_mesh(mesh):
        arrays, offsets = jax.device_put(ARRAYS, SPLIT), jax.device_put(offsets, P("data"))
        assert_close(results(attend, with_offsets, arrays, (offsets, *TABLES)), expected, "float32")


@pytest.mark.slow
@both_makes
def test_batch_and_head_are_local_inside_shard_map(make):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))

    def mapped(*arrays, **options):
        attend = functools.partial(jaxflash.attention, **options)
        return jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(*arrays)

    def one_by_one(*arrays, **functions):
        return jnp.concatenate([plain(*(array[b, None] for array in arrays), **functions) for b in range(2)])

    check("cpu", make, ARRAYS, *TABLES, attend=mapped, oracle=one_by_one)


@pytest.mark.parametrize("layout", [pytest.param("contiguous", marks=pytest.mark.slow), "zigzag"])
@both_makes
def test_positions_count_in_the_whole_ring(layout, make):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], ("ring",))

    def shard(*arrays, **options):
        if layout == "zigzag":
            arrays = [jaxflash.to_zigzag(array, axis_name="ring") for array in arrays]
        out = jaxflash.ring_attention(
            *arrays, axis_name="ring", layout=layout, reproducible=layout == "contiguous", **options
        )
        return jaxflash.from_zigzag(out, axis_name="ring") if layout == "zigzag" else out

    def ring(*arrays, **options):
        split = P(None, "ring")
        return jax.shard_map(functools.partial(shard, **options), mesh=mesh, in_specs=split, out_specs=split)(*arrays)

    check("cpu", make, ARRAYS, *TABLES, attend=ring)
