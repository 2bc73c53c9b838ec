"""Derivatives of any order: the reference's, added up over the blocks."""

import jax
import jax.numpy as jnp

from jaxflash.backends.blockwise.grid import Grid
from jaxflash.backends.reference import derivatives
from jaxflash.backends.reference.formula import Block
from jaxflash.core.spec import Cotangents, Gradients, Operands, Outputs, Spec, Wanted, wide_dtype


def tangent(spec: Spec, operands: Operands, outputs: Outputs, *directions: Gradients) -> Outputs:
    """As `reference.derivatives.tangent`."""
    grid = Grid(spec, operands)

    def visit_row(row: jax.Array, results: Outputs) -> Outputs:
        rows = grid.cut(outputs, grid.corner(row))

        def visit(piece: Operands, block: Block, sums: Outputs) -> Outputs:
            part = derivatives.tangent(spec, piece, rows, *grid.cut(directions, block), block=block)
            return jax.tree.map(jnp.add, sums, part)

        sums = grid.over_keys(row, visit, jax.tree.map(jnp.zeros_like, Outputs(rows.out, rows.lse)))
        return grid.paste(results, sums, grid.corner(row))

    return grid.over_queries(visit_row, jax.tree.map(jnp.zeros_like, Outputs(outputs.out, outputs.lse)))


def backward(
    spec: Spec,
    operands: Operands,
    outputs: Outputs,
    cotangents: Cotangents,
    wanted: Wanted,
    *directions: Gradients,
) -> Gradients:
    """As `reference.derivatives.backward`."""
    grid = Grid(spec, operands)

    def visit_row(row: jax.Array, totals: Gradients) -> Gradients:
        rows, (d_out, d_lse) = grid.cut((outputs, cotangents), grid.corner(row))
        is_new = grid.queries.is_new(row)[:, None]
        d_rows = Cotangents(
            jnp.where(is_new[..., None], d_out, 0), None if d_lse is None else jnp.where(is_new, d_lse, 0)
        )

        def visit(piece: Operands, block: Block, totals: Gradients) -> Gradients:
            part = derivatives.backward(spec, piece, rows, d_rows, wanted, *grid.cut(directions, block), block=block)
            return grid.paste(totals, jax.tree.map(jnp.add, grid.cut(totals, block), part), block)

        return grid.over_keys(row, visit, totals)

    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape, wide_dtype(array.dtype)), wanted.select(operands))
    return grid.over_queries(visit_row, zeros)
