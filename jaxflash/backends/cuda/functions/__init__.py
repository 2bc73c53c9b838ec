"""Compiles `score_mod` and `mask_mod` into the kernels. The other end is kernels/functions."""

import math

from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.functions import headers
from jaxflash.backends.cuda.headers import constant
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core.expressions import ScoreMod
from jaxflash.core.spec import Operands, Spec, Wanted

SCORE_HEADER, MASK_HEADER = "functions/score_mod.h", "functions/mask_mod.h"

_EXACT_SUM_BYTES = 8 * constant("kLimbs")


def generated_headers(spec: Spec, operands: Operands, queries: int, keys: int) -> dict[str, Constant]:
    generated: dict[str, Constant] = {}
    if spec.score_mod:
        generated[SCORE_HEADER] = headers.score_mod(spec.score_mod, operands, queries, keys)
    if spec.mask_mod:
        generated[MASK_HEADER] = headers.mask_mod(spec.mask_mod, operands)
    return generated


def only_adds(function: ScoreMod) -> bool:
    """Whether the backward pass can do without the old score, once it has the new one."""
    if headers.is_long(function):
        return False
    expression = function.derivatives
    others = expression.keeping(expression.results[1:]).operations
    return headers.is_one(expression, expression.results[1]) and all(one.name != "score" for one in others)


def follows_diagonals(function: ScoreMod) -> bool:
    """Whether it depends on the two tokens through their difference alone."""
    return headers.diagonal_steps(function.value)[function.value.results[0]] == 0


def gradient_constants(spec: Spec, wanted: Wanted) -> dict[str, Constant]:
    """For a kernel that includes kernels/functions/captured_sums.cuh."""
    bits = sum(is_wanted << number for number, is_wanted in enumerate(wanted.captured))
    return {"kWantsCaptured": bits, "kExactSums": bool(bits) and spec.reproducible}


def add_exact_sums(launch: Launch, spec: Spec, operands: Operands, wanted: Wanted) -> None:
    """What makes the gradients of the captured arrays reproducible."""
    if not (spec.reproducible and wanted.captured):
        return
    *batch, _, heads, _ = operands.query.shape
    kv_heads = operands.key.shape[-2]
    for number, array in enumerate(operands.captured):
        if wanted.captured[number]:
            # Partitioning may give each batch entry and KV head a copy of its own.
            elements = min(array.shape[-2], heads // kv_heads) * array.shape[-1]
            if spec.devices == 1:
                elements = -(-math.prod(array.shape) // (math.prod(batch) * kv_heads))
            launch.scratch[f"exact_sums_{number}"] = elements * _EXACT_SUM_BYTES
    launch.programs["round_sums"] = Program.of("functions/round_sums.cu", launch.architecture, {})
