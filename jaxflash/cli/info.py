"""Show what is installed, and which backends can run here."""

import argparse

import jax

from jaxflash.backends.dispatch import DEFAULTS
from jaxflash.cli import machine, terminal
from jaxflash.explanation import Explanation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def _status(backend: str) -> str:
    found = machine.probe(backend)
    if not isinstance(found, Explanation):
        return f"unavailable: {found}"
    return (
        f"{'interpreted, for testing only' if machine.is_interpreted(backend) else 'available'} (kernel {found.kernel})"
    )


def run(arguments: argparse.Namespace) -> int:
    console = terminal.console()
    console.print(f"Device: {machine.device_name()} (platform {jax.default_backend()}, {jax.device_count()} in all)")
    console.print(", ".join(f"{name} {version}" for name, version in machine.versions().items()), end="\n\n")
    table = terminal.table("backend", "default on", "here")
    for backend in machine.BACKENDS:
        platforms = [platform for platform, default in DEFAULTS.items() if default == backend]
        table.add_row(backend, ", ".join(platforms), _status(backend))
    console.print(table)
    return 0
