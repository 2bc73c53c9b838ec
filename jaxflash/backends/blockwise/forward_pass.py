"""The forward pass: the reference's on each block, merged along each row of blocks."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends.blockwise.grid import Grid
from jaxflash.backends.reference import formula
from jaxflash.core.spec import Operands, Outputs, Spec


class _Sums(NamedTuple):
    """Over the keys so far, of weights `exp(score - row_max)`."""

    weighted: jax.Array
    total: jax.Array
    row_max: jax.Array  # -inf until the row has a key or a sink
    max_logit: jax.Array | None

    def add(self, part: Outputs) -> "_Sums":
        assert part.lse is not None and part.row_max is not None
        part_max = jnp.where(part.lse == -jnp.inf, -jnp.inf, part.row_max)
        row_max = jnp.maximum(self.row_max, part_max)
        old, new = (jnp.exp(own - _finite(row_max)) for own in (self.row_max, part_max))
        new *= jnp.exp(part.lse)
        weighted = old[..., None] * self.weighted + new[..., None] * part.out
        max_logit = jax.tree.map(jnp.maximum, self.max_logit, part.max_logit)
        return _Sums(weighted, old * self.total + new, row_max, max_logit)

    def outputs(self) -> Outputs:
        out = self.weighted / jnp.where(self.total == 0, 1, self.total)[..., None]
        return Outputs(out, jnp.log(self.total), _finite(self.row_max), self.max_logit)


def _finite(row_max: jax.Array) -> jax.Array:
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def forward(spec: Spec, operands: Operands) -> Outputs:
    spec = dataclasses.replace(spec, residuals=True)
    grid = Grid(spec, operands)

    def visit(piece: Operands, block: formula.Block, sums: _Sums) -> _Sums:
        return sums.add(formula.forward(spec, piece, block))

    def visit_row(row: jax.Array, outputs: Outputs) -> Outputs:
        zeros = jax.tree.map(jnp.zeros_like, grid.cut(outputs, grid.corner(row)))
        empty = zeros.lse - jnp.inf
        sums = grid.over_keys(row, visit, _Sums(zeros.out, zeros.lse, empty, empty if spec.wants_max_logit else None))
        return grid.paste(outputs, sums.outputs(), grid.corner(row))

    return grid.over_queries(visit_row, jax.tree.map(jnp.zeros_like, Outputs.shapes(spec, operands)))
