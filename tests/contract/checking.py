"""Judges results against the float64 oracle.

The rule: an element's error is at most twice the worst of plain attention in the same dtype, plus `eps(dtype)` times
the summed magnitudes of its terms. float32 on a GPU is held to a bound on the error's norm instead. So is the
reference in float32: it is plain attention itself, and the worst elements of two such can differ by more than twice.
"""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest

from contract import oracle, support
from contract.calls import FP32, Call, dense
from contract.running import program, result_names, run, traced_inputs

GPU_FLOAT32_ERROR = {False: 2e-5, True: 2e-6}  # by whether precision is "highest"
FEW_KEYS = 8  # with so few in a row, the terms of the score's gradient cancel
UNDERFLOW = 1e-30


def dropout_pattern(call, implementation="reference"):
    """Which pairs [..., N, T, S] the call keeps, read off the output for equal scores and one-hot values."""
    query, key = call.arguments["query"], call.arguments["key"]
    keys = key.shape[-3]
    arguments = {name: value for name, value in call.arguments.items() if name.startswith(("dropout", "cu_seqlens"))}
    arguments |= {
        "query": np.zeros_like(query),
        "key": np.zeros_like(key),
        "value": np.broadcast_to(np.eye(keys, dtype=call.dtype)[:, None], (*key.shape[:-1], keys)),
    }
    with jax.default_device(support.device(implementation)):
        return run(Call(call.function, arguments, (), None, None), implementation)["out"].swapaxes(-2, -3) != 0


def _eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def _describe(name, got, exact, allowed):
    """One line on where `got` is further from `exact` than `allowed`, or None."""
    error = np.abs(got - exact)
    is_bad = ~(error <= allowed)
    if not is_bad.any():
        return None
    places = np.argwhere(is_bad)
    first = tuple(places[0].tolist())
    box = ", ".join(f"{low}:{high + 1}" for low, high in zip(places.min(0), places.max(0), strict=True))
    excess = np.max(np.nan_to_num(error, posinf=0) / np.maximum(allowed, UNDERFLOW))
    return (
        f"{name}{list(got.shape)}: {is_bad.mean():.2%} bad within [{box}], {np.isnan(got).sum()} NaN, up to "
        f"{excess:.3g}x allowed, first at {list(first)} is {got[first]:.4g} for {exact[first]:.4g}, "
        f"off by {error[first]:.2g}"
    )


