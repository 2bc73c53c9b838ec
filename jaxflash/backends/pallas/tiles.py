"""Tile sizes for each target, kernel and head size."""

from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxflash.backends.pallas.target import Target
from jaxflash.core import paging
from jaxflash.core.spec import Operands

Kernel = Literal["forward", "dq", "dkv", "dbias"]

SMALLEST = 16  # the least that Triton's matrix product takes on any axis
LARGEST = 256


class Tiles(NamedTuple):
    """An instance of `forward` or `dq` holds queries and walks over keys; `dkv` and `dbias` do the reverse."""

    queries: int
    keys: int
    warps: int = 4  # of 32 lanes, or of 64 on AMD's Instinct cards
    stages: int = 1  # how many steps of a loop have their loads in flight
    slab: int = LARGEST  # columns of a head that a dot product reads at a time; the kernels of a call must agree


# For 16-bit inputs, keyed by the largest head size served. Only Hopper's at 64 have been timed: there `dq` is a
# third slower with 128 queries. For `dkv`, Tiles(32, 128, 4, 3) is 5% faster, but takes nearly all registers before
# any option adds to them.
_HALF: dict[Target, dict[Kernel, dict[int, Tiles]]] = {
    Target.SM90: {
        "forward": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 3)},
        "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 32, 4, 2)},
        "dkv": {64: Tiles(64, 64, 4, 3), 128: Tiles(32, 128, 8, 3), 256: Tiles(32, 32, 8, 2)},
    },
    Target.SM80: {
        "forward": {64: Tiles(128, 64, 4, 3), 128: Tiles(128, 32, 8, 2), 256: Tiles(64, 32, 4, 2)},
        "dq": {64: Tiles(64, 64, 4, 2), 128: Tiles(64, 32, 4, 2), 256: Tiles(32, 16, 4, 2)},
        "dkv": {64: Tiles(32, 64, 4, 2), 128: Tiles(32, 64, 4, 2), 256: Tiles(16, 32, 8, 2)},
    },
    Target.GFX942: {
        "forward": {64: Tiles(128, 64), 128: Tiles(128, 64), 256: Tiles(64, 32)},
        "dq": {64: Tiles(128, 32), 128: Tiles(128, 32), 256: Tiles(64, 16)},
        "dkv": {64: Tiles(32, 128), 128: Tiles(32, 128), 256: Tiles(16, 64)},
    },
    Target.GFX950: {
        "forward": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 64, 4, 2), 256: Tiles(64, 32, 4, 2)},
        "dq": {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 32, 4, 2), 256: Tiles(64, 32)},
        "dkv": {64: Tiles(32, 128, 4, 2), 128: Tiles(32, 128, 4, 2), 256: Tiles(32, 64)},
    },
    # Radeon's tiles are cut down until they do not spill. RDNA 3 holds each operand of a product in both halves of a
    # wave, so a head of 128 takes a quarter of the registers, and the backward kernels need four such at once.
    Target.GFX1100: {
        "forward": {64: Tiles(128, 32, 8), 128: Tiles(128, 16, 8, slab=32), 256: Tiles(32, 16, 8, slab=32)},
        "dq": {64: Tiles(128, 16, 8), 128: Tiles(64, 16, 8, slab=32), 256: Tiles(32, 16, 8, slab=32)},
        "dkv": {64: Tiles(16, 64, 8), 128: Tiles(32, 32, 8, slab=32), 256: Tiles(16, 32, 8, slab=32)},
    },
    Target.GFX1201: {
        "forward": {64: Tiles(128, 64, 8), 128: Tiles(128, 32, 8), 256: Tiles(64, 16, 8, slab=32)},
        "dq": {64: Tiles(128, 32, 8), 128: Tiles(128, 16, 8), 256: Tiles(64, 16, 8, slab=32)},
        "dkv": {64: Tiles(32, 128, 8), 128: Tiles(16, 64, 8), 256: Tiles(16, 32, 8, slab=32)},
    },
}

# A float32 product is three or six bfloat16 ones, whose operands leave room for small tiles only.
_FLOAT32: dict[Kernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(64, 32), 128: Tiles(64, 16), 256: Tiles(16, 16)},
    "dq": {64: Tiles(64, 32), 128: Tiles(32, 16), 256: Tiles(16, 16)},
    "dkv": {64: Tiles(32, 64), 128: Tiles(16, 32), 256: Tiles(16, 16)},
}

# Small and not square, so that short inputs cross every kind of tile boundary.
_INTERPRETED: dict[Kernel, Tiles] = {"forward": Tiles(64, 32), "dq": Tiles(64, 32), "dkv": Tiles(32, 64)}


def padded(size: int) -> int:
    """The tile extent that holds `size` elements: Triton needs a power of two."""
    return max(SMALLEST, 1 << (size - 1).bit_length())


def _from_table(target: Target, kernel: Kernel, operands: Operands) -> Tiles:
    if kernel == "dbias":
        tiles = _from_table(target, "dkv", operands)
        return tiles._replace(keys=min(tiles.keys, 64), stages=1)
    if target is Target.INTERPRETER:
        return _INTERPRETED[kernel]
    table = _FLOAT32 if operands.query.dtype == jnp.float32 else _HALF[target]
    tiles = table[kernel][max(64, padded(operands.query.shape[-1]), padded(operands.value.shape[-1]))]
    if operands.bias is not None or operands.mask is not None:
        # Their tiles take shared memory in every stage.
        return tiles._replace(stages=max(1, tiles.stages - 1))
    return tiles


def choose(target: Target, kernel: Kernel, operands: Operands) -> Tiles:
    """The table's tiles, cut down to short inputs. Each sequence of a ragged batch takes whole tiles."""
    tiles = _from_table(target, kernel, operands)
    queries = min(tiles.queries, padded(-(-operands.query.shape[-3] // paging.sequences(operands))))
    keys = min(tiles.keys, padded(operands.key.shape[-3]))
    is_cut = (queries, keys) != (tiles.queries, tiles.keys)
    return tiles._replace(queries=queries, keys=keys, warps=min(tiles.warps, 4) if is_cut else tiles.warps)


def instances_to_fill(target: Target) -> int:
    """About how many instances of unequal length keep a whole GPU busy."""
    return 8 if target is Target.INTERPRETER else 1024
