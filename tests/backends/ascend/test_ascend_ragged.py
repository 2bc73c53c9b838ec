"""A ragged batch reads its pool in place, in a launch for its decodes and one for the rest."""

import jax
import numpy as np
import pytest
from contract.calls import FP16, FP32
from contract.checking import Expected
from contract.running import run
from contract.steps import GARBAGE, step

import jaxflash
from jaxflash.backends.ascend.operators import FUSED_INFER
from jaxflash.backends.ascend.ragged import PIECE_TOKENS, SPARE_PIECES

pytestmark = pytest.mark.usefixtures("ascend_stand_in", "on_the_host")

# New tokens and length. The sequence with no new token leaves the pool room for the pages that pieces share.
MIXED = [(1, 200), (0, 900), (PIECE_TOKENS + 12, 300), (1, 1), (0, 0), (9, 4), (2, 0), (33, 33), (1, 129)]
SMALL = {"heads": (2, 1), "d": 16, "page_size": 128}

# The options, and how many launches they take.
STEPS = {
    "mixed": (dict(sequences=MIXED, spare_sequences=2, sinks=True, return_residual=True), 2),
    "window": (dict(sequences=MIXED, local_window_size=40, dtype=FP16), 2),
    "not causal": (dict(sequences=MIXED, is_causal=False), 2),
    "decodes": (dict(sequences=[(1, 130), (1, 7)]), 1),
    "many short sequences": (dict(sequences=[(2, 5)] * (SPARE_PIECES + 2)), 2),
    "small pages": (dict(sequences=[(3, 40), (0, 200), (2, 1), (1, 17)], page_size=16, local_window_size=20), 1),
    "later keys": (dict(sequences=[(5, 140), (0, 1500), (4, 1)], is_causal=False, local_window_size=(9, 2)), 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_step(ascend_stand_in, name):
    options, launches = STEPS[name]
    one = step(**SMALL | options)
    with ascend_stand_in.counting() as counted:
        Expected(one.dense).judge(run(one.call, "ascend"), "ascend")
    assert counted[FUSED_INFER] == launches


def test_garbage_metadata_breaks_none_of_the_operators_rules():
    """Every value in the pool is 1, so each row is 1 if it sees any key, and otherwise 0."""
    arguments = step([(1, 200), (5, 140), (3, 3)], **SMALL, spare_sequences=1, local_window_size=99).call.arguments
    arguments |= {name: np.ones_like(arguments[name]) for name in ("query", "key_pages", "value_pages")}
    rng = np.random.default_rng(0)
    for _ in range(30):
        garbled = dict(arguments)
        for name in ("page_table", "key_value_seq_lengths", "cu_seqlens_q", "num_seqs"):
            shape = arguments[name].shape
            wrong = rng.choice([*GARBAGE, *range(12)], shape)
            garbled[name] = np.where(rng.random(shape) < 0.3, wrong, arguments[name]).astype(np.int32)
        assert np.isin(
            np.asarray(jaxflash.ragged_paged_attention(**garbled, implementation="ascend"), FP32), (0, 1)
        ).all()


@pytest.mark.parametrize("mapped", ["key_value_seq_lengths", "value_pages"])
def test_vmap(mapped):
    one = step([(1, 130), (4, 9)], **SMALL).call.arguments

    def attend(array):
        return jaxflash.ragged_paged_attention(**one | {mapped: array}, implementation="ascend").astype(FP32)

    arrays = np.stack([one[mapped], one[mapped] - np.ones((), one[mapped].dtype)])
    np.testing.assert_array_equal(jax.jit(jax.vmap(attend))(arrays), np.stack([attend(array) for array in arrays]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": FP32}, "bfloat16 or float16"),
        ({"page_size": 8}, "a multiple of 16, but got 8"),
        ({"alibi_slopes": True}, "no alibi_slopes"),
        ({"layout": "HND"}, "does not offer layout"),
    ],
)
def test_what_it_cannot_read_in_place_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        run(step([(2, 9)], **SMALL | options).call, "ascend")
