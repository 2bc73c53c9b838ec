"""What the operators give for each query, and how that becomes `Outputs`. Arrays here have one batch axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.core.spec import Operands, Outputs, Spec


class Rows(NamedTuple):
    """A key's probability is `exp(score - row_max) / row_sum`."""

    out: jax.Array  # [B, T, N, size]
    row_max: jax.Array  # float32 [B, T, N]
    row_sum: jax.Array

    def only_where(self, sees: jax.Array) -> "Rows":
        """Clears the rows that see no key. They hold sentinels, which differ between operators and releases."""
        out = jnp.where(sees[..., None], self.out, 0)
        return Rows(out, jnp.where(sees, self.row_max, -jnp.inf), jnp.where(sees, self.row_sum, 0))

    def with_sinks(self, sinks: jax.Array) -> "Rows":
        row_max = finite(jnp.maximum(self.row_max, sinks[:, None]))
        key_sum = self.row_sum * jnp.exp(self.row_max - row_max)
        row_sum = key_sum + jnp.exp(sinks[:, None] - row_max)
        return Rows(self.out * jnp.where(key_sum == 0, 0, key_sum / row_sum)[..., None], row_max, row_sum)

    def outputs(self, spec: Spec, operands: Operands) -> Outputs:
        out = self.out[..., : operands.value.shape[-1]].astype(operands.query.dtype)
        if not spec.residuals:
            return Outputs(out)
        return Outputs(out, jnp.log(self.row_sum), finite(self.row_max))


def from_outputs(outputs: Outputs) -> Rows:
    """For any two parts of L. The maximum is L, and the sum holds what that rounds off: `exp(lse)` could overflow."""
    assert outputs.lse is not None and outputs.row_max is not None
    first, second = outputs.row_max, finite(outputs.lse)
    rounded = first + second
    return Rows(outputs.out, rounded, jnp.exp(second - (rounded - first)))


def finite(array: jax.Array) -> jax.Array:
    return jnp.where(array == -jnp.inf, 0, array)
