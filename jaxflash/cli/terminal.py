"""How the commands read their options and show their results."""

import argparse
import math
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

_Number = TypeVar("_Number", int, float)
_LOG_WIDTH = 200


def console() -> Console:
    """Standard output. In a file or a pipe, tables are not squeezed into 80 columns."""
    return Console(width=None if sys.stdout.isatty() else _LOG_WIDTH, markup=False, highlight=False)


def table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def progress() -> Progress:
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    """An argparse type for some of `choices`, separated by commas."""

    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(filter(None, text.split(","))))
        if not chosen or set(chosen) - set(choices):
            raise argparse.ArgumentTypeError(f"got {text!r}; expected some of {','.join(choices)}")
        return chosen

    return names


def positive(kind: Callable[[str], _Number]) -> Callable[[str], _Number]:
    def positive_number(text: str) -> _Number:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}; expected a positive number")
        return kind(text)

    return positive_number


def output_file(text: str) -> Path:
    """An argparse type that finds a mistaken path before the work is done."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a file name in a folder that exists")
    return path
