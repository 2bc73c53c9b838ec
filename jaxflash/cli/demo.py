"""Run gpt-oss attention forward and backward on the best device here, beside jax.nn.dot_product_attention."""

import argparse

import jax
import numpy as np

import jaxflash
from jaxflash.cli import accuracy, machine, terminal
from jaxflash.cli.bench import measuring, report, workload
from jaxflash.cli.bench.cases import Case
from jaxflash.cli.bench.workload import PASSES

_REFERENCE_TOKENS = 1024  # the reference needs quadratic memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=terminal.positive(int), help="default: 8192 on a GPU, 1024 elsewhere")


def _layers(tokens: int | None) -> list[Case]:
    """gpt-oss alternates these two. Off a GPU, one of its eight KV heads is enough."""
    size = (1, tokens or 8192, 64, 8, 64) if machine.has_gpu() else (1, tokens or 1024, 8, 1, 64)
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return [
        Case(name, *size, dtype=dtype, sinks=True, window=window) for name, window in (("full", None), ("window", 128))
    ]


def _trial(case: Case) -> accuracy.Trial:
    tokens, group = min(case.tokens, _REFERENCE_TOKENS), case.heads // case.kv_heads
    options = workload.masking(case) | {"sinks": np.linspace(0, 4, group, dtype=np.float32)}
    shapes = (1, tokens, group, case.head_size), (1, tokens, 1, case.head_size)
    return accuracy.Trial(*shapes, case.dtype, options, gradients=("query", "key", "value", "sinks"))


def run(arguments: argparse.Namespace) -> int:
    console, layers = terminal.console(), _layers(arguments.tokens)
    console.print(f"gpt-oss attention with learned sinks, on {machine.device_name()}\n", style="bold")
    is_right = True
    for case in layers:
        shapes, trial = workload.random_shapes(case), _trial(case)
        served = jaxflash.explain(*(shapes[name] for name in ("query", "key", "value")), **workload.masking(case))
        errors = accuracy.errors(accuracy.compile_trial(trial, None)(), accuracy.expected(trial))
        is_right &= all(error <= trial.tolerance(name) for name, error in errors.items())
        console.print(f"{case.name} layer: {case}\n  served by {served}")
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        console.print(f"  error against the float32 reference on {trial.query[1]} tokens: {listed}\n")

    peers = ["cudnn"] if machine.has_nvidia_gpu() else ["xla"]
    rows = list(measuring.measure(layers, PASSES, seconds=0.5, peers=peers))
    console.print("jax.nn.dot_product_attention (cudnn or xla) has no sinks, so it runs without them.\n")
    report.show(rows)
    return 0 if is_right and not any(row.has_failed for row in rows) else 1
