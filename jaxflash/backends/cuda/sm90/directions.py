"""The Hopper kernels that take a direction: the tangent, and the second-order product.

They walk as the forward and backward kernels do. So their launches are those of the plain passes, with other programs.
"""

import dataclasses

from jaxflash.backends.cuda import common, sm90
from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90.tiles import BackwardTiles, KeyTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.backends.protocol import BASICS
from jaxflash.core.spec import Gradients, Operands, Spec, Wanted, features

# Shared memory holds two stages of keys and values with their tangents up to this size.
MAX_HEAD_SIZE = 128

_TANGENT_SERVES = BASICS | {"softcap", "alibi_slopes", "dropout_rate", "dropout_seeds"}
_SECOND_ORDER_SERVES = (BASICS | {"alibi_slopes"}) - {"scale", "d_scale"}


def serves(spec: Spec, operands: Operands, direction: Gradients, wanted: Wanted | None) -> bool:
    """Whether there is a kernel for the tangent, or with `wanted` for the derivative of those gradients."""
    used = features(spec, operands, wanted).keys()
    if Traits.of(spec, operands).size > MAX_HEAD_SIZE:
        return False
    if wanted is None:
        return used <= _TANGENT_SERVES
    moves_rows = any(array is not None for array in (direction.query, direction.key, direction.value))
    has_plain_scale = bool(common.constants(spec, operands)["kPlainScale"])
    return used <= _SECOND_ORDER_SERVES and has_plain_scale and moves_rows and direction.bias is None


def tangent(spec: Spec, operands: Operands, architecture: int, direction: Gradients) -> Launch:
    chosen, rows_in_registers = tangent_tiles(Traits.of(spec, operands))
    launch = sm90.forward(spec, operands, architecture, chosen)
    others = {"kBiasMoves": direction.bias is not None, "kScaleMoves": direction.scale is not None}
    _replace(launch, "forward", "tangent", direction, kRowsInRegisters=rows_in_registers, **others)
    return dataclasses.replace(launch, target="jaxflash_sm90_tangent")


def backward(spec: Spec, operands: Operands, architecture: int, wanted: Wanted, direction: Gradients) -> Launch:
    chosen, rows_in_registers = second_order_tiles(Traits.of(spec, operands))
    launch = sm90.backward(spec, operands, architecture, wanted, chosen)
    if wanted.query:
        _replace(launch, "queries", "second_order_queries", direction, kRowsInRegisters=rows_in_registers)
    if wanted.key or wanted.value:
        # Narrow tiles leave the consumers registers to spare, and a producer that walks a mask needs them.
        registers = 56 if chosen.keys.queries < 64 else chosen.keys.producer_registers
        _replace(launch, "keys", "second_order_keys", direction, kProducerRegisters=registers)
    return launch


def tangent_tiles(traits: Traits) -> tuple[QueryTiles, bool]:
    """The tiles, and whether the queries stay in registers."""
    consumers, keys = 2 if traits.options or traits.has_segments else 3, 64 if traits.options < 3 else 32
    return QueryTiles(consumers, keys, 2, 3) if traits.size == 64 else QueryTiles(consumers, keys, 1, 2), False


def second_order_tiles(traits: Traits) -> tuple[BackwardTiles, int]:
    """The tiles, and how many of Q and dO the kernel for the queries keeps in registers."""
    if traits.size == 64:
        return BackwardTiles(QueryTiles(2, 64, 2, 3), KeyTiles(128, 64, 1, 3)), 0
    if traits.options or traits.has_segments:
        return BackwardTiles(QueryTiles(2, 32, 1, 3), KeyTiles(128, 32, 1, 3)), 0
    return BackwardTiles(QueryTiles(2, 64, 1, 2), KeyTiles(128, 64, 1, 2, producer_registers=24)), 1


def _replace(launch: Launch, role: str, source: str, direction: Gradients, **constants: Constant) -> None:
    plain = launch.programs[role]
    moving = {"kQueriesMove": direction.query, "kKeysMove": direction.key, "kValuesMove": direction.value}
    constants = dict(plain.constants) | constants | {name: array is not None for name, array in moving.items()}
    launch.programs[role] = Program(
        f"sm90/{source}.cu", plain.architecture, tuple(sorted(constants.items())), plain.generated_headers
    )