class Expected:
    """The oracle's results for a call, and how far from them an implementation may be."""

    def __init__(self, call):
        self.call = call
        arguments = oracle.gather_pages(call.arguments) if call.function == "paged_attention" else call.arguments
        is_packed = call.function == "attention_varlen"
        geometry = oracle.varlen_geometry(arguments) if is_packed else oracle.dense_geometry(arguments)
        rate = arguments.get("dropout_rate")
        keep = dropout_pattern(call) / (1 - rate) if rate else None
        backward = call.wanted, call.d_out, call.d_lse
        exact = oracle.Attention(arguments, geometry, keep)
        self.exact = exact.results(*backward)
        self.plain = oracle.Attention(arguments, geometry, keep, call.dtype).results(*backward)
        self.magnitudes = exact.magnitudes(*backward, independent_rows=call.dtype != FP32)
        # L is the float32 log of a sum, whose relative error becomes L's absolute one.
        for name in ("lse", "max_logit"):
            size = np.abs(np.nan_to_num(self.exact[name], neginf=0))
            self.magnitudes[name] = 1 + size * _eps(FP32) / _eps(call.dtype)
        self.has_few_keys = np.count_nonzero(exact.probs) <= FEW_KEYS * np.count_nonzero(exact.probs.any(-1))

    def _dtype(self, name):
        return self.call.arguments[name[2:]].dtype if name[:2] == "d_" else self.call.dtype if name == "out" else FP32

    def _norm_bound(self, name, exact, plain_error, is_highest):
        cancels = name in ("d_sinks", "d_scale") or (self.has_few_keys and name in ("d_query", "d_key", "d_bias"))
        size = np.linalg.norm(self.magnitudes[name] if cancels else exact)
        is_highest = is_highest or self.call.arguments.get("precision") == "highest"
        bound = GPU_FLOAT32_ERROR[is_highest] * size
        # The bound is promised for unit Gaussian scores. Far from those, float32 itself may not reach it.
        return max(bound, 2 * np.linalg.norm(plain_error))

    def fault(self, name, got, by_norm, is_highest=False):
        """One line on what is wrong with a result, or None."""
        exact, magnitude = self.exact[name], self.magnitudes[name]
        if (got.shape, got.dtype) != (exact.shape, self._dtype(name)):
            return f"{name}: got {got.dtype}{list(got.shape)}, expected {self._dtype(name)}{list(exact.shape)}"
        eps = max(_eps(self.call.dtype), _eps(got.dtype))
        by_norm = by_norm and got.dtype == FP32

        # An L that is -inf or hugely negative is compared on its own, so that it does not excuse the other rows.
        got, is_huge = got.astype(np.float64), np.abs(exact) > oracle.HUGE
        agrees = is_huge & np.isclose(got, exact, rtol=4 * _eps(FP32), atol=0)
        plain_error = np.where(is_huge, 0, self.plain[name]) - np.where(is_huge, 0, exact)
        got, exact = np.where(agrees, 0, got), np.where(agrees, 0, exact)

        if by_norm:
            allowed = self._norm_bound(name, np.where(is_huge, 0, exact), plain_error, is_highest)
            if not (error := np.linalg.norm(got - exact)) <= allowed:
                typical = allowed / np.sqrt(exact.size)
                return f"{_describe(name, got, exact, typical)}; error norm {error / (allowed or 1):.3g}x allowed"
        else:
            allowed = 2 * np.abs(plain_error).max(initial=0) + eps * magnitude
        return _describe(name, got, exact, np.where(magnitude == 0, UNDERFLOW, allowed))

    def fault_of(self, implementation, name, got):
        """`fault`, by the rule that this implementation is held to."""
        is_reference = implementation == "reference"
        by_norm = self.call.dtype == FP32 and (is_reference or support.runs_on_gpu(implementation))
        return self.fault(name, got, by_norm, is_highest=is_reference)

    def judge(self, results, implementation):
        __tracebackhide__ = True
        names = result_names(self.call) + [f"d_{name}" for name in self.call.wanted]
        assert set(results) == set(names)
        faults = {name: self.fault_of(implementation, name, results[name]) for name in names}
        if any(faults.values()):
            right = ", ".join(name for name in names if not faults[name]) or "nothing"
            pytest.fail(" | ".join([*filter(None, faults.values()), f"right: {right}"]), pytrace=False)


def check_wide_heads_round_little(implementation):
    """Plain jnp attention on a CPU can be as close as 3.4e-7 here. One running sum over a head gives 5e-7."""
    call = dense(100, 100, d=256, dtype=FP32, wanted=())
    exact = Expected(call).exact["out"]
    assert np.linalg.norm(run(call, implementation)["out"] - exact) < 3.4e-7 * np.linalg.norm(exact)


def servable_part(call, implementation, function=None):
    """Asserts that what the implementation refuses by design raises. Returns the call without it, or None."""
    refused = support.refused(implementation, call)
    if not refused:
        return call
    with pytest.raises((ValueError, NotImplementedError), match=f"(?i){implementation}"):
        jax.jit(program(call, implementation, function)).lower(traced_inputs(call))
    wanted = tuple(name for name in call.wanted if f"d_{name}" not in refused)
    rest = dataclasses.replace(call, wanted=wanted)
    return None if support.refused(implementation, rest) else rest


def check(call, implementation, function=None):
    """Runs a call and judges it. Returns its results, or None if the implementation rightly refused it."""
    if (call := servable_part(call, implementation, function)) is None:
        return None
    results = run(call, implementation, function)
    Expected(call).judge(results, implementation)
    return results
