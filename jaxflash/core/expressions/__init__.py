"""`score_mod` and `mask_mod` as backends see them: short lists of scalar operations."""

from jaxflash.core.expressions.evaluation import evaluate, mask_of_block, scores_of_block
from jaxflash.core.expressions.format import OPERATIONS, Expression, MaskMod, Operation, ScoreMod

__all__ = [
    "OPERATIONS",
    "Expression",
    "MaskMod",
    "Operation",
    "ScoreMod",
    "evaluate",
    "mask_of_block",
    "scores_of_block",
]
