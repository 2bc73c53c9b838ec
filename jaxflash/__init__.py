"""Flash attention for JAX."""

from jaxflash.api import attention, attention_varlen, paged_attention
from jaxflash.autodiff import remat_policy
from jaxflash.dispatch import FallbackWarning
from jaxflash.explanation import Explanation, explain
from jaxflash.merging import merge

__all__ = [
    "Explanation",
    "FallbackWarning",
    "attention",
    "attention_varlen",
    "explain",
    "merge",
    "paged_attention",
    "remat_policy",
]
