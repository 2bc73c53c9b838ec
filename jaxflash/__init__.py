"""Flash attention for JAX."""

from jaxflash import masks, scores
from jaxflash.api import attention, attention_varlen, paged_attention
from jaxflash.backends.dispatch import FallbackWarning
from jaxflash.explanation import Explanation, explain
from jaxflash.exporting import export_checks, load_kernels
from jaxflash.merging import merge
from jaxflash.patching import patch_jax_nn
from jaxflash.quantizing import quantize
from jaxflash.ring import from_zigzag, ring_attention, to_zigzag
from jaxflash.serving import append_pages, ragged_paged_attention
from jaxflash.transforms.autodiff import remat_policy

__all__ = [
    "Explanation",
    "FallbackWarning",
    "append_pages",
    "attention",
    "attention_varlen",
    "explain",
    "export_checks",
    "from_zigzag",
    "load_kernels",
    "masks",
    "merge",
    "paged_attention",
    "patch_jax_nn",
    "quantize",
    "ragged_paged_attention",
    "remat_policy",
    "ring_attention",
    "scores",
    "to_zigzag",
]
