"""Time jaxflash beside cuDNN, XLA and the other attention libraries that are installed."""

import argparse
import dataclasses
import fnmatch
import importlib.util

from jaxflash.backends.dispatch import IMPLEMENTATIONS
from jaxflash.cli import machine, terminal
from jaxflash.cli.bench import cases, contenders, measuring, report
from jaxflash.cli.bench.workload import PASSES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cases", help="names or patterns, as in llama,oss-* (default: the GPU table on a GPU, else the CPU table)")
    add("--sweep", action="store_true", help="time the shapes between the table's rows, options' costs and decoding")
    add("--list", action="store_true", help="list the cases and stop")
    add(
        "--contenders",
        type=terminal.names_from([*contenders.PEERS, *machine.BACKENDS, "none"]),
        help=f"some of {','.join(contenders.PEERS)}, our other backends, or none (default: those installed)",
    )
    add("--passes", type=terminal.names_from(PASSES), default=PASSES, help="forward, both, or forward,both (default)")
    add("--implementation", choices=IMPLEMENTATIONS, help="our backend (default: the platform's)")
    add("--seconds", type=terminal.positive(float), help="time spent on each row (default: 0.8 on a GPU, else 3)")
    add("--max-tokens", type=terminal.positive(int), help="shorten longer sequences to this")
    add("--json", type=terminal.output_file, help="write the results to this file, after each row")
    add("--plot", type=terminal.output_file, help="draw the results in this .png, .svg or .pdf file")


def _chosen_cases(arguments: argparse.Namespace) -> list[cases.Case]:
    everything = cases.GPU + cases.CPU + cases.SWEEP
    if arguments.cases is not None:
        chosen = []
        for pattern in arguments.cases.split(","):
            if not (matches := [case for case in everything if fnmatch.fnmatch(case.name, pattern)]):
                raise argparse.ArgumentTypeError(f"--cases got {pattern!r}, which matches no case; see --list")
            chosen += matches
    elif arguments.sweep:
        chosen = cases.SWEEP
    else:
        chosen = everything if arguments.list else cases.GPU if machine.has_gpu() else cases.CPU
    limit = arguments.max_tokens
    return [dataclasses.replace(case, tokens=min(case.tokens, limit or case.tokens)) for case in dict.fromkeys(chosen)]


def run(arguments: argparse.Namespace) -> int:
    console, chosen = terminal.console(), _chosen_cases(arguments)
    if arguments.list:
        for case in chosen:
            console.print(f"{case.name:26} {case}")
        return 0
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"--plot got {arguments.plot}; expected a .png, .svg or .pdf file")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("--plot needs matplotlib: pip install matplotlib")

    console.print(f"{machine.device_name()}; " + ", ".join(" ".join(entry) for entry in machine.versions().items()))
    seconds = arguments.seconds or (0.8 if machine.has_gpu() else 3.0)
    peers = arguments.contenders and [name for name in arguments.contenders if name != "none"]
    rows: list[measuring.Row] = []
    try:
        for row in measuring.measure(chosen, arguments.passes, seconds, peers, arguments.implementation):
            rows.append(row)
            if arguments.json:
                report.write_json(rows, arguments.json)
    finally:
        report.show(rows)
    if not rows:
        raise argparse.ArgumentTypeError("nothing to time: decoding has a forward pass only")
    if arguments.plot:
        report.plot(rows, arguments.plot)
    return 1 if any(row.has_failed for row in rows) else 0
