"""Test each available backend against the reference, forward and backward."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

import jaxflash
from jaxflash.cli import accuracy, machine, terminal
from jaxflash.cli.accuracy import Results, Trial


def _paged(key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    return jaxflash.paged_attention(key_pages=key, value_pages=value, **options)


def _with_dropout(**options: Any) -> jax.Array:
    return jaxflash.attention(dropout_rate=0.2, dropout_rng=jax.random.key(0), **options)


def _three_layers(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """Calls of one shape share their traced rules. The one with frozen memory must not cost the next its gradients."""
    layer: Callable[..., jax.Array] = functools.partial(jaxflash.attention, **options)
    cross = layer(query, jax.lax.stop_gradient(value), jax.lax.stop_gradient(key))
    return layer(query, key, value) + cross + jax.checkpoint(layer)(-query, key, value)


def _trials() -> dict[str, Trial]:
    rng = np.random.default_rng(0)
    tokens, heads = 333, 4
    base = Trial((2, tokens, heads, 64), (2, tokens, 2, 64), options={"is_causal": True})

    def variant(*gradients: str, **options: Any) -> Trial:
        return dataclasses.replace(base, options=base.options | options, gradients=base.gradients + gradients)

    sinks = np.linspace(0, 4, heads, dtype=np.float32)
    lengths = np.array([900, 317], np.int32)
    decode = {"key_value_seq_lengths": lengths, "is_causal": True, "sinks": sinks}
    pages = rng.permutation(128).reshape(2, 64).astype(np.int32)
    packing = {"cu_seqlens_q": np.array([0, 100, 100, 320], np.int32), "is_causal": True}
    return {
        "causal": base,
        "sinks": variant("sinks", sinks=sinks),
        "window": variant(local_window_size=(127, 0)),
        "float16, head size 128": Trial((1, 200, 7, 128), (1, 450, 1, 128), "float16"),
        "float32, head size 40": Trial((1, 200, 2, 40), (1, 270, 2, 40), "float32"),
        "head size 256": Trial((1, 200, 2, 256), (1, 200, 1, 256)),
        "lengths": variant(query_seq_lengths=lengths // 4, key_value_seq_lengths=lengths // 3, align="bottom_right"),
        "segment ids": variant(segment_ids=np.sort(rng.integers(4, size=(2, tokens), dtype=np.int32))),
        "varlen": Trial(base.query[1:], base.key[1:], options=packing, function=jaxflash.attention_varlen),
        "mask": variant(mask=rng.random((2, 1, tokens, tokens)) < 0.7),
        "bias": variant("bias", bias=rng.standard_normal((1, heads, tokens, tokens), np.float32)),
        "softcap, ALiBi": variant(softcap=2.0, alibi_slopes=sinks / 16),
        "dropout": dataclasses.replace(base, function=_with_dropout),
        "frozen and checkpointed": dataclasses.replace(base, function=_three_layers),
        "decode": Trial(
            (2, 1, heads, 128), (2, 1024, 1, 128), options=decode | {"align": "bottom_right"}, gradients=()
        ),
        "paged": Trial(
            (2, 2, heads, 64), (128, 16, 2, 64), options=decode | {"page_table": pages}, function=_paged, gradients=()
        ),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        type=terminal.names_from(machine.BACKENDS),
        help="backends to test, separated by commas (default: all that are available and not interpreted)",
    )


def _verdict(trial: Trial, compiled: Future[Callable[[], Results]], expected: Future[Results]) -> tuple[str, str]:
    """passed, failed or refused, and the details."""
    try:
        errors = accuracy.errors(compiled.result()(), expected.result())
    except Exception as error:  # Whatever goes wrong on unfamiliar hardware belongs in the report.
        reason = machine.refusal(error)
        return ("refused", reason) if reason else ("failed", terminal.one_line(error))
    is_right = all(error <= trial.tolerance(name) for name, error in errors.items())
    return "passed" if is_right else "failed", ", ".join(f"{name} {error:.1e}" for name, error in errors.items())


def _verdicts(backends: list[str]) -> Iterator[tuple[str, str, str, str]]:
    """Each backend and trial, with its verdict. They compile side by side, and run one at a time."""
    trials = _trials() if backends else {}
    with machine.compiling_threads() as pool:
        expected = {name: pool.submit(accuracy.expected, trial) for name, trial in trials.items()}
        compiled = {
            (backend, name): pool.submit(accuracy.compile_trial, trial, backend)
            for backend in backends
            for name, trial in trials.items()
        }
        for (backend, name), future in compiled.items():
            yield backend, name, *_verdict(trials[name], future, expected[name])


def run(arguments: argparse.Namespace) -> int:
    console = terminal.console()
    console.print(f"Relative errors against the float32 reference, on {machine.device_name()}")
    counts: collections.Counter[str] = collections.Counter()
    available = []
    for backend in arguments.implementation or machine.BACKENDS:
        if machine.is_interpreted(backend) and not arguments.implementation:
            continue
        if isinstance(reason := machine.probe(backend), str):
            console.print(f"{backend} is unavailable: {reason}", style="dim")
            counts["failed"] += bool(arguments.implementation)
        else:
            available.append(backend)
    for backend, name, verdict, details in _verdicts(available):
        counts[verdict] += 1
        console.print(f"{backend:10} {name:23} {verdict:8} {details}", style="red" if verdict == "failed" else None)
    console.print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['refused']} refused by design")
    return 0 if counts["passed"] and not counts["failed"] else 1
