"""Random functions: their expressions must agree with JAX, and their bounds with every pair of a tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract.functions import on_every_pair, ragged_call
from contract.random_functions import TABLES, random_mask, random_score

from jaxflash import masks
from jaxflash.arguments import canonical, parsing, varlen
from jaxflash.core import expressions
from jaxflash.core.expressions import lookups
from jaxflash.core.expressions.evaluation import lookup_in

pytestmark = pytest.mark.usefixtures("on_the_host")
BATCH, HEADS = 2, 2


def _call(queries, keys, **options):
    arrays = (jnp.zeros((BATCH, tokens, HEADS, 1)) for tokens in (queries, keys, keys))
    return canonical.dense(*parsing.parse(*arrays, **options))


def _classes(spec, operands, row, last_row, column, last_column):
    corners = {"row": row, "last_row": last_row, "column": column, "last_column": last_column}
    found = expressions.evaluate(spec.mask_mod.bounds, lookup_in(operands.captured), **corners)
    return [jnp.broadcast_to(one, (BATCH, HEADS, len(row), len(column))) for one in found]


def _seeds(quick, in_all):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(in_all)]


@pytest.mark.parametrize("seed", _seeds(4, 30))
def test_no_tile_is_wrongly_classed(seed):
    mask_mod, rng = random_mask(seed), np.random.default_rng(seed)
    queries, keys, offsets = 300, 330, np.int32([0, -17])
    spans = []
    for tokens in (queries, keys):
        first = rng.integers(0, tokens, 24)
        spans.append((first, first + rng.choice([0, 1, 3, 15, 63, 127, 255, 299], 24)))
    (row, last_row), (column, last_column) = jax.tree.map(np.int32, spans)

    @jax.jit
    def run(offsets):
        spec, operands = _call(queries, keys, mask_mod=mask_mod, query_offset=offsets)
        rows, columns = jnp.arange(queries)[:, None], jnp.arange(keys)
        got = expressions.mask_of_block(spec.mask_mod, operands.captured, rows, columns, jnp.float32)
        expected = on_every_pair(mask_mod, jnp.arange(BATCH), HEADS, rows.T + offsets[:, None], keys)
        return got, expected, _classes(spec, operands, row[:, None], last_row[:, None], column, last_column)

    got, expected, (may_show, may_hide) = jax.tree.map(np.asarray, run(offsets))
    np.testing.assert_array_equal(np.broadcast_to(got, expected.shape), expected)
    for i, j in np.ndindex(24, 24):
        tile = expected[..., row[i] : last_row[i] + 1, column[j] : last_column[j] + 1]
        assert (may_show[..., i, j] >= tile.any((-1, -2))).all() and (may_hide[..., i, j] >= ~tile.all((-1, -2))).all()


@pytest.mark.parametrize("seed", _seeds(2, 16))
def test_scores_and_their_gradients(seed):
    rng, queries, keys = np.random.default_rng(seed), 9, 11
    scores, weights = rng.standard_normal((2, BATCH, HEADS, queries, keys), np.float32)
    rows, columns = jnp.arange(queries)[:, None], jnp.arange(keys)

    def ours(scores, tables):
        spec, operands = _call(queries, keys, score_mod=random_score(seed, tables), query_offset=3)
        return expressions.scores_of_block(spec.score_mod, operands.captured, scores, jnp.bool_(True), rows, columns)

    def plain(scores, tables):
        return on_every_pair(random_score(seed, tables), jnp.arange(BATCH), HEADS, rows.T + 3, keys, scores)

    def with_gradients(function):
        out, pull_back = jax.vjp(function, scores, TABLES)
        return out, pull_back(weights)

    got, expected = jax.jit(lambda: (with_gradients(ours), with_gradients(plain)))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4), got, expected)


@pytest.mark.parametrize(
    "table_shape, index_shape",
    [((2, 3, 7), (9, 11)), ((1, 3, 40), (2, 1, 1, 11)), ((2, 1, 5), (2, 3, 9, 1)), ((1, 1, 1), ())],
)
def test_a_lookup_in_order_has_the_plain_derivatives(table_shape, index_shape):
    rng = np.random.default_rng(0)
    table, step = rng.standard_normal((2, *table_shape), np.float32)
    index = rng.integers(-3, 12, index_shape, np.int32)
    weights = rng.standard_normal((2, 3, 9, 11), np.float32)

    def derivatives(read):
        return jax.jvp(jax.grad(lambda table: (weights * jnp.sin(read(table, index))).sum()), (table,), (step,))

    got, expected = jax.jit(lambda: (derivatives(lookups.read_in_order), derivatives(lookups.read)))()
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


_DOCUMENTS = np.arange(2048) // 640
_SHARP = {
    "prefix": lambda: masks.prefix_lm(np.int32([300, 1000])),
    "chunks": lambda: masks.chunks(512),
    "global": lambda: masks.global_window(np.arange(2048) < 128, 200),
    "image": lambda: masks.neighbourhood((16, 128), (5, 13)),
    "blocks": lambda: masks.blocks(np.random.default_rng(0).random((HEADS, 32, 32)) < 0.5, 64),
    "spans": lambda: masks.bidirectional_spans(np.where(_DOCUMENTS == 1, -1, _DOCUMENTS)),
    "diffusion": lambda: masks.block_diffusion(1024, 32),
    "blocks of each query": lambda: masks.blocks(_DOCUMENTS[:, None] == np.arange(4), (1, 512)),
    "floats": lambda: lambda b, h, q, k: (q / 100 - 3) ** 2 + (k / 100 - 9) ** 2 < 50,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "chunks")) for name in _SHARP])
def test_usual_masks_are_classed_exactly(name):
    mask_mod = _SHARP[name]()

    @jax.jit
    def run(positions):  # an argument, or XLA would fold all of it as a constant
        tiles = on_every_pair(mask_mod, jnp.arange(BATCH), HEADS, positions[None], 2048)
        tiles, first = tiles.reshape(BATCH, HEADS, 16, 128, 16, 128), positions[::128]
        corners = first[:, None], first[:, None] + 127, first, first + 127
        return _classes(*_call(2048, 2048, mask_mod=mask_mod), *corners), [tiles.any((3, 5)), ~tiles.all((3, 5))]

    np.testing.assert_array_equal(*run(np.arange(2048, dtype=np.int32)))


_STARTS, _LENGTHS = np.int32([0, 1, 2, 140, 141, 300]), np.int32([900, 30, 700, 1, 159])


def _packed(mask_mod):
    """The call, and how many keys come before each sequence's."""
    key_starts = np.int32([0, *np.cumsum(_LENGTHS)])
    query, key = (jnp.zeros((tokens, HEADS, 1)) for tokens in (310, key_starts[-1] + 5))
    given = parsing.parse(query, key, key, mask_mod=mask_mod, align="bottom_right")
    return varlen.packed(*given, jnp.asarray(_STARTS), jnp.asarray(key_starts)), key_starts


