"""The example decoder with SmolLM2's real weights. It downloads them, and needs torch and transformers."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

DOCUMENTS = [
    "The river rose in the night, and by morning the lower field was a lake.",
    "To sort a list in place, call its sort method.",
    "Knead the dough for ten minutes, then let it rest under a damp cloth until it has doubled.",
    "A prime number has exactly two divisors.",
]


@pytest.fixture(scope="module")
def examples():
    """Imported late, so that the quick suite needs none of their packages."""
    sys.path.append(str(Path(__file__).parents[2]))
    import examples.engine
    import examples.smollm2

    with jax.default_matmul_precision("highest"):
        yield examples


@pytest.fixture(scope="module")
def tokenizer(examples):
    return examples.smollm2.load_tokenizer()


@pytest.fixture(scope="module")
def model(examples):
    return examples.smollm2.load_model()


@pytest.fixture(scope="module")
def theirs(examples):
    """transformers' logits for a list of tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(examples.smollm2.MODEL, dtype=torch.float32)
    return torch.no_grad(lambda tokens: model(torch.tensor([tokens])).logits[0].numpy())


@jax.jit
def logits_of(model, tokens, segment_ids=None):
    return model(tokens, segment_ids)


def test_logits_of_packed_documents_match_transformers_on_each_alone(examples, tokenizer, model, theirs):
    documents = [tokenizer.encode(text).ids for text in DOCUMENTS]
    tokens, segment_ids = examples.decoder.pack(documents, 64)
    logits = np.asarray(logits_of(model, tokens, segment_ids))

    for index, document in enumerate(documents):
        np.testing.assert_allclose(logits[segment_ids == index], theirs(document), atol=1e-3)


def test_continuous_batching_gives_the_greedy_tokens_of_transformers(examples, tokenizer, model, theirs):
    preamble = " ".join(DOCUMENTS[:2])
    questions = [f"{preamble} What rose?", "Name a fruit.", f"{preamble} How is a list sorted?", DOCUMENTS[2]]
    prompts = [examples.smollm2.chat_prompt(tokenizer, question) for question in questions]
    engine = examples.engine.Engine(model, token_budget=16, slots=3, pages=12, page_size=8)
    requests, batches = [], []
    for prompt, max_tokens in zip(prompts, (12, 3, 8, 6), strict=True):
        requests.append(engine.submit(prompt, max_tokens))
        batches += [engine.step() for _ in range(2)]
    while engine.waiting or engine.running:
        batches.append(engine.step())

    for prompt, request in zip(prompts, requests, strict=True):
        assert len(request.tokens) == request.limit
        assert request.tokens[len(prompt) :] == theirs(request.tokens)[len(prompt) - 1 : -1].argmax(-1).tolist()
    assert requests[0].pages[:3] == requests[2].pages[:3], "a prefix is shared"
    assert {*requests[3].pages} & {*requests[0].pages, *requests[1].pages}, "pages are used again"
    assert any(1 in counts and counts.max() > 1 for counts in (np.diff(batch.starts) for batch in batches))
    assert examples.engine.forward._cache_size() == 1


def test_cached_generation_matches_uncached(examples, tokenizer, model):
    question = "What is the capital of France?"
    prompt = jnp.array([examples.smollm2.chat_prompt(tokenizer, question)])
    generated = examples.decoder.generate(model, prompt, 16)
    uncached = logits_of(model, jnp.concatenate([prompt, generated], axis=1))[:, prompt.shape[1] - 1 : -1].argmax(-1)
    np.testing.assert_array_equal(generated, uncached)
    assert "Paris" in examples.smollm2.answer(model, tokenizer, question, 16)


def test_fine_tuning_on_packed_text_follows_the_reference(examples, tokenizer):
    import optax
    from flax import nnx

    batch = examples.decoder.pack([tokenizer.encode(text).ids for text in DOCUMENTS], 32)

    def losses(implementation):
        model = examples.smollm2.load_model(implementation)
        optimizer = nnx.Optimizer(model, optax.sgd(3e-3), wrt=nnx.Param)
        return [float(examples.decoder.train_step(model, optimizer, *batch)) for _ in range(4)]

    ours, expected = losses(None), losses("reference")
    np.testing.assert_allclose(ours, expected, rtol=1e-4)
    assert ours[-1] < 0.95 * ours[0]
