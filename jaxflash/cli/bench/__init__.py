"""Time jaxflash beside cuDNN, XLA and the other attention libraries that are installed."""

import argparse
import dataclasses
import fnmatch
import importlib.util
import re

from jaxflash.backends.dispatch import IMPLEMENTATIONS
from jaxflash.cli import machine, terminal
from jaxflash.cli.bench import cases, contenders, draws, holding, measuring, report
from jaxflash.cli.bench.workload import PASSES

_SHAPE_EXAMPLE = "3x3000x28/4x128"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cases",
        help=f"names, patterns such as oss-*, shapes such as {_SHAPE_EXAMPLE}, or the tables "
        f"{', '.join([*cases.TABLES, *draws.DRAWS])}, separated by commas (default: gpu on a GPU, else cpu)",
    )
    add("--draws", type=terminal.positive(int), default=40, help="shapes in each random table (default: 40)")
    add("--seed", type=int, default=0, help="of the random tables (default: 0)")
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
    add("--rest", type=terminal.positive(float), default=0.0, help="seconds of idling before each burst of calls")
    add(
        "--held",
        type=terminal.positive(int),
        nargs="+",
        default=[],
        metavar="N",
        help="also time jaxflash while another kernel holds N multiprocessors, as a collective does",
    )
    add("--max-tokens", type=terminal.positive(int), help="shorten longer sequences to this")
    add("--json", type=terminal.output_file, help="write the results to this file, after each row")
    add("--plot", type=terminal.output_file, help="draw the results in this .png, .svg or .pdf file")


def _matching(pattern: str, tables: dict[str, list[cases.Case]]) -> list[cases.Case]:
    if pattern in tables:
        return tables[pattern]
    if shape := re.fullmatch(r"{0}x{0}x{0}/{0}x{0}".format(r"([1-9]\d*)"), pattern):
        batch, tokens, heads, kv_heads, head_size = map(int, shape.groups())
        return [cases.Case(pattern, batch, tokens, heads, kv_heads, head_size)]
    if matches := [case for table in tables.values() for case in table if fnmatch.fnmatch(case.name, pattern)]:
        return matches
    raise argparse.ArgumentTypeError(
        f"--cases got {pattern!r}, which matches no case in --list, and is no shape such as {_SHAPE_EXAMPLE}"
    )


def _chosen_cases(arguments: argparse.Namespace) -> list[cases.Case]:
    tables = cases.TABLES | {name: draws.draw(name, arguments.draws, arguments.seed) for name in draws.DRAWS}
    default = "sweep" if arguments.sweep else "*" if arguments.list else "gpu" if machine.has_gpu() else "cpu"
    patterns = default if arguments.cases is None else arguments.cases
    chosen = [case for pattern in patterns.split(",") for case in _matching(pattern, tables)]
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
    if arguments.held and not machine.has_nvidia_gpu():
        raise argparse.ArgumentTypeError("--held needs an NVIDIA GPU")
    if arguments.held and max(arguments.held) >= (count := holding.multiprocessors()):
        raise argparse.ArgumentTypeError(f"--held got {max(arguments.held)}; expected fewer than the card's {count}")

    console.print(f"{machine.device_name()}; " + ", ".join(" ".join(entry) for entry in machine.versions().items()))
    seconds = arguments.seconds or (0.8 if machine.has_gpu() else 3.0)
    peers = arguments.contenders and [name for name in arguments.contenders if name != "none"]
    rows: list[measuring.Row] = []
    try:
        for row in measuring.measure(
            chosen, arguments.passes, seconds, peers, arguments.implementation, arguments.rest, arguments.held
        ):
            rows.append(row)
            if arguments.json:
                report.write_json(rows, arguments.json)
    finally:
        report.show(rows)
    if not rows:
        raise argparse.ArgumentTypeError("nothing to time: decoding has a forward pass only, and hvp needs both")
    if arguments.plot:
        report.plot(rows, arguments.plot)
    return 1 if any(row.has_failed for row in rows) else 0
