"""List the registered operators, or describe one."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from opgraph import dtypes, registry
from opgraph.cli.description import as_markdown, as_text, gradient, kernel_names
from opgraph.errors import printable
from opgraph.registry import OpRecord


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the operator to describe")
    parser.add_argument("--markdown", action="store_true", help="print a reference page, grouped by family")


def run(arguments: argparse.Namespace) -> int:
    records = [registry.lookup(name) for name in (registry.names() if arguments.name is None else [arguments.name])]
    if arguments.markdown:
        print(as_markdown(records))
    elif arguments.name is not None:
        print(as_text(records[0]))
    else:
        _print_table(records)
    return 0


def _print_table(records: Sequence[OpRecord]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("operator", "inputs", "dtypes", "kernels", "gradient", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for record in records:
        inputs = record.inferer.signature.inputs
        allowed = dtypes.describe(inputs[0].allowed or dtypes.ALL) if inputs else ""
        cells = record.name, str(record.inferer.signature), allowed, kernel_names(record), gradient(record)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console = Console()
    Console(width=None if console.is_terminal else 240).print(table)
