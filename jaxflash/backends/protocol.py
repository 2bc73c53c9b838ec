"""What a backend provides. Each is a module or an object with these four functions, and the set `SERVES`.

`SERVES` names the fields of `core.spec` that the backend implements, and `d_bias` and so on for their gradients.
`dispatch` refuses a call that uses any other, before it asks `refusal`. The reference serves everything.

A backend with kernels for further derivatives also has `serves_direction(spec, operands, direction, wanted)`.
Where that is true, it gets the calls of `tangent` (if `wanted` is None) or of `backward` with that one direction, as
`reference.derivatives` defines them. The blockwise backend gets all others.
"""

from typing import Protocol

from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted

# What nearly every backend serves. A new option never joins these: each backend names it once it has the arithmetic.
BASICS = frozenset(
    {"left", "right", "offset", "offsets", "highest_precision", "reproducible", "bias", "mask", "sinks", "scale"}
    | {"query_lengths", "key_lengths", "query_segments", "key_segments", "d_sinks", "d_scale"}
)
# Pools in any layout, ragged batches, drafts and 8-bit caches.
SERVING = frozenset(
    {"page_table", "pool", "layer", "query_starts", "token_spans", "draft_mask", "query_positions"}
    | {"key_head_scales", "value_head_scales", "key_row_scales", "value_row_scales"}
)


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
