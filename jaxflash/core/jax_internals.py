"""The private names of JAX that every call may use. Should a release lose one, what needs it is all that changes."""

import contextlib
import sys
from typing import Any

import jax.experimental.checkify
import jax.experimental.custom_partitioning  # noqa: F401


def _find(module: str, name: str, default: Any = None) -> Any:
    return getattr(sys.modules.get(f"jax._src.{module}"), name, default)


# The primitives whose lowering is told which devices the program runs on.
primitives_that_need_devices = _find("dispatch", "prim_requires_devices_during_lowering", set())
# The Python side of each `custom_partitioning` call, held weakly under the name in the call's `backend_config`.
partitioning_callbacks = _find("custom_partitioning", "_sharding_callbacks")
# The rule by which `checkify` runs each primitive, and the one that looks for NaN in the results.
checkify_rules = _find("checkify", "error_checks", {})
check_for_nan = _find("checkify", "nan_error_check")
# The rule of `checkify.check`, which adds its error to those so far.
add_check = _find("checkify", "check_discharge_rule")
# A context manager that takes a bool, like the argument of `shard_map`.
check_vma = _find("config", "_check_vma", contextlib.nullcontext)
