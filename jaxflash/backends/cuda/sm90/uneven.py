"""Finds the causal shapes whose backward pass is dealt least evenly over the card, by the model in `order`.

It needs no GPU, and prints them as `jaxflash bench --cases` takes them.
"""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.cuda.common import Sizes
from jaxflash.backends.cuda.sm90 import makespan, order, tiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import Operands, Spec, Wanted

_SPEC = Spec(right=0)
_LEAST_STEPS = 100  # for each multiprocessor. A shorter kernel's time is mostly its start and end


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.tokens}x{self.heads}/{self.kv_heads}x{self.head_size}"


def steps(shape: Shape) -> tuple[float, float]:
    """What the key kernel's multiprocessors do on average, and what the busiest does with the costs of sharing."""
    query, key = (
        jax.ShapeDtypeStruct((shape.batch, shape.tokens, heads, shape.head_size), jnp.bfloat16)
        for heads in (shape.heads, shape.kv_heads)
    )
    operands, units = Operands(query, key, key), shape.batch * shape.kv_heads
    traits = Traits.of(_SPEC, operands)
    chosen = tiles.backward(traits, Wanted(), reproducible=False).keys
    ordered = order.key_major(_SPEC, operands, traits, chosen)
    each = order.key_steps(_SPEC, Sizes.of(_SPEC, operands), chosen)
    whole = order.key_jobs(each, units, ordered.section, False, order.Tail())
    jobs = order.key_jobs(each, units, ordered.section, ordered.paired, ordered.tails[0])
    return whole.sum() / makespan.MULTIPROCESSORS, makespan.drawn(jobs)


def search(count: int, seed: int = 0) -> list[tuple[float, Shape]]:
    """The share of the card that is used, for those of `count` random shapes that are long enough. Worst first."""
    rng, found = random.Random(seed), []
    for _ in range(count):
        kv_heads, tokens = rng.choice((1, 2, 4, 8)), 2 * round(math.exp(rng.uniform(math.log(250), math.log(10000))))
        shape = Shape(rng.randint(1, 16), tokens, kv_heads * rng.randint(1, 8), kv_heads, rng.choice((64, 128)))
        mean, busiest = steps(shape)
        if mean >= _LEAST_STEPS:
            found.append((mean / busiest, shape))
    return sorted(found)


if __name__ == "__main__":
    for share, shape in search(4000)[:8]:
        print(f"{shape!s:24} {share:.0%}")
