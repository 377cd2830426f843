"""The `opgraph` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from opgraph.cli import bench, check, infer, ops, run, show, simplify, spec, warm
from opgraph.cli.importing import import_hint, import_user_module
from opgraph.cli.text import print_error
from opgraph.errors import OpGraphError

_COMMANDS = {
    "infer": infer,
    "simplify": simplify,
    "run": run,
    "show": show,
    "bench": bench,
    "warm": warm,
    "ops": ops,
    "spec": spec,
    "check": check,
}


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, since that takes a while."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib import metadata

        print(f"opgraph {metadata.version('opgraph')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opgraph", description="Operator graphs with symbolic shapes.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import this module or .py file, which registers your operators",
        )
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's names may be outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        for name in arguments.modules:
            import_user_module(name)
        status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except OpGraphError as error:
        hint = import_hint(error, arguments.modules) if "model" in arguments else ""
        print_error(f"{error}{hint}")
        return 1
    except MemoryError as error:
        print_error(f"out of memory. {error}")
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status
