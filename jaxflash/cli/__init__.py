"""The `jaxflash` command."""

import argparse
from collections.abc import Sequence

from jaxflash.cli import bench, check, demo, info

_COMMANDS = {"info": info, "check": check, "demo": demo, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    parser = argparse.ArgumentParser(prog="jaxflash", description="Flash attention for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except argparse.ArgumentTypeError as error:
        commands.choices[arguments.command].error(str(error))
    except KeyboardInterrupt:
        return 130
