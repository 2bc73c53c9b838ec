"""A way in for libraries that call `jax.nn.dot_product_attention` and have no hook of their own, such as Keras."""

import contextlib
from typing import Any

import jax

from jaxflash.api import attention


def patch_jax_nn() -> contextlib.ExitStack:
    """Makes `jax.nn.dot_product_attention` call `attention`, at once and in every thread.

    Such libraries pass `implementation="xla"` or `"cudnn"` to choose among JAX's own kernels. Here both leave the
    choice to the platform, since `attention` would take "xla" for its quadratic reference. Functions that JAX has
    already traced keep the attention that they had.

    Returns:
        What undoes the patch: use it in a `with` statement, or call its `close`.
    """
    undo = contextlib.ExitStack()
    undo.callback(setattr, jax.nn, "dot_product_attention", jax.nn.dot_product_attention)
    jax.nn.dot_product_attention = _in_place_of_jax  # type: ignore[assignment]
    return undo


def _in_place_of_jax(*arrays: Any, implementation: str | None = None, **options: Any) -> Any:
    return attention(*arrays, implementation=None if implementation in ("xla", "cudnn") else implementation, **options)
