"""Translates with T5-small (Google, Apache-2.0). Its relative bias is a `score_mod`, so no `[T, S]` array is built.

python -m examples.t5 "translate English to German: The house is wonderful."
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jaxflash

MODEL = "google-t5/t5-small"
LAYERS, HEADS, NORM_EPSILON = 6, 8, 1e-6
PAD, END = 0, 1  # the decoder also starts from PAD
# Each stack's first layer holds the table `[buckets, heads]` that all its layers share.
BIAS_TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"

Weights = dict[str, jax.Array]  # under the checkpoint's names


def _linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T


def _norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return weights[f"{name}.weight"] * x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + NORM_EPSILON)


def _attend(weights: Weights, layer: str, x: jax.Array, memory: jax.Array | None = None, **options: Any) -> jax.Array:
    """Attention from `x` to `memory`, or to itself."""
    name = f"{layer}.SelfAttention" if memory is None else f"{layer}.EncDecAttention"
    x = _norm(weights, f"{layer}.layer_norm", x)
    memory = x if memory is None else memory
    query, key, value = (
        _linear(weights, f"{name}.{part}", source).reshape(*source.shape[:-1], HEADS, -1)
        for part, source in (("q", x), ("k", memory), ("v", memory))
    )
    out = jaxflash.attention(query, key, value, scale=1.0, **options)  # T5 does not scale its scores
    return _linear(weights, f"{name}.o", jax.lax.collapse(out, -2))


def _feed_forward(weights: Weights, layer: str, x: jax.Array) -> jax.Array:
    hidden = _linear(weights, f"{layer}.DenseReluDense.wi", _norm(weights, f"{layer}.layer_norm", x))
    return _linear(weights, f"{layer}.DenseReluDense.wo", jax.nn.relu(hidden))


def encode(weights: Weights, source: jax.Array, lengths: jax.Array) -> jax.Array:
    """The memory `[B, S, features]` of tokens `[B, S]`, which are padding from `lengths` on."""
    bias = jaxflash.scores.t5_buckets(weights[BIAS_TABLE.format("encoder")])
    x = weights["shared.weight"][source]
    for block in range(LAYERS):
        x += _attend(weights, f"encoder.block.{block}.layer.0", x, score_mod=bias, key_value_seq_lengths=lengths)
        x += _feed_forward(weights, f"encoder.block.{block}.layer.1", x)
    return _norm(weights, "encoder.final_layer_norm", x)


def decode(weights: Weights, memory: jax.Array, lengths: jax.Array, target: jax.Array) -> jax.Array:
    """Logits `[B, T, vocabulary]` for the token after each of `target` `[B, T]`."""
    bias = jaxflash.scores.t5_buckets(weights[BIAS_TABLE.format("decoder")], bidirectional=False)
    x = weights["shared.weight"][target]
    for block in range(LAYERS):
        x += _attend(weights, f"decoder.block.{block}.layer.0", x, score_mod=bias, is_causal=True)
        x += _attend(weights, f"decoder.block.{block}.layer.1", x, memory, key_value_seq_lengths=lengths)
        x += _feed_forward(weights, f"decoder.block.{block}.layer.2", x)
    return _linear(weights, "shared", _norm(weights, "decoder.final_layer_norm", x) * x.shape[-1] ** -0.5)


@functools.partial(jax.jit, static_argnames="steps")
def generate(weights: Weights, source: jax.Array, lengths: jax.Array, steps: int) -> jax.Array:
    """Up to `steps` most likely tokens `[B, steps]`. It keeps no KV cache: `examples.decoder` shows one."""
    memory = encode(weights, source, lengths)

    def goes_on(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        step, target = state
        return (step < steps) & ~(target == END).any(-1).all()

    def extend(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, target = state
        best = decode(weights, memory, lengths, target)[:, step].argmax(-1)
        return step + 1, target.at[:, step + 1].set(jnp.where((target == END).any(-1), PAD, best))

    return jax.lax.while_loop(goes_on, extend, (0, jnp.full((len(source), steps + 1), PAD)))[1][:, 1:]


def load_weights() -> Weights:
    """The first call downloads 240 MB."""
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def tokenize(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Padded tokens `[B, S]`, and their lengths `[B]`."""
    rows = [tokenizer.encode(text).ids for text in texts]
    lengths = np.array([len(row) for row in rows])
    return np.array([row + [PAD] * (lengths.max() - len(row)) for row in rows]), lengths


def answer(weights: Weights, tokenizer: Tokenizer, tasks: Sequence[str], max_tokens: int = 48) -> list[str]:
    return tokenizer.decode_batch(generate(weights, *tokenize(tokenizer, tasks), max_tokens).tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Translate or summarise with T5-small.")
    parser.add_argument("tasks", nargs="+", help='such as "translate English to German: The house is wonderful."')
    print(*answer(load_weights(), load_tokenizer(), parser.parse_args().tasks), sep="\n")
