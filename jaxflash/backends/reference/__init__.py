"""The reference as a backend: the definition of every pass, on whole arrays."""

from jaxflash.backends.reference.derivatives import backward, tangent
from jaxflash.backends.reference.ragged import forward
from jaxflash.core.spec import Operands, Spec, Wanted

__all__ = ["backward", "forward", "kernel", "refusal", "tangent"]


def refusal(spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
    return "it does not offer batch_invariant" if spec.batch_invariant else None


def kernel(spec: Spec, operands: Operands) -> str:
    return "jnp"
