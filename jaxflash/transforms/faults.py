"""Reports faults in the values of arrays under `checkify`, and costs nothing elsewhere.

`checkify.debug_check` would give the caller's program an effect, which slows its dispatch and stops its export.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxflash.core import jax_internals

# It has no results, so JAX drops it together with the work that led to it.
_report_p = Primitive("jaxflash_report")
_report_p.multiple_results = True
_report_p.def_impl(lambda is_wrong, *, message: [])
_report_p.def_abstract_eval(lambda is_wrong, *, message: [])
mlir.register_lowering(_report_p, lambda context, is_wrong, *, message: [])


def report(is_wrong: jax.Array, message: str) -> None:
    """Reports the first true entry. In the message, `{index}` is its place along the last axis."""
    if is_wrong.size:
        _report_p.bind(jnp.atleast_1d(is_wrong), message=message)


def _vmap(arrays: Sequence[jax.Array], dims: Sequence[int], *, message: str) -> tuple[list[Any], list[Any]]:
    report(jnp.moveaxis(arrays[0], dims[0], 0), message)
    return [], []


def _checkify(*arguments: Any, message: str) -> Any:
    *state, is_wrong = arguments  # what the state holds differs between releases of JAX
    by_index = is_wrong.any(tuple(range(is_wrong.ndim - 1)))
    error, _ = checkify.checkify(lambda: checkify.check(~by_index.any(), message, index=by_index.argmax()))()
    leaves, tree = jax.tree.flatten(error)
    return jax_internals.add_check(*state, *leaves, err_tree=tree, debug=True)


batching.primitive_batchers[_report_p] = _vmap
if jax_internals.add_check is not None:
    jax_internals.checkify_rules[_report_p] = _checkify
