"""What a backend provides. Each is a module or an object with these four functions."""

from typing import Protocol

from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted


class Backend(Protocol):
    """Backends never see an empty array, and know nothing of vmap, meshes or autodiff."""

    def refusal(self, spec: Spec, operands: Operands, wanted: Wanted | None = None) -> str | None:
        """Why it cannot serve this call (and these gradients of it), or None. Reads only shapes and dtypes."""

    def kernel(self, spec: Spec, operands: Operands) -> str:
        """The name of the kernel that would serve this call."""

    def forward(self, spec: Spec, operands: Operands) -> Outputs: ...

    def backward(
        self, spec: Spec, operands: Operands, outputs: Outputs, cotangents: Cotangents, wanted: Wanted
    ) -> Gradients: ...
