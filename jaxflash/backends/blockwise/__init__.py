"""The reference's formula, applied to a block of queries and keys at a time: plain jnp, in linear memory.

It runs wherever XLA does, and serves every call and every derivative that no kernel does.
"""

from jaxflash.backends.blockwise.derivatives import backward, tangent
from jaxflash.backends.blockwise.forward_pass import forward
from jaxflash.backends.reference import kernel, refusal

__all__ = ["backward", "forward", "kernel", "refusal", "tangent"]
