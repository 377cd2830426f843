"""List the registered operators, or describe one."""

from __future__ import annotations

import argparse
import inspect

import attrs

from opgraph import dtypes, registry
from opgraph.errors import printable
from opgraph.infer.attributes import format_value
from opgraph.infer.primitive import defines
from opgraph.registry import KernelRecord, OpRecord


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the operator to describe")


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is not None:
        print(printable(describe(registry.lookup(arguments.name))))
        return 0
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("operator", "inputs", "dtypes", "kernels", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for record in map(registry.lookup, registry.names()):
        inputs = record.inferer.signature.inputs
        allowed = dtypes.describe(inputs[0].allowed or dtypes.ALL) if inputs else ""
        kernels = [f"{device}: {', '.join(k.name for k in found)}" for device, found in record.kernels.items()]
        kernels += ["formula"] * defines(record.inferer, "expand")
        cells = record.name, str(record.inferer.signature), allowed, "; ".join(kernels)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console = Console()
    Console(width=None if console.is_terminal else 240).print(table)
    return 0


def describe(record: OpRecord) -> str:
    inferer = record.inferer
    attributes = [
        field.name if field.default is attrs.NOTHING else f"{field.name}={format_value(field.default)}"
        for field in attrs.fields(inferer)
        if field.init
    ]
    lines = [f"{record.name}({', '.join(attributes)})({inferer.signature})"]
    if inferer.__doc__:
        lines += ["", inspect.cleandoc(inferer.__doc__)]
    lines += ["", "Inputs:"]
    for input in inferer.signature.inputs:
        follows = input.group not in (None, input.name)
        allowed = f"the dtype of {input.group}" if follows else dtypes.describe(input.allowed or dtypes.ALL)
        lines.append(f"  {input.name}: {allowed}" + " (optional)" * input.optional + " (any number)" * input.variadic)
    lines += ["", "Kernels, in the order that they are tried:"]
    lines += [f"  {device}: {_describe_kernel(kernel)}" for device, found in record.kernels.items() for kernel in found]
    if defines(inferer, "expand"):
        lines.append("  any device: its formula over other operators")
    return "\n".join(lines)


def _describe_kernel(kernel: KernelRecord) -> str:
    text = f"{kernel.name}, priority {kernel.priority}"
    if kernel.dtypes is None:
        return text
    if all(len(signature) == 1 for signature in kernel.dtypes):
        return f"{text}, for {dtypes.describe(tuple(signature[0] for signature in kernel.dtypes))}"
    return f"{text}, for " + ", ".join(f"({', '.join(map(str, signature))})" for signature in kernel.dtypes)
