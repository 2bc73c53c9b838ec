"""The tile ranges against a brute-force visibility matrix: they must miss nothing, and waste nothing."""

import jax
import numpy as np
import pytest

from jaxflash.backends.pallas import layout, ranges
from jaxflash.backends.pallas.tiles import Tiles
from jaxflash.core.spec import Operands, Spec

TOKENS = 64


def tile_kinds(visible, rows, columns):
    """Which tiles hold a visible pair, and which hold nothing else."""
    tiles = visible.reshape(*visible.shape[:-2], -1, rows, visible.shape[-1] // columns, columns)
    return tiles.any((-3, -1)), tiles.all((-3, -1))


def members(found, count):
    first, first_full, end_full, end = (np.asarray(bound)[..., None] for bound in found)
    assert np.all((first >= 0) & (first <= first_full) & (first_full <= end_full) & (end_full <= end) & (end <= count))
    index = np.arange(count)
    return (first <= index) & (index < end), (first_full <= index) & (index < end_full)


@pytest.mark.parametrize("has_low", [False, True])
@pytest.mark.parametrize("has_high", [False, True])
@pytest.mark.parametrize(("size", "other_size"), [(8, 4), (4, 16)])
def test_band_range_is_exact(has_low, has_high, size, other_size):
    rng = np.random.default_rng(0)
    start, length, other_length, low, width = rng.integers(0, TOKENS + 1, (5, 4000), dtype=np.int32)
    start, low = start % (TOKENS // size) * size, 2 * low - 80
    high = low + width

    def band(start, length, other_length, low, high):
        low, high = low if has_low else None, high if has_high else None
        return ranges.band_range(start, size, length, other_size, other_length, low, high)

    visited, full = members(jax.jit(jax.vmap(band))(start, length, other_length, low, high), TOKENS // other_size)

    start, length, other_length, low, high = (x[:, None, None] for x in (start, length, other_length, low, high))
    held, other = start + np.arange(size)[:, None], np.arange(TOKENS)
    visible = (held < length) & (other < other_length)
    visible &= ((other >= held + low) | (not has_low)) & ((other <= held + high) | (not has_high))
    meets, is_full = (kind[:, 0] for kind in tile_kinds(visible, size, other_size))
    np.testing.assert_array_equal(full, is_full)
    assert np.all(visited >= meets)
    # A band that starts just past a length may still visit the tile that the length cuts.
    assert np.all((visited & ~meets).sum(-1) <= ~meets.any(-1))


@pytest.mark.parametrize("holds_queries", [True, False])
@pytest.mark.parametrize(("left", "right"), [(None, None), (None, 0), (20, 3)])
def test_segment_ranges_miss_nothing_and_skip_other_documents(holds_queries, left, right):
    rng = np.random.default_rng(1)
    ids = np.sort(rng.integers(0, 3, (200, TOKENS), dtype=np.int32))
    ids[100:] = rng.integers(-1, 2, (100, TOKENS // 8)).repeat(8, axis=1)
    lengths = rng.integers(40, 80, 200, dtype=np.int32)
    spec, tokens = Spec(left=left, right=right), np.zeros((200, TOKENS, 1, 1), np.float32)
    operands = Operands(tokens, tokens, tokens, key_lengths=lengths, query_segments=ids, key_segments=ids)
    table = jax.jit(lambda x: ranges.segment_ranges(spec, layout.prepare(spec, x), Tiles(8, 4), holds_queries))(
        operands
    )

    i, j = np.arange(TOKENS)[:, None], np.arange(TOKENS)
    visible = (ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0) & (j < lengths[:, None, None])
    visible &= (j >= i - (TOKENS if left is None else left)) & (j <= i + (TOKENS if right is None else right))
    meets, is_full = (kind if holds_queries else kind.swapaxes(1, 2) for kind in tile_kinds(visible, 8, 4))
    visited, full = members(np.moveaxis(np.asarray(table), -1, 0), meets.shape[-1])
    assert np.all(visited >= meets) and np.all(full <= is_full)
    np.testing.assert_array_equal(visited[:100], meets[:100])
    np.testing.assert_array_equal(full[:100], is_full[:100])