def _ragged(mask_mod, positions=None):
    pool, table = jnp.zeros((1, 1024, HEADS, 1)), jnp.zeros((len(_LENGTHS), 1), jnp.int32)
    call = ragged_call(jnp.zeros((310, HEADS, 1)), pool, table, _LENGTHS, _STARTS, mask_mod, positions)
    return call, np.zeros_like(_STARTS)


def _drafted(mask_mod):
    return _ragged(mask_mod, np.random.default_rng(0).integers(0, 900, 310))


def _classes_and_pairs(make, mask_mod, rows, columns):
    """For tiles between such first and last tokens: what the bounds say, and whether any pair is shown, or hidden."""

    @jax.jit
    def run(all_rows, corners):
        (spec, operands), _ = make(mask_mod)
        pairs = expressions.mask_of_block(spec.mask_mod, operands.captured, all_rows, jnp.arange(1795), jnp.float32)
        return _classes(spec, operands, *corners), jnp.broadcast_to(pairs, (BATCH, HEADS, 310, 1795))

    rows, columns = np.int32(rows), np.int32(columns)
    found, pairs = jax.tree.map(np.asarray, run(np.arange(310)[:, None], (rows[:, :1], rows[:, 1:], *columns.T)))
    tiles = [[pairs[..., a : b + 1, c : d + 1] for c, d in columns] for a, b in rows]
    true = [[(tile.any((-1, -2)), ~tile.all((-1, -2))) for tile in row] for row in tiles]
    return np.array(found), np.transpose(true, (2, 3, 4, 0, 1))


_OF_SEQUENCES = {
    "chunks": masks.chunks(128),
    "prefix of each": masks.prefix_lm(np.int32([300, 0, 650, 1, 70])),
    "float of each": lambda b, h, q, k: k < jnp.float32([300.5, 0.5, 650.5, 1.5, 70.5])[b],
    "blocks of each": lambda b, h, q, k: jnp.asarray(np.random.default_rng(0).random((5, 16)) < 0.5)[b, k // 64],
}


# Where keys are packed too, the last two become a table of the keys, which is bounded in cells like any other.
@pytest.mark.parametrize(
    "name, make", [*((name, _ragged) for name in _OF_SEQUENCES), ("chunks", _packed), ("prefix of each", _packed)]
)
def test_a_sequence_is_classed_exactly_whatever_its_neighbours(name, make):
    firsts = make(_OF_SEQUENCES[name])[1]
    for sequence, rows in {0: [(0, 0)], 2: [(2, 49), (50, 97), (139, 139)]}.items():
        columns = [(firsts[sequence] + key, firsts[sequence] + key + 63) for key in range(0, 640, 64)]
        np.testing.assert_array_equal(*_classes_and_pairs(make, _OF_SEQUENCES[name], rows, columns))


@pytest.mark.parametrize("make", [_packed, _ragged, _drafted])
@pytest.mark.parametrize("seed", _seeds(1, 12))
def test_no_tile_of_packed_sequences_is_wrongly_classed(seed, make):
    rng = np.random.default_rng(seed)
    mask_mod = [*_OF_SEQUENCES.values(), *map(random_mask, range(8))][seed]

    def spans(tokens):
        first = np.append(rng.integers(0, tokens, 16), [0, 1, 140, tokens - 12])
        return np.stack([first, np.minimum(first + rng.choice([0, 1, 15, 63, 255], 20), tokens - 1)], 1)

    found, true = _classes_and_pairs(make, mask_mod, spans(310), spans(1024))
    assert (found >= true).all()
