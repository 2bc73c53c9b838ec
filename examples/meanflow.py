"""Trains a small transformer with MeanFlow (Geng et al., 2025) to draw sine waves from noise in one step.

The model learns the mean velocity between two times of a flow from data (time 0) to noise (time 1). Its target holds
the model's own derivative by time, which is a `jax.jvp` through attention. Run it with `python examples/meanflow.py`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxflash.flax.nnx import MultiHeadAttention

TOKENS, PATCH, FEATURES, HEADS, LAYERS = 16, 4, 64, 4, 2
BATCH, STEPS = 32, 1500
ANGLES = jnp.linspace(0, 2 * jnp.pi, TOKENS * PATCH, endpoint=False).reshape(TOKENS, PATCH)


def waves(rng: jax.Array, count: int) -> jax.Array:
    """The data: one period of a sine, at a random phase."""
    return 2**0.5 * jnp.sin(ANGLES + jax.random.uniform(rng, (count, 1, 1), maxval=2 * jnp.pi))


def distance_from_data(samples: jax.Array) -> jax.Array:
    """The root mean square distance from the nearest such wave. It is about 1.3 for noise."""
    phase = jnp.angle((samples * 1j * jnp.exp(-1j * ANGLES)).sum((-2, -1), keepdims=True))
    return jnp.sqrt(jnp.mean((samples - 2**0.5 * jnp.sin(ANGLES + phase)) ** 2))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, **options: Any) -> None:
        self.attention_norm = nnx.RMSNorm(FEATURES, rngs=rngs)
        self.attention = MultiHeadAttention(HEADS, FEATURES, decode=False, forward_mode=True, rngs=rngs, **options)
        self.mlp_norm = nnx.RMSNorm(FEATURES, rngs=rngs)
        self.up = nnx.Linear(FEATURES, 2 * FEATURES, rngs=rngs)
        self.down = nnx.Linear(2 * FEATURES, FEATURES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.down(jax.nn.silu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """`options` go to its attention modules."""

    def __init__(self, rngs: nnx.Rngs, **options: Any) -> None:
        self.embed = nnx.Linear(PATCH + 4, FEATURES, rngs=rngs)
        self.blocks = nnx.List(Block(rngs, **options) for _ in range(LAYERS))
        self.unembed = nnx.Linear(FEATURES, PATCH, rngs=rngs)

    def __call__(self, points: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
        """The mean velocity from `start` to `end`, each `[B, 1, 1]`, of `points` `[B, TOKENS, PATCH]` at `end`."""
        context = jnp.broadcast_arrays(end, end - start, jnp.sin(ANGLES[:, :1]), jnp.cos(ANGLES[:, :1]))
        x = self.embed(jnp.concatenate([points, *context], axis=-1))
        for block in self.blocks:
            x = block(x)
        return points + self.unembed(x)


def meanflow_loss(model: Transformer, rng: jax.Array) -> jax.Array:
    data_rng, noise_rng, time_rng = jax.random.split(rng, 3)
    data = waves(data_rng, BATCH)
    velocity = jax.random.normal(noise_rng, data.shape) - data
    start, end = jnp.sort(jax.random.uniform(time_rng, (2, BATCH, 1, 1)), axis=0)
    start = start.at[::2].set(end[::2])  # half of the batch learns the velocity at an instant

    along_the_flow = (velocity, jnp.zeros_like(start), jnp.ones_like(end))
    mean_velocity, change = jax.jvp(model, (data + end * velocity, start, end), along_the_flow)
    target = jax.lax.stop_gradient(velocity - (end - start) * change)
    errors = jnp.mean((mean_velocity - target) ** 2, axis=(-2, -1))
    return jnp.sqrt(errors + 0.01).mean()  # the root keeps a few wild targets from ruling the batch


@functools.partial(jax.jit, static_argnames="steps")
def train(model: Transformer, steps: int) -> tuple[Transformer, jax.Array]:
    """The trained model, and the loss at each step."""
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps))
    graph, weights = nnx.split(model)

    def step(state: Any, rng: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(lambda weights: meanflow_loss(nnx.merge(graph, weights), rng))(weights)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    rngs = jax.random.split(jax.random.key(1), steps)
    (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), rngs)
    return nnx.merge(graph, weights), losses


@jax.jit
def sample(model: Transformer, noise: jax.Array) -> jax.Array:
    """Goes from noise to data in one step."""
    start = jnp.zeros((len(noise), 1, 1))
    return noise - model(noise, start, start + 1)


if __name__ == "__main__":
    trained, losses = train(Transformer(nnx.Rngs(0)), STEPS)
    for index, loss in enumerate(losses.reshape(10, -1).mean(1)):
        print(f"step {(index + 1) * STEPS // 10:4}: loss {loss:.3f}")
    noise = jax.random.normal(jax.random.key(2), (256, TOKENS, PATCH))
    before, after = distance_from_data(noise), distance_from_data(sample(trained, noise))
    print(f"distance from a sine wave: {before:.2f} for noise, {after:.2f} after one step")
