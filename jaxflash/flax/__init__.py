"""jaxflash for Flax: an `attention_fn` for its own modules, and NNX and Linen modules with more options."""

from importlib.util import find_spec

if find_spec("flax") is None:
    raise ModuleNotFoundError("jaxflash.flax needs Flax: pip install 'jaxflash[flax]'", name="flax")

from jaxflash.flax import linen, nnx
from jaxflash.flax.attention_fn import dot_product_attention

__all__ = ["dot_product_attention", "linen", "nnx"]
