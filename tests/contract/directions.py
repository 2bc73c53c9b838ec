"""The tangents of a call's results and gradients: worked out by hand in NumPy, run, and judged by the usual rule."""

import dataclasses
import functools

import jax
import numpy as np

import jaxflash
from contract import oracle
from contract.calls import DIFFERENTIABLE, normal
from contract.checking import Expected, dropout_pattern
from contract.running import program, traced_inputs


def draw_direction(call, names=None):
    """A tangent for each named argument, by default all. Like the argument, it has NaN where that must not matter."""
    rng, arguments = np.random.default_rng(7), call.arguments
    names = names or [name for name in DIFFERENTIABLE if isinstance(arguments.get(name), np.ndarray)]
    sizes = {name: np.where(np.isnan(arguments[name]), np.nan, 0.1 if name == "scale" else 1) for name in names}
    return {name: np.asarray(size * normal(rng, size.shape), arguments[name].dtype) for name, size in sizes.items()}


class Moving(oracle.Attention):
    def tangents(self, direction, call, *, magnitudes=False):
        """Of `out`, `lse` and the wanted of `d_query`, `d_key` and `d_value`; or their terms' summed magnitudes."""
        size, sign = (np.abs, 1) if magnitudes else (np.asarray, -1)
        steps = {name: np.zeros_like(self.arguments[name]) for name in ("query", "key", "value")} | direction
        t_query = self._by_head(steps["query"])
        t_key, t_value = (self._by_head(steps[name]).repeat(self.group, -3) for name in ("key", "value"))
        t_bias, t_sinks, t_scale = (self._load(steps.get(name, 0)) for name in ("bias", "sinks", "scale"))

        t_scaled = size(self.scale * t_query @ self.key.mT) + size(self.scale * self.query @ t_key.mT)
        t_scaled = t_scaled + size(t_scale * self.dots)
        t_scores = t_scaled * self.cap_slope + size(t_bias)
        t_lse = (self.probs * t_scores).sum(-1, keepdims=True) + self.sink_probs * size(t_sinks)[..., None, None]
        t_probs = self.probs * (t_scores + sign * t_lse)
        t_weights = self._round(t_probs * self.keep)
        t_out = t_weights @ size(self.value) + self.weights @ size(t_value)
        results = {"out": self._round(t_out).swapaxes(-2, -3), "lse": t_lse[..., 0].mT}
        if not call.wanted:
            return results

        d_out, d_lse, d_probs = self._cotangents(call.d_out, call.d_lse)
        d_probs, t_d_probs = size(d_probs), size(self._round(d_out @ t_value.mT) * self.keep)
        delta = (self.probs * d_probs).sum(-1, keepdims=True) + sign * size(d_lse)
        t_delta = (t_probs * d_probs + self.probs * t_d_probs).sum(-1, keepdims=True)
        if magnitudes:  # as in the gradients' own rule, the rounded output counts too
            delta = delta + np.abs(d_out * self.out).sum(-1, keepdims=True)
            t_delta = t_delta + (np.abs(d_out) * t_out).sum(-1, keepdims=True)
        d_scores = self.probs * (d_probs + sign * delta)
        t_d_scores = t_probs * (d_probs + sign * delta) + self.probs * (t_d_probs + sign * t_delta)
        slope, t_slope = size(self.scale) * self.cap_slope, size(t_scale) * self.cap_slope
        if cap := self.arguments.get("softcap"):
            t_slope = t_slope + sign * 2 * slope * size(np.tanh(self.scale * self.dots / cap)) * t_scaled / cap
        d_dots, t_d_dots = self._round(d_scores * slope), self._round(t_d_scores * slope + d_scores * t_slope)

        def over_group(array):
            return array.reshape(*array.shape[:-3], -1, self.group, *array.shape[-2:]).sum(-3)

        gradients = {
            "query": t_d_dots @ size(self.key) + d_dots @ size(t_key),
            "key": over_group(t_d_dots.mT @ size(self.query) + d_dots.mT @ size(t_query)),
            "value": over_group(t_weights.mT @ size(d_out)),
        }
        return results | {f"d_{name}": self._round(gradients[name]).swapaxes(-2, -3) for name in call.wanted}


def geometry_of(call):
    return (oracle.varlen_geometry if call.function == "attention_varlen" else oracle.dense_geometry)(call.arguments)


class ExpectedTangents(Expected):
    def __init__(self, call, direction):
        self.call, rate = call, call.arguments.get("dropout_rate")
        setting = call.arguments, geometry_of(call), dropout_pattern(call) / (1 - rate) if rate else None
        exact = Moving(*setting)
        self.exact = exact.tangents(direction, call)
        self.plain = Moving(*setting, call.dtype).tangents(direction, call)
        self.magnitudes = exact.tangents(direction, call, magnitudes=True)
        self.has_few_keys = True  # a tangent's terms cancel however many they are


def tangent_program(call, implementation):
    """A function from `traced_inputs` and a direction to the tangents of the results and of the wanted gradients."""
    evaluate = program(call, implementation, functools.partial(getattr(jaxflash, call.function), forward_mode=True))
    return lambda inputs, direction: jax.jvp(
        lambda moved: evaluate(inputs | moved), ({name: inputs[name] for name in direction},), (direction,)
    )[1]


def check_tangents(call, implementation, names=None):
    call = dataclasses.replace(call, wanted=tuple(name for name in call.wanted if name in ("query", "key", "value")))
    direction = draw_direction(call, names)
    results = jax.jit(tangent_program(call, implementation))(traced_inputs(call), direction)
    ExpectedTangents(call, direction).judge(jax.device_get(results), implementation)
