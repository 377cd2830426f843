"""Draw a model as SVG, with its types, its requirements, and the nodes where a size was lost."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from opgraph.builder.picture import DEPTH
from opgraph.cli.model import add_model_arguments, add_repeated, open_model
from opgraph.cli.outputs import check_suffix, protect_model
from opgraph.errors import GraphError
from opgraph.files import write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_repeated(parser, "--input", metavar="NAME=TYPE", help="replace an input's type, as in 'x=float32[1,3,H,W]'")
    parser.add_argument("--around", metavar="NAME", help="draw only the neighbourhood of this node or value")
    parser.add_argument("--depth", type=int, metavar="N", help=f"how many nodes --around goes each way ({DEPTH})")
    parser.add_argument("--all", action="store_true", help="draw the arithmetic on shapes and constants too")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.svg", help="the file to write, if not to a pipe")


def run(arguments: argparse.Namespace) -> int:
    output: Path | None = arguments.output
    if output is None and sys.stdout.isatty():
        raise GraphError("name a file for the picture, as in -o graph.svg")
    check_suffix(output, "the picture", [".svg"])
    if arguments.depth is not None and arguments.around is None:
        raise GraphError("--depth needs --around NAME")
    model, imported = open_model(arguments, arguments.input, "mapped")
    protect_model(output, arguments, model)
    depth = DEPTH if arguments.depth is None else arguments.depth
    svg = imported.graph.draw(arguments.around, depth=depth, fold=not arguments.all).svg.encode()
    if output is None:
        sys.stdout.buffer.write(svg)
    else:
        write_atomically(output, [svg])
    return 0
