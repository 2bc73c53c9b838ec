"""A decoder-only language model on jaxflash's NNX module: Llama's layers, optionally with gpt-oss's attention."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxflash.flax.nnx import MultiHeadAttention


@dataclass(frozen=True)
class Config:
    vocabulary: int
    features: int
    hidden_features: int
    layers: int
    heads: int
    kv_heads: int
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5
    use_sinks: bool = False
    window: int | None = None  # how many tokens every second layer sees, starting with the first
    implementation: str | None = None


def rotary(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotates the two halves of `x` `[..., T, heads, D]` by angles that grow with `positions` `[..., T]`."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, window: int | None, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.attention_norm = nnx.RMSNorm(config.features, epsilon=config.norm_epsilon, rngs=rngs)
        self.attention = MultiHeadAttention(
            config.heads,
            config.features,
            num_kv_heads=config.kv_heads,
            use_bias=False,
            is_causal=True,
            local_window_size=None if window is None else (window - 1, 0),
            use_sinks=config.use_sinks,
            position_encoding=functools.partial(rotary, base=config.rope_base),
            implementation=config.implementation,
            rngs=rngs,
        )
        self.mlp_norm = nnx.RMSNorm(config.features, epsilon=config.norm_epsilon, rngs=rngs)
        self.gate = linear(config.features, config.hidden_features)
        self.up = linear(config.features, config.hidden_features)
        self.down = linear(config.hidden_features, config.features)

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decode: bool) -> jax.Array:
        x += self.attention(self.attention_norm(x), segment_ids=segment_ids, decode=decode)
        return x + self.feed_forward(x)

    def feed_forward(self, x: jax.Array) -> jax.Array:
        normed = self.mlp_norm(x)
        return self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))


class Decoder(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocabulary, config.features, rngs=rngs)
        self.blocks = nnx.List(Block(config, None if i % 2 else config.window, rngs) for i in range(config.layers))
        self.norm = nnx.RMSNorm(config.features, epsilon=config.norm_epsilon, rngs=rngs)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array | None = None, decode: bool = False) -> jax.Array:
        """Logits `[B, T, vocabulary]` for tokens `[B, T]`.

        Rotary embeddings depend only on distances, so packed documents need no positions of their own.
        """
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, segment_ids, decode)
        return self.embed.attend(self.norm(x))

    def init_cache(self, batch: int, capacity: int) -> None:
        for block in self.blocks:
            block.attention.init_cache((batch, capacity, self.config.features))


@functools.partial(jax.jit, static_argnames="steps")
def generate(model: Decoder, prompt: jax.Array, steps: int) -> jax.Array:
    """The `steps` most likely next tokens `[B, steps]` after `prompt` `[B, T]`, through the KV cache."""
    model = nnx.clone(model)
    model.init_cache(prompt.shape[0], prompt.shape[1] + steps)
    graph, cache, weights = nnx.split(model, nnx.Cache, ...)

    def extend(state: tuple[nnx.State, jax.Array], _: None = None) -> tuple[tuple[nnx.State, jax.Array], jax.Array]:
        cache, tokens = state
        model = nnx.merge(graph, cache, weights, copy=True)
        next_token = model(tokens, decode=True)[:, -1].argmax(axis=-1)
        return (nnx.state(model, nnx.Cache), next_token[:, None]), next_token

    state, first = extend((cache, prompt))
    _, rest = jax.lax.scan(extend, state, length=steps - 1)
    return jnp.concatenate([first[None], rest]).T


def pack(documents: Sequence[Sequence[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Joins documents into rows of tokens and of segment ids, both `[rows, length]`. Padding has the id -1."""
    tokens = np.concatenate(documents)
    segment_ids = np.repeat(np.arange(len(documents)), [len(document) for document in documents])
    padding = (0, -len(tokens) % length)
    return (
        np.pad(tokens, padding).reshape(-1, length),
        np.pad(segment_ids, padding, constant_values=-1).reshape(-1, length),
    )


def packed_loss(model: Decoder, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """The mean cross-entropy of each next token that belongs to the same document."""
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens, segment_ids)[:, :-1], tokens[:, 1:])
    return losses.mean(where=(segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] >= 0))


@nnx.jit
def train_step(model: Decoder, optimizer: nnx.Optimizer, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """Updates the model on one packed batch, and returns the loss before the update."""
    loss, gradients = nnx.value_and_grad(packed_loss)(model, tokens, segment_ids)
    optimizer.update(model, gradients)
    return loss
