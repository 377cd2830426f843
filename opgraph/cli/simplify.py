"""Write a model with fewer nodes: constants and shape arithmetic folded; no-ops, duplicates and dead nodes dropped."""

from __future__ import annotations

import argparse
from pathlib import Path

from opgraph.cli.model import add_model_arguments, add_repeated, open_model
from opgraph.cli.outputs import protect_model
from opgraph.cli.text import counted
from opgraph.editing import simplify


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_repeated(parser, "--input", metavar="NAME=TYPE", help="replace an input's type, as in 'x=float32[1,3,H,W]'")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="the file to write")
    parser.add_argument("--opset", type=int, help="the opset to write; by default the lowest from 18 on that will do")


def run(arguments: argparse.Namespace) -> int:
    from opgraph.onnx.files import check_model_suffix
    from opgraph.onnx.saving import save

    model, imported = open_model(arguments, arguments.input)
    protect_model(arguments.output, arguments, model, is_model=True)
    check_model_suffix(arguments.output)
    graph = simplify(imported.graph)
    save(graph, arguments.output, opset=arguments.opset)
    print(f"{counted(len(model.graph.node), 'node')} before, {len(graph.draft.nodes):,} after")
    return 0
