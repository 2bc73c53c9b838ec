"""Warnings that point at the user's code."""

import itertools
import sys
import traceback
import warnings

_LIBRARIES = {"jaxflash", "jax", "jaxlib", "flax", "contextlib", "functools"}


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warns at the nearest line outside jaxflash, JAX and Flax. Under `jit`, that is the line that compiles."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe())
    )
    depth = sum(1 for _ in itertools.takewhile(_LIBRARIES.__contains__, packages))
    warnings.warn(message, category, stacklevel=depth + 1)
