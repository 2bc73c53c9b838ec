"""Checks the options that are Python values. This runs on every eager call, so the usual cases come first."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflash.backends.dispatch import IMPLEMENTATIONS
from jaxflash.core.spec import MAX_OFFSET, MAX_WINDOW

_ALIASES = {"xla": "reference", "cudnn": "cuda"}
_FLOAT32 = np.finfo(np.float32)
# Kernels divide the scale by the cap, which must stay a normal float32. A larger cap changes no score under 1e15, and a
# smaller one leaves every score as good as zero.
_LEAST_CAP, _GREATEST_CAP = 2.0**-64, 2.0**64
# The names of `lax.Precision`, `lax.DotAlgorithmPreset` and `jax.default_matmul_precision` that ask for all of float32.
_HIGHEST = {
    "highest",
    "float32",
    "f32_f32_f32",
    "f64_f64_f64",
    "tf32_tf32_f32_x3",
    "bf16_bf16_f32_x6",
    "bf16_bf16_f32_x9",
}
_PRECISIONS = {"default", "high", "fastest", "bfloat16", "bfloat16_3x", "tensorfloat32", *_HIGHEST} | {
    preset.name.lower() for preset in jax.lax.DotAlgorithmPreset
}


class Options(NamedTuple):
    """The static half of a call, before shapes are known."""

    scale: float | None  # None stands for the default, or for an array
    left: int | None
    right: int | None
    offset: int
    bottom_right: bool
    softcap: float | None
    dropout_rate: float
    highest_precision: bool
    reproducible: bool
    forward_mode: bool
    batch_invariant: bool
    implementation: str | None
    return_residual: bool
    return_max_logit: bool
    finite_residuals: bool
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None

    @property
    def has_functions(self) -> bool:
        return self.score_mod is not None or self.mask_mod is not None

    def without_functions(self) -> "Options":
        return self._replace(score_mod=None, mask_mod=None)


def describe(value: Any) -> str:
    """How an error shows what came."""
    if isinstance(value, jax.core.Tracer):
        return f"a traced {value.dtype} array of shape {value.shape}"
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return f"a {value.dtype} array of shape {value.shape}"
    text = repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_real(value: Any) -> bool:
    return isinstance(value, float | numbers.Real) and not isinstance(value, bool)


def _as_float(value: Any) -> float:
    """A real number as a Python float. NumPy would compare a float16 with a limit by rounding the limit."""
    try:
        return float(value)
    except OverflowError:
        return math.inf


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a Python bool, but got {describe(value)}")
    return bool(value)


def function(name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, but got {describe(value)}")
    return value


def static_scale(scale: Any) -> float | None:
    """The scale if kernels can take it as a constant, which needs it positive."""
    if not is_real(scale):
        return None
    if not abs(_as_float(scale)) <= float(_FLOAT32.max):
        raise ValueError(f"scale must be finite in float32, but got {scale!r}")
    return float(scale) if float(scale) >= float(_FLOAT32.tiny) else None


def window(local_window_size: Any, is_causal: Any) -> tuple[Any, Any]:
    """How far a query sees to its left and to its right: each an int, None for unbounded, or a scalar array."""
    left = right = None
    if local_window_size is not None:
        is_pair = isinstance(local_window_size, tuple | list) or getattr(local_window_size, "ndim", 0) == 1
        sides = local_window_size if is_pair else (local_window_size,) * 2
        expected = "local_window_size must be an int or a pair (left, right) of ints or None"
        if len(sides) != 2:
            raise ValueError(f"{expected}, but got {describe(local_window_size)}")
        sides = [side.item() if isinstance(side, np.ndarray) and side.ndim == 0 else side for side in sides]
        if not all(side is None or is_integer(side) or _is_integer_scalar(side) for side in sides):
            raise TypeError(f"{expected}, but got {describe(local_window_size)}")
        if any(is_integer(side) and side < 0 for side in sides):
            raise ValueError(
                f"local_window_size must not be negative (None is an unbounded side), but got {local_window_size!r}"
            )
        left, right = (side if not is_integer(side) else int(side) if side < MAX_WINDOW else None for side in sides)
    return left, 0 if flag("is_causal", is_causal) else right


def _is_integer_scalar(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.ndim == 0 and jax.dtypes.issubdtype(value.dtype, np.integer)


def clamp_offset(offset: int) -> int:
    return max(-MAX_OFFSET, min(int(offset), MAX_OFFSET))


def is_bottom_right(align: Any) -> bool:
    if not isinstance(align, str) or align not in ("top_left", "bottom_right"):
        raise ValueError(f"align must be 'top_left' or 'bottom_right', but got {describe(align)}")
    return align == "bottom_right"


def softcap(value: Any) -> float | None:
    if value is None:
        return None
    if not is_real(value):
        raise TypeError(f"softcap must be a Python number or None, but got {describe(value)}")
    if not float(_FLOAT32.tiny) <= _as_float(value) <= float(_FLOAT32.max):
        raise ValueError(f"softcap must be positive and finite in float32 (None turns it off), but got {value!r}")
    return None if float(value) > _GREATEST_CAP else max(float(value), _LEAST_CAP)


def dropout_rate(rate: Any, rng: Any) -> float:
    if not is_real(rate):
        raise TypeError(f"dropout_rate must be a Python number, but got {describe(rate)}")
    if not 0 <= _as_float(rate) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, but got {rate!r}")
    if rate and rng is None:
        raise ValueError(f"dropout_rng must be a PRNG key when dropout_rate is {rate!r}, but got None")
    return float(rate)


def is_highest(precision: Any) -> bool:
    if precision is None:
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return precision is not None and str(getattr(precision, "name", precision)).lower() in _HIGHEST
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return is_highest(precision[0]) | is_highest(precision[1])
    name = precision.name if isinstance(precision, jax.lax.Precision | jax.lax.DotAlgorithmPreset) else precision
    if not isinstance(name, str) or name.lower() not in _PRECISIONS:
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or a lax.Precision, but got {describe(precision)}"
        )
    return name.lower() in _HIGHEST


def implementation(name: Any) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str) or _ALIASES.get(name, name) not in IMPLEMENTATIONS:
        names = ", ".join(repr(known) for known in (*IMPLEMENTATIONS, *_ALIASES))
        raise ValueError(f"implementation must be None or one of {names}, but got {describe(name)}")
    return _ALIASES.get(name, name)
