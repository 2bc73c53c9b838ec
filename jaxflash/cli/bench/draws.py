"""Seeded draws of random shapes, which show whether speed holds between the tables' rows."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable

from jaxflash.cli.bench.cases import Case

# A larger shape only repeats a smaller one's work, and takes longer to time.
_MOST_ROWS = 2**20


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _tokens(rng: random.Random, low: int, high: int) -> int:
    """An even number, since JAX cannot differentiate cuDNN at odd lengths."""
    return 2 * _log_uniform(rng, low // 2, high // 2)


def _language_model(rng: random.Random) -> Case:
    kv_heads = rng.choice((1, 2, 4, 8))
    heads, head_size = kv_heads * rng.randint(1, 8), rng.choice((64, 80, 96, 128))
    return Case("", rng.randint(1, 16), _tokens(rng, 500, 20000), heads, kv_heads, head_size, causal=rng.random() < 0.7)


def _short_with_bias_or_mask(rng: random.Random) -> Case:
    tokens, heads = _tokens(rng, 16, 1024), rng.choice((2, 3, 4, 6, 8, 12, 16))
    batch, head_size = _log_uniform(rng, 2**13, 2**17) // tokens, rng.choice((16, 32, 64, 128))
    bias, mask = rng.choice(((True, None), (True, "keys"), (True, "pairs"), (False, "keys"), (False, "pairs")))
    return Case("", batch, tokens, heads, heads, head_size, causal=rng.random() < 0.2, bias=bias, mask=mask)


DRAWS: dict[str, Callable[[random.Random], Case]] = {"random": _language_model, "short": _short_with_bias_or_mask}


def draw(name: str, count: int, seed: int) -> list[Case]:
    """The first `count` cases of one of `DRAWS`."""
    rng = random.Random(seed)
    candidates = (DRAWS[name](rng) for _ in itertools.count())
    modest = (case for case in candidates if case.batch * case.tokens * case.heads <= _MOST_ROWS)
    return [
        dataclasses.replace(case, name=f"{name}-{index}", draw=name)
        for index, case in enumerate(itertools.islice(modest, count))
    ]
