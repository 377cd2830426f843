"""The `opgraph` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from opgraph.cli import bench, check, infer, ops, run, show, spec
from opgraph.cli.importing import import_hint, import_user_module
from opgraph.errors import OpGraphError, printable

_COMMANDS = {"infer": infer, "run": run, "show": show, "bench": bench, "ops": ops, "spec": spec, "check": check}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opgraph", description="Operator graphs with symbolic shapes.")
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
        print(f"error: {printable(str(error))}{hint}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"error: out of memory. {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status
