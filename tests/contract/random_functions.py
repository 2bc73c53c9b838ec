"""Seeded random `score_mod` and `mask_mod`. Each call of one draws the same choices again."""

import operator
import random

import jax
import jax.numpy as jnp
import numpy as np

_RNG = np.random.default_rng(0)
TABLES = tuple(_RNG.standard_normal(shape, np.float32) for shape in ((), (40,), (2, 7, 9)))
_STEPS = np.cumsum(_RNG.random(400) < 0.02, dtype=np.int32)
_GRID = _RNG.integers(-3, 4, (2, 6, 5), np.int32)


def _int(draw, depth, indices):
    b, h, q, k = indices
    if depth == 0:
        return draw.choice([q, q, k, k, q - k, b + h, jnp.int32(draw.choice([-70, -1, 0, 2, 33, 150]))])
    x, y = _int(draw, depth - 1, indices), _int(draw, draw.randrange(depth), indices)
    size = draw.choice([2, 3, 16, 64, 100, -7])
    choices = [
        *(lambda f=f: f(x, y) for f in (operator.add, operator.sub, operator.mul, jnp.minimum, jnp.maximum)),
        *(lambda f=f: f(x, y) for f in (operator.xor, operator.and_, operator.floordiv, operator.mod)),
        *(lambda f=f: f(x, size) for f in (operator.floordiv, operator.mod, jax.lax.div, jax.lax.rem, operator.mul)),
        lambda: abs(x) - y,
        lambda: x * 40_000_003,  # wraps around
        lambda: (x >> y % 5) + (y << 2),
        lambda: ((x.astype(jnp.uint32) * np.uint32(0x9E3779B1) >> 3) % 37).astype(jnp.int32),
        lambda: (x.astype(jnp.int8) * y.astype(jnp.int8)).astype(jnp.int32),
        lambda: jnp.floor(x * 0.25).astype(jnp.int32),
        lambda: jnp.where(_bool(draw, depth - 1, indices), x, y),
        lambda: jnp.asarray(_STEPS)[x],
        lambda: jnp.asarray(_GRID)[h, x // 64, y // 64],
        lambda: jnp.take(_STEPS, x, mode="fill", fill_value=5),
    ]
    return draw.choice(choices)()


def _bool(draw, depth, indices):
    if depth and draw.random() < 0.4:
        combine = draw.choice([operator.and_, operator.or_, operator.xor, lambda x, y: x & ~y])
        return combine(_bool(draw, depth - 1, indices), _bool(draw, depth - 1, indices))
    x, y = (_int(draw, draw.randint(depth // 2, depth), indices) for _ in range(2))
    if draw.random() < 0.25:  # exact in float32, but for infinities and NaN
        x = draw.choice([lambda x: x / 8, lambda x: jnp.floor(jnp.sqrt(x % 300 - 50.5)), lambda x: 4 / (x % 3)])(x)
    return draw.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])(x, y)


def _float(draw, depth, score, indices, tables):
    if depth == 0:
        index = _int(draw, 1, indices)
        choices = [
            lambda: score,
            lambda: score,
            lambda: tables[0],
            lambda: tables[1][index % 40],
            lambda: tables[2][indices[1], indices[2] % 7, index % 9],
            lambda: index % 5 * 0.3,
        ]
        return draw.choice(choices)()
    x, y = (_float(draw, one, score, indices, tables) for one in (depth - 1, draw.randrange(depth)))
    unary = [jnp.tanh, jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, jax.lax.erf, jax.lax.stop_gradient]
    unary += [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu, jax.nn.log_sigmoid, jax.nn.mish]
    choices = [
        *(lambda f=f: f(x, y) for f in (operator.add, operator.sub, operator.mul, jnp.maximum, jnp.logaddexp)),
        *(lambda: draw.choice(unary)(x) + y for _ in range(4)),
        lambda: x / (1 + y**2),
        lambda: jnp.log(1 + abs(x)) * jax.lax.rsqrt(2 + jnp.square(y)),
        lambda: (2 + jnp.tanh(x)) ** jnp.clip(y, -1, 1),
        lambda: jnp.where(_bool(draw, 1, indices), x, y),
    ]
    return draw.choice(choices)()


def random_mask(seed):
    return lambda *indices: _bool(random.Random(seed), 3, indices)


def random_score(seed, tables):
    tables = [jnp.asarray(table) for table in tables]
    return lambda score, *indices: score + _float(random.Random(seed), 3, score, indices, tables)
