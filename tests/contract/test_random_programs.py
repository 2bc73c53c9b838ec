"""Seeded random programs match plain attention. `--random-programs` draws more.

They run one after another on one shape, and no cache is cleared: what one call leaves behind must not reach the next.
"""

import functools
import random

import jax
import numpy as np
import pytest

import jaxflash
from contract import programs, support
from contract.calls import BF16, FP32, normal

TOKENS = (1, 24, 2, 64)
SHAPES = {"query": TOKENS, "key": TOKENS, "value": TOKENS, "sinks": (2,), "bias": (24, 24)}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("random_programs")))


def test_random_program(implementation, seed):
    check(implementation, seed, (3, 4), jax.grad)


@pytest.mark.slow
def test_random_program_with_other_derivatives(implementation, seed):
    if implementation not in ("cpu", "cuda"):
        pytest.skip("it has no kernels for them")
    differentiate, needs_the_flag = list(programs.DERIVATIVES.values())[seed % len(programs.DERIVATIVES)]
    check(implementation, seed, (2, 2), differentiate, forward_mode=needs_the_flag or seed % 5 == 4)


def check(implementation, seed, depths, differentiate, **options):
    if support.is_emulated(implementation):
        pytest.skip("transformations are the same for every backend, and here each call takes seconds")
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    names = list(SHAPES)[: rng.choice([3, 3, 5])]
    patterns = [tuple(names), programs.subset(rng, names), ()]
    layers = [programs.draw_layer(rng, names, patterns[: 2 + (index > 2)]) for index in range(rng.randint(*depths))]

    dtype, tolerance = (BF16, 3e-2) if support.runs_on_gpu(implementation) else (FP32, 2e-5)
    arrays = [
        {name: normal(numbers, SHAPES[name], FP32 if name == "sinks" else dtype) for name in names} for _ in layers
    ]
    trained, frozen = (
        [
            {name: own[name] for name in names if (name in layer.trained) == is_trained}
            for layer, own in zip(layers, arrays, strict=True)
        ]
        for is_trained in (True, False)
    )
    attention = functools.partial(jaxflash.attention, implementation=implementation, **options)
    step = differentiate(functools.partial(programs.loss, layers, attention))
    found = jax.jit(programs.in_a_while_loop(step) if rng.random() < 0.3 else step)(trained, frozen)

    plain_step = differentiate(functools.partial(programs.loss, layers, programs.plain, is_transformed=False))
    expected = jax.jit(plain_step)(trained, frozen)
    for index, layer in enumerate(layers):
        for name in layer.trained:
            got, exact = (np.asarray(gradients[index][name], FP32) for gradients in (found, expected))
            error, size = np.linalg.norm(got - exact), max(np.linalg.norm(exact), 1)
            assert error < tolerance * size, f"the gradient of {name} in layer {index} of {layers}"
