"""What `jax_debug_nans` and `jax_debug_infs` need. An `lse` of -inf marks an empty row, and is no fault to them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.core.spec import Outputs, Spec, map_fields

_MAY_BE_EMPTY = ("lse", "max_logit")


def checked(name: str, compute: Callable[[], Any]) -> Any:
    """The results of `compute`, which is jitted. JAX would search it for a fault by calling it again, without end."""
    with jax.debug_nans(False), jax.debug_infs(False):
        results = compute()

    def check(field: str, array: jax.Array) -> None:
        for kind, is_sought, is_fault in (
            ("nan", jax.config.jax_debug_nans, jnp.isnan),  # type: ignore[attr-defined]
            ("inf", jax.config.jax_debug_infs, jnp.isposinf if field in _MAY_BE_EMPTY else jnp.isinf),  # type: ignore[attr-defined]
        ):
            with jax.debug_nans(False), jax.debug_infs(False):
                if is_sought and is_fault(array).any():
                    raise FloatingPointError(f"invalid value ({kind}) encountered in {name}, in its result for {field}")

    map_fields(check, results)
    return results


def to_residuals(spec: Spec, outputs: Outputs) -> Outputs:
    """Outside `jit`, what the backward pass needs counts as a result, in which `jax_debug_infs` allows no -inf."""
    if not spec.finite_residuals or outputs.lse is None:
        return outputs
    return outputs._replace(lse=jnp.maximum(outputs.lse, jnp.finfo(outputs.lse.dtype).min))


def from_residuals(spec: Spec, outputs: Outputs) -> Outputs:
    if not spec.finite_residuals or outputs.lse is None:
        return outputs
    with jax.debug_infs(False):
        return outputs._replace(lse=jnp.where(outputs.lse == jnp.finfo(outputs.lse.dtype).min, -jnp.inf, outputs.lse))
