"""Lengths and packed sequences go to the VarLen operators, and no call takes memory for every query and key."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.calls import dense, segments, varlen
from contract.cases import CAUSAL, lengths
from contract.checking import check

import jaxflash
from jaxflash.backends.ascend import packing
from jaxflash.backends.ascend.operators import GRADIENT_OF, SCORE, SCORE_V2, VARLEN_V2, VARLEN_V4

pytestmark = pytest.mark.usefixtures("ascend_stand_in", "on_the_host")

DECODE = CAUSAL | {"align": "bottom_right"}
NO_MASK, DENSE = (0, "none"), (0, "dense")
TOP_LEFT, BOTTOM_RIGHT, BAND = ((mode, "compressed") for mode in (2, 3, 4))
SMALL = {"d": 16, "return_residual": True}
padded, packed = functools.partial(dense, 9, 14, **SMALL), functools.partial(varlen, **SMALL)


def ids(*rows):
    return {"segment_ids": np.array(rows, np.int32)}


def _check(stand_in, call, operator, sparsity):
    check(call, "ascend")
    assert stand_in.ran() == (GRADIENT_OF[operator] if call.wanted else operator, sparsity)


# fmt: off
PACKED = {
    "lengths": (padded(batch=(3,), **lengths([9, 4, 2], [0, 11, 14])), VARLEN_V4, NO_MASK),
    "causal lengths": (padded(**CAUSAL, key_value_seq_lengths=[3, 99], wanted=()), VARLEN_V4, TOP_LEFT),
    "empty rows": (padded(**DECODE, **lengths([2, 9], [14, 5]), sinks=True, wanted=()), VARLEN_V4, BOTTOM_RIGHT),
    "sequences in a window": (packed([0, 0, 5, 6, 17], tail=2, local_window_size=(3, 1)), VARLEN_V4, BAND),
    "more queries than keys": (packed([0, 6, 9], [0, 2, 7], **CAUSAL, wanted=()), VARLEN_V4, TOP_LEFT),
    "ALiBi": (dense(6, **SMALL, **CAUSAL, **ids([3, 3, 1, 1, 1, -1], [-1, 0, 0, 0, 0, 2]), alibi_slopes="bn"),
              VARLEN_V2, BOTTOM_RIGHT),
    "inference": (dense(9, d=16, wanted=(), segment_ids=segments(3, padded=True)), VARLEN_V4, NO_MASK),
}
NOT_PACKED = {
    "interleaved ids": (dense(5, batch=(1,), **SMALL, **ids([1, 1, 0, 1, 1])), SCORE, DENSE),
    "ids in another order": (dense(2, batch=(1,), **SMALL, wanted=(), segment_ids=(np.array([[0, 1]]),
                                                                                  np.array([[1, 0]]))), SCORE, DENSE),
    "a window beyond the keys": (padded(local_window_size=2, key_value_seq_lengths=[14, 5], wanted=()), SCORE, DENSE),
    "ALiBi over more keys": (packed([0, 3, 5], [0, 4, 9], **DECODE, alibi_slopes=True, wanted=()), SCORE_V2, DENSE),
    "a window of one key": (packed([0, 3, 5], local_window_size=0, sinks=True), SCORE, DENSE),
}
# fmt: on


@pytest.mark.parametrize("name", PACKED)
def test_packed(ascend_stand_in, name):
    _check(ascend_stand_in, *PACKED[name])


@pytest.mark.parametrize("name", NOT_PACKED)
def test_what_no_sparse_mode_describes_takes_a_mask(ascend_stand_in, name):
    _check(ascend_stand_in, *NOT_PACKED[name])


def test_nothing_is_launched_where_no_query_sees_a_key(ascend_stand_in):
    with ascend_stand_in.counting() as counted:
        check(padded(**lengths([0, 4], [3, 0]), wanted=()), "ascend")
    assert not counted["aclrtSynchronizeStream"]


def test_more_sequences_than_the_operator_takes(ascend_stand_in):
    attend = jax.jit(functools.partial(jaxflash.attention, implementation="ascend"))
    array = np.random.default_rng(0).standard_normal((packing.MAX_SEQUENCES + 1, 1, 16), np.float32)
    for first_id, operator in ((-1, VARLEN_V4), (0, SCORE)):
        out = attend(array, array, array, segment_ids=first_id + np.arange(len(array)))
        np.testing.assert_array_equal(out[1:], array[1:])
        assert ascend_stand_in.ran()[0] == operator


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_geometry(ascend_stand_in, seed):
    """One program, with many values for all that decides the route while it runs."""
    rng = np.random.default_rng(seed)
    window = [(None, 0), (2, 0), (None, 2), (1, 2), (3, None), (None, None)][seed]

    def attend(implementation, arrays, options):
        def loss(*arrays):
            return jnp.sin(
                jaxflash.attention(*arrays, local_window_size=window, implementation=implementation, **options)
            ).sum()

        return jax.value_and_grad(loss, (0, 1, 2))(*arrays)

    ours, reference = (jax.jit(functools.partial(attend, name)) for name in ("ascend", "reference"))
    arrays, operators = list(rng.standard_normal((3, 2, 6, 2, 16), np.float32)), set()
    for _ in range(200):
        query_ids, key_ids = (np.sort(one) if rng.random() < 0.9 else one for one in rng.integers(-1, 3, (2, 2, 6)))
        options = {
            "segment_ids": (query_ids, query_ids if rng.random() < 0.5 else key_ids),
            "query_offset": rng.integers(-3, 4, 2) * (rng.random() < 0.5),
            **lengths(*rng.integers(-1, 12, (2, 2))),
        }
        got = jax.block_until_ready(ours(arrays, options))
        operators.add(ascend_stand_in.ran()[0])
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, reference(arrays, options))
    assert operators == {GRADIENT_OF[VARLEN_V4], GRADIENT_OF[SCORE]}


@pytest.mark.parametrize(
    "options", [{}, {"dropout_rate": 0.1, "alibi_slopes": np.ones(1, np.float32)}], ids=["plain", "in strips"]
)
def test_memory_is_linear(options):
    def loss(array, cu_seqlens):
        keywords = {"is_causal": True, "dropout_rng": jax.random.key(0), "implementation": "ascend", **options}
        return jaxflash.attention_varlen(array, array, array, cu_seqlens, **keywords).astype(jnp.float32).sum()

    tokens = 2**18
    shapes = jax.ShapeDtypeStruct((tokens, 1, 16), jnp.bfloat16), jax.ShapeDtypeStruct((9,), jnp.int32)
    compiled = jax.jit(jax.grad(loss)).lower(*shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 32
