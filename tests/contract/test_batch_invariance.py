"""With `batch_invariant`, a sampler and a trainer get the same bits, however each of them arranges the tokens."""

import functools

import jax
import numpy as np
import pytest

import jaxflash
from contract import steps
from contract.calls import BF16, FP32, dense, normal, varlen
from contract.checking import check

INVARIANT_BACKENDS = ("cpu", "cuda", "cuda_sm80")
LENGTHS = (700, 1, 131, 64, 290)
TOKENS, SLOTS = 256, 6  # of each of the sampler's steps
SETTINGS = {
    # With so large a scale, some rows raise their pivots in tiles where their neighbours do not.
    "plain": dict(d=128, dtype=BF16, heads=(4, 1), options=dict(scale=0.7)),
    "options": dict(d=40, dtype=FP32, heads=(4, 2), options=dict(local_window_size=150, softcap=9.0)),
}
FUNCTIONS = {
    "score_mod": lambda score, batch, head, query, key: score - abs(query - key) / 50,
    "mask_mod": lambda batch, head, query, key: (query // 128 == key // 128) | (key % 200 < 9),
}


@pytest.fixture
def invariant(implementation):
    if implementation not in INVARIANT_BACKENDS:
        pytest.skip("does not offer batch_invariant")
    return dict(implementation=implementation, batch_invariant=True, is_causal=True, return_residual=True)


def documents(d, dtype, heads, options):
    """Queries, keys and values, with the documents end to end."""
    rng = np.random.default_rng(0)
    return [normal(rng, (sum(LENGTHS), count, d), dtype) for count in (heads[0], heads[1], heads[1])]


def sample(arrays, rng, page_size, layout, **options):
    """Each token's `(out, L)`, from steps that hold chunks of random sizes of a random few of the documents."""
    query, key, value = arrays
    firsts, entries = np.cumsum([0, *LENGTHS]), -(-max(LENGTHS) // page_size)
    table = rng.permutation(len(LENGTHS) * entries).reshape(-1, entries).astype(np.int32)
    owner = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    index = np.arange(len(query)) - firsts[owner]
    pools = [steps.spoiled((table.size, page_size, *x.shape[1:]), x.dtype) for x in (key, value)]
    for pool, rows in zip(pools, (key, value), strict=True):
        pool[table[owner, index // page_size], index % page_size] = rows
    pools = jax.device_put(steps.lay_out(layout, *pools))

    out, lse, done = np.zeros_like(query), np.zeros(query.shape[:2], FP32), np.zeros(len(LENGTHS), int)
    while (left := LENGTHS - done).any():
        order = rng.permutation(len(LENGTHS))
        counts = np.minimum(rng.choice([0, 1, 1, 3, 17, 50, 200], len(order)), left[order])
        starts = np.minimum(np.cumsum([0, *counts]), TOKENS)
        done[order] += np.diff(starts)
        ends = zip(firsts[order] + done[order], np.diff(starts), strict=True)
        rows = np.concatenate([np.arange(end - count, end) for end, count in ends])
        metadata = [np.resize(x, (size, *x.shape[1:])) for x, size in ((table[order], SLOTS), (done[order], SLOTS))]
        padded = np.concatenate([query[rows], query[: TOKENS - len(rows)]])
        results = jaxflash.ragged_paged_attention(
            padded, *pools, *metadata, np.resize(starts, SLOTS + 1), num_seqs=len(order), layout=layout, **options
        )
        out[rows], lse[rows] = (np.asarray(result)[: len(rows)] for result in results)
    return out, lse


def assert_same_bits(got, expected):
    for name, one, other in zip(("out", "L"), got, expected, strict=True):
        differs = (np.asarray(one).view(np.uint8) != np.asarray(other).view(np.uint8)).reshape(len(one), -1).any(-1)
        assert not differs.any(), f"{name} differs in {differs.sum()} tokens, first {np.flatnonzero(differs)[:9]}"


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("page_size, layout", [(16, "NHD"), (7, "stacked"), (256, "HND")])
def test_a_sampler_gets_the_bits_of_a_packed_trainer(setting, page_size, layout, invariant):
    arrays, options = documents(**setting), invariant | setting["options"]
    trained = jaxflash.attention_varlen(*arrays, np.cumsum([0, *LENGTHS]), **options)
    assert_same_bits(sample(arrays, np.random.default_rng(page_size), page_size, layout, **options), trained)


def test_so_it_does_with_the_two_functions(invariant):
    arrays, options = documents(64, BF16, (2, 2), {}), invariant | FUNCTIONS
    trained = jaxflash.attention_varlen(*arrays, np.cumsum([0, *LENGTHS]), **options)
    assert_same_bits(sample(arrays, np.random.default_rng(0), 16, "NHD", **options), trained)


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_every_form_of_a_call_gives_the_same_bits(setting, invariant):
    arrays, options = documents(**setting), invariant | setting["options"]
    attend = functools.partial(jaxflash.attention, **options)
    packed = attend(*arrays, segment_ids=np.repeat(np.arange(len(LENGTHS)), LENGTHS))

    firsts, is_token = np.cumsum([0, *LENGTHS[:-1]]), np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    query, key, value = (x.take(firsts[:, None] + np.arange(max(LENGTHS)), 0, mode="clip") for x in arrays)
    padded = jax.jit(lambda *arrays: jax.vjp(attend, *arrays)[0])(query, key, value)
    assert_same_bits([np.asarray(result)[is_token] for result in padded], packed)

    last = np.cumsum(LENGTHS) - 1
    lengths = np.array(LENGTHS)
    decoded = attend(arrays[0][last, None], key, value, key_value_seq_lengths=lengths, align="bottom_right")
    assert_same_bits([result[:, 0] for result in decoded], [result[last] for result in packed])


def test_asking_for_the_largest_score_changes_no_bits(invariant):
    query, key, _ = arrays = documents(**SETTINGS["plain"])
    *results, largest = jaxflash.attention(*arrays, scale=0.7, return_max_logit=True, **invariant)
    assert_same_bits(results, jaxflash.attention(*arrays, scale=0.7, **invariant))
    scores = 0.7 * np.einsum("tnd,sd->nts", query.astype(FP32), key[:, 0].astype(FP32))
    np.testing.assert_allclose(largest, np.tril(scores).max((1, 2)), rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        dense(3, 200, is_causal=True, align="bottom_right", local_window_size=70, batch_invariant=True),
        varlen([0, 70, 75, 200], tail=3, is_causal=True, alibi_slopes=True, batch_invariant=True),
    ],
    ids=["few-queries", "packed"],
)
def test_values_and_gradients_are_right(call, implementation, invariant):
    check(call, implementation)


def test_other_backends_refuse(implementation):
    if implementation in INVARIANT_BACKENDS:
        pytest.skip("offers batch_invariant")
    with pytest.raises(ValueError, match="does not offer batch_invariant"):
        jaxflash.attention(*np.ones((3, 8, 2, 16), BF16), batch_invariant=True, implementation=implementation)
