"""Ragged batches, layouts, 8-bit caches, draft trees and latent attention, against the oracle."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from contract import steps, support
from contract.calls import BF16, FP16, FP32, Call, dense
from contract.checking import Expected
from contract.running import run
from contract.steps import E4M3, E5M2, INT8, step
from jaxflash import masks

# New tokens and length: decodes, chunks and whole prompts in any order, and sequences with no new token or no key.
MIXED = [(1, 200), (0, 30), (70, 150), (1, 1), (0, 0), (3, 67), (33, 33), (1, 129)]
DRAFTS = [(6, 70), (1, 40), (20, 90), (8, 132), (5, 5)]
FUNCTIONS = {
    "score_mod": lambda score, batch, head, query, key: score + 0.1 * ((query + 2 * key + batch + head) % 7),
    "mask_mod": lambda batch, head, query, key: (key // 64 != batch % 3) & (key != query - 1),
}
# A kernel cannot search, and the two masks read more arrays than it takes.
SPANS = np.int32([-1] * 40 + [0] * 27 + [-1] * 10 + [1] * 50 + [2] * 5)
HOISTED = {
    "score_mod": lambda score, batch, head, query, key: (
        score + 0.5 * (jnp.searchsorted(jnp.arange(0, 140, 2), key) % 3)
    ),
    "mask_mod": masks.all_of(masks.global_window(SPANS == 0, 3), masks.bidirectional_spans(SPANS)),
}
CASES = {
    "mixed": dict(sequences=MIXED, return_residual=True),
    "spare-sequences": dict(sequences=MIXED, spare_sequences=4, spare_tokens=70, dtype=FP16),
    "float32": dict(sequences=MIXED, dtype=FP32, d=40, dv=24, heads=(3, 1), page_size=5),
    **{layout: dict(sequences=MIXED, layout=layout, layers=3, d=128) for layout in steps.LAYOUTS},
    "one-token-pages": dict(sequences=MIXED, page_size=1, heads=(2, 2), layout="HND"),
    "large-pages": dict(sequences=[(150, 600), (1, 300)], page_size=256, heads=(7, 1), d=128),
    "skewed": dict(sequences=[(1, 9)] * 150 + [(1, 3000)] + [(1, 2)] * 150, heads=(2, 1), d=32),
    "long-chunk": dict(sequences=[(40, 3000)], heads=(4, 1), d=128, return_residual=True),
    "more-tokens-than-keys": dict(sequences=[(9, 4), (2, 0), (1, 20)], return_residual=True),
    "options": dict(sequences=MIXED, local_window_size=50, sinks=True, alibi_slopes=True, softcap=9.0),
    "not-causal": dict(sequences=MIXED, is_causal=False, local_window_size=(90, 4), scale=np.array(0.1, FP32)),
    "functions": dict(sequences=MIXED, **FUNCTIONS),
    "e4m3": dict(sequences=MIXED, cache=E4M3, scales="head", d=128, return_residual=True),
    "e4m3-unscaled": dict(sequences=MIXED, cache=E4M3, dtype=FP16, layout="head_major"),
    "e5m2": dict(sequences=MIXED, cache=E5M2, scales="tensor", layout="stacked", softcap=9.0),
    "int8": dict(sequences=MIXED, cache=INT8, scales="token", layout="HND", layers=2, d=128),
    "int8-interleaved": dict(sequences=MIXED, cache=INT8, scales="token", layout="interleaved", dtype=FP32, d=40),
    "draft": dict(sequences=DRAFTS, draft_width=8),
    "draft-positions": dict(sequences=DRAFTS, draft_width=8, local_window_size=2, alibi_slopes=True),
    "draft-wide": dict(sequences=[(70, 100), (90, 130)], draft_width=80, local_window_size=40),
    **{f"draft-{name}": dict(sequences=DRAFTS, draft_width=8, **{name: one}) for name, one in FUNCTIONS.items()},
    "draft-hoisted": dict(sequences=DRAFTS, draft_width=8, **HOISTED),
    "latent-small": dict(sequences=MIXED, heads=(4, 1), d=96, value_size=64, layers=2),
    "latent": dict(sequences=[(1, 200), (5, 70), (1, 1)], heads=(16, 1), d=576, value_size=512, page_size=64),
    "latent-e4m3": dict(sequences=[(2, 90)], heads=(16, 1), d=576, value_size=512, cache=E4M3, scales="token"),
}
ESSENTIAL = ("int8-interleaved", "draft-positions")
INTERPRETED = (
    *ESSENTIAL,
    "stacked",
    "functions",
    "e5m2",
    "draft-wide",
    "draft-hoisted",
    "more-tokens-than-keys",
    "latent-small",
)


@pytest.fixture(autouse=True)
def serving_backend(implementation):
    if implementation not in ("cpu", "cuda", "cuda_sm80", "pallas", "reference"):
        pytest.skip("does not offer ragged_paged_attention")


def marked(name):
    return pytest.param(name, marks=[pytest.mark.essential, pytest.mark.memcheck] * (name in ESSENTIAL))


@pytest.mark.parametrize("name", [marked(name) for name in CASES])
def test_step(name, implementation):
    if implementation == "pallas" and not support.runs_on_gpu(implementation) and name not in INTERPRETED:
        pytest.skip("the interpreter takes seconds for each, so it runs a sample")
    one = step(**CASES[name])
    if implementation == "pallas" and "value_size" in CASES[name]:
        with pytest.raises(ValueError, match="does not offer value_size"):
            run(one.call, implementation)
    else:
        Expected(one.dense).judge(run(one.call, implementation), implementation)


@pytest.mark.parametrize(
    "storage",
    [dict(layout="head_major", layers=3), dict(layout="interleaved", cache=E4M3, scales="token")],
    ids=["layered", "e4m3"],
)
def test_paged_attention_takes_the_same_pools(storage, implementation):
    one = step([(2, 100), (2, 2), (2, 65)], spare_tokens=0, **storage)
    arguments = {name: value for name, value in one.call.arguments.items() if name != "cu_seqlens_q"}
    arguments["query"] = arguments["query"].reshape(3, 2, 4, 64)
    out = run(Call("paged_attention", arguments, (), None, None), implementation)["out"]
    Expected(one.dense).judge({"out": out.reshape(6, 4, 64)}, implementation)


@pytest.mark.parametrize("queries, cache, scales", [(1, E4M3, "head"), (150, INT8, "token"), (150, BF16, None)])
@pytest.mark.parametrize("layers", [None, 3])
def test_dense_cache(queries, cache, scales, layers, implementation):
    call = dense(queries, 170, wanted=(), is_causal=True, align="bottom_right", key_value_seq_lengths=[170, 155])
    rng, arguments, true = np.random.default_rng(0), dict(call.arguments), dict(call.arguments)
    for name in ("key", "value"):
        shape = (layers,) * bool(layers) + arguments[name].shape
        arguments[name], arguments[f"{name}_scale"], values = steps.stored(rng, shape, cache, scales)
        true[name] = values[1] if layers else values
    if layers:
        arguments["layer"] = np.array(1, np.int32)
    results = run(dataclasses.replace(call, arguments=arguments), implementation)
    Expected(dataclasses.replace(call, arguments=true)).judge(results, implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize("storage", [dict(), dict(layout="stacked", cache=INT8, scales="token", draft_width=4)])
def test_garbage_metadata_reads_only_the_pool(storage, implementation):
    """Every value in the pool is 1, so each row is 1 if it sees any key, and otherwise 0."""
    arguments = step(MIXED, layers=2, spare_sequences=1, local_window_size=99, **storage).call.arguments
    integers = [name for name, value in arguments.items() if getattr(value, "dtype", None) == np.int32]
    for name in ("query", "key_pages", "value_pages", "key_scale"):
        if arguments[name] is not None:
            arguments[name] = np.ones_like(arguments[name])
    rng = np.random.default_rng(0)
    for _ in range(12):
        garbled = dict(arguments)
        for name in integers:
            shape = arguments[name].shape
            wrong = np.where(rng.random(shape) < 0.5, rng.choice(steps.GARBAGE, shape), rng.integers(-9, 300, shape))
            garbled[name] = np.where(rng.random(shape) < 0.3, wrong, arguments[name]).astype(np.int32)
        out = np.asarray(jaxflash.ragged_paged_attention(**garbled, implementation=implementation), np.float32)
        assert np.all((out == 0) | (np.abs(out - 1) < 0.02))


@pytest.mark.parametrize("shares_pools", [True, False])
def test_vmap_over_steps(shares_pools, implementation):
    one = step(DRAFTS, layout="HND", layers=2, cache=INT8, scales="token").call.arguments
    mapped = ["query", "key_value_seq_lengths"] + ["key_pages", "value_scale"] * (not shares_pools)
    other = {name: one[name] - 1 if one[name].dtype == np.int32 else -one[name] for name in mapped}

    def attend(arrays):
        return jaxflash.ragged_paged_attention(**one | arrays, implementation=implementation).astype(FP32)

    both = jax.jit(jax.vmap(attend))({name: np.stack([one[name], other[name]]) for name in mapped})
    np.testing.assert_allclose(both, np.stack([attend({}), attend(other)]), rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize("sequences, spare_tokens", [([], 2), ([(0, 5)], 0), ([(0, 0)], 2)])
def test_a_step_with_nothing_to_do(sequences, spare_tokens, implementation):
    results = run(step(sequences, spare_tokens=spare_tokens, return_residual=True).call, implementation)
    assert results["out"].shape == (spare_tokens, 4, 64) and not results["out"].any()
    assert np.all(results["lse"] == -np.inf)
