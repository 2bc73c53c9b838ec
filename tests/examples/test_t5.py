"""The T5 example with its real weights. It downloads them, and needs torch and transformers."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.timeout(1200)]

# The first is longer than 128 tokens, beyond which all distances share a bucket.
SOURCES = [
    "summarize: " + " ".join(f"On day {day} the river rose by {day * 7 % 11} inches." for day in range(1, 16)),
    "translate English to German: The house is wonderful.",
]
TARGETS = [
    "the river rose on nearly every one of fifteen days, and by the end the lower field and the road were a lake.",
    "Das Haus ist wunderbar.",
]


@pytest.fixture(scope="module")
def t5():
    """Imported late, so that the quick suite needs none of its packages."""
    sys.path.append(str(Path(__file__).parents[2]))
    import examples.t5

    with jax.default_matmul_precision("highest"):
        yield examples.t5


def test_logits_and_the_gradients_of_the_bias_tables_match_transformers(t5):
    import optax
    import torch
    import transformers

    tokenizer, weights = t5.load_tokenizer(), t5.load_weights()
    (source, lengths), (labels, _) = t5.tokenize(tokenizer, SOURCES), t5.tokenize(tokenizer, TARGETS)
    assert lengths[0] > 128
    target = np.pad(labels[:, :-1], [(0, 0), (1, 0)], constant_values=t5.PAD)
    names = [t5.BIAS_TABLE.format(stack) for stack in ("encoder", "decoder")]

    def loss(tables, weights):
        weights = weights | tables
        logits = t5.decode(weights, t5.encode(weights, source, lengths), lengths, target)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=labels != t5.PAD), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))({name: weights[name] for name in names}, weights)

    theirs = transformers.T5ForConditionalGeneration.from_pretrained(t5.MODEL, dtype=torch.float32).requires_grad_(
        False
    )
    tables = {name: theirs.get_parameter(name).requires_grad_() for name in names}
    result = theirs(
        input_ids=torch.tensor(source),
        attention_mask=torch.tensor(source != t5.PAD),
        labels=torch.tensor(np.where(labels == t5.PAD, -100, labels)),
    )
    result.loss.backward()
    np.testing.assert_allclose(logits, result.logits.detach().numpy(), atol=1e-3)
    for name, table in tables.items():
        expected = table.grad.numpy()
        assert np.linalg.norm(gradients[name] - expected) < 1e-4 * np.linalg.norm(expected), name


def test_it_translates(t5):
    assert t5.answer(t5.load_weights(), t5.load_tokenizer(), SOURCES[1:], 8) == TARGETS[1:]
