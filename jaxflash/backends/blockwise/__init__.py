"""The reference's formula, applied to a block of queries and keys at a time: plain jnp, in linear memory.

It runs wherever XLA does, and serves every call and every derivative that no kernel does.
"""

from jaxflash.backends import reference
from jaxflash.backends.blockwise.derivatives import backward, tangent
from jaxflash.backends.blockwise.forward_pass import forward
from jaxflash.backends.reference import kernel
from jaxflash.core.spec import Operands, Spec, Wanted

__all__ = ["backward", "forward", "kernel", "refusal", "tangent"]


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    if operands.query_starts is not None:
        return "it does not offer ragged_paged_attention"
    return reference.refusal(spec, operands, wanted)
