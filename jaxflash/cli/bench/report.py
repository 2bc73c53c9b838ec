"""Shows measurements as a table, as JSON and as a plot."""

import dataclasses
import importlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from jaxflash.cli import machine, terminal
from jaxflash.cli.bench import summary
from jaxflash.cli.bench.contenders import CONTROL, OURS
from jaxflash.cli.bench.measuring import HELD, Measurement, Row

_TITLES = {"forward": "forward", "both": "forward + backward"}
_LONGEST_BAR = 6  # so that one very slow contender does not flatten the plot


def _timed_peers(rows: Sequence[Row]) -> list[str]:
    names = [name for row in rows for name, found in row.measurements.items() if not found.unsupported]
    return [name for name in dict.fromkeys(names) if name != OURS]


def _milliseconds(measurement: Measurement) -> Text:
    if measurement.seconds is None:
        return Text("failed", "red") if measurement.failure else Text("-")
    milliseconds = measurement.seconds * 1e3
    text = f"{milliseconds:.{max(0, 2 - math.floor(math.log10(milliseconds)))}f}"
    return Text(f"{text}!", "red") if measurement.failure else Text(text)


def _megabytes(measurement: Measurement) -> str:
    return "-" if measurement.temporary_bytes is None else f"{measurement.temporary_bytes / 1e6:.1f}"


def _ratio(speedup: float | None) -> Text:
    return Text(f"{speedup:.2f}x", "green" if speedup >= 1 else "yellow") if speedup else Text("-")


def _peer_cells(row: Row, name: str) -> list[Text | str]:
    if name not in row.measurements:
        return ["-"] * 3
    return [_milliseconds(row.measurements[name]), _ratio(row.speedup(name)), _megabytes(row.measurements[name])]


def _show_draws(rows: Sequence[Row]) -> None:
    console = terminal.console()
    console.print()
    for case in dict.fromkeys(row.case for row in rows if row.case.draw):
        console.print(f"{case.name:10} {case}", style="dim")
    table = terminal.table("draw", "passes", "over", "rows", "lowest ratio", "in", "geometric mean")
    for one in summary.summarize(rows):
        lowest, mean = _ratio(one.lowest), _ratio(one.geometric_mean)
        table.add_row(one.draw, one.passes, one.over, str(one.rows), lowest, one.lowest_case, mean)
    if table.rows:
        console.print("", table)


def show(rows: Sequence[Row]) -> None:
    if not rows:
        return
    peers = _timed_peers(rows)
    table = terminal.table("case", "passes")
    for heading in (
        f"{OURS}\nms",
        "TFLOP/s",
        "MB",
        *(text for name in peers for text in (f"{name}\nms", "ratio", "MB")),
    ):
        table.add_column(heading, justify="right")
    for row in rows:
        ours, teraflops = row.measurements[OURS], row.teraflops(OURS)
        cells: list[Text | str] = [_milliseconds(ours), f"{teraflops:.3g}" if teraflops else "-", _megabytes(ours)]
        table.add_row(row.case.name, row.passes, *cells, *(cell for name in peers for cell in _peer_cells(row, name)))

    console = terminal.console()
    console.print(table)
    console.print("\nms: median for one call. ratio: that time over jaxflash's. MB: temporary memory.", style="dim")
    if CONTROL in peers:
        console.print("control: jaxflash without the option whose cost the row shows.", style="dim")
    if any(name.startswith(HELD) for name in peers):
        console.print(f"{HELD}N: jaxflash while another kernel holds N multiprocessors.", style="dim")
    failures: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name, measurement in row.measurements.items():
            if measurement.failure:
                failures.setdefault((name, measurement.failure), []).append(f"{row.case.name} {row.passes}")
    for (name, failure), places in failures.items():
        console.print(f"{name} on {', '.join(places)}: {failure}", style="red", soft_wrap=True)
    if any(row.case.draw for row in rows):
        _show_draws(rows)


def _record(row: Row) -> dict[str, Any]:
    contenders = {}
    for name, measurement in row.measurements.items():
        values = dataclasses.asdict(measurement) | {"teraflops": row.teraflops(name), "ratio": row.speedup(name)}
        contenders[name] = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in values.items()
        }
    return {"case": dataclasses.asdict(row.case), "passes": row.passes, "chain": row.chain, "contenders": contenders}


def write_json(rows: Sequence[Row], path: Path) -> None:
    results = {"device": machine.device_name(), "versions": machine.versions(), "rows": list(map(_record, rows))}
    draws = [one._asdict() for one in summary.summarize(rows)]
    path.write_text(json.dumps(results | {"draws": draws}, indent=1) + "\n")


def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each kind of pass, with a bar for how many times faster jaxflash is than each contender."""
    peers = _timed_peers(rows)
    cases = list(dict.fromkeys(row.case.name for row in rows))
    passes = list(dict.fromkeys(row.passes for row in rows))
    height = 1.6 + 0.16 * len(cases) * (len(peers) + 0.5)
    figure = importlib.import_module("matplotlib.figure").Figure((5 * len(passes), height), layout="constrained")
    thickness, legend = 0.8 / max(len(peers), 1), {}
    for axes, one in zip(figure.subplots(1, len(passes), sharey=True, squeeze=False)[0], passes, strict=True):
        for row in (row for row in rows if row.passes == one):
            ratios = {name: ratio for name in peers if name in row.measurements and (ratio := row.speedup(name))}
            for place, (name, ratio) in enumerate(ratios.items()):
                position = cases.index(row.case.name) + (place - (len(ratios) - 1) / 2) * thickness
                legend[name] = axes.barh(position, min(ratio, _LONGEST_BAR), thickness, color=f"C{peers.index(name)}")
                label = f"{ratio:.2f}" if ratio <= _LONGEST_BAR else f"{ratio:.1f} (cut)"
                axes.bar_label(legend[name], [label], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=_TITLES[one], xlabel="their time / jaxflash's time", ylim=(len(cases) - 0.5, -0.5))
        axes.set_yticks(range(len(cases)), cases)
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=max(len(legend), 1), frameon=False)
    figure.suptitle(f"jaxflash on {machine.device_name()}")
    figure.savefig(path, dpi=130)
