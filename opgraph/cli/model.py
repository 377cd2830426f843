"""The arguments that name a model and say more about its inputs, which `infer` and `run` share."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opgraph.errors import GraphError

if TYPE_CHECKING:
    from onnx import ModelProto

    from opgraph.onnx.importer import Weights
    from opgraph.onnx.loading import Imported


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file, binary or text")
    add_repeated(parser, "--dim", metavar="NAME=SIZE", help="fix a named size, as in batch=1 or H=32,W=64")
    add_repeated(parser, "--require", metavar="CONDITION", help="state a fact about sizes, as in 'H %% 32 == 0'")


def add_repeated(parser: argparse.ArgumentParser, *flags: str, metavar: str, help: str) -> None:
    parser.add_argument(*flags, action="append", default=[], metavar=metavar, help=f"{help}; may be repeated")


def open_model(
    arguments: argparse.Namespace, types: Iterable[str], weights: Weights = "read"
) -> tuple[ModelProto, Imported]:
    """Read and import the model that the arguments name. `types` replace those of inputs, each as NAME=TYPE."""
    from opgraph.onnx.files import read_model
    from opgraph.onnx.loading import import_model

    inputs = _assignments(types, "--input", "x=float32[1,3,H,W]")
    dims = _assignments(arguments.dim, "--dim", "batch=1")
    model, path = read_model(arguments.model)
    return model, import_model(model, path, inputs=inputs, dims=dims, require=arguments.require, weights=weights)


def split_assignments(text: str) -> list[str]:
    """Split `a=2,b=3` into its parts. A comma inside a name, a type or a formula splits nothing."""
    parts = [""]
    for piece in re.split(r",(?=[^,=()\[\]]*=|\s*$)", text):
        if "=" in parts[-1]:
            parts += [piece.strip()] * bool(piece.strip())
        else:
            parts[-1] += f",{piece}" if parts[-1] else piece
    return parts


def _assignments(texts: Iterable[str], flag: str, example: str) -> Mapping[str, str]:
    values: dict[str, str] = {}
    for text in itertools.chain.from_iterable(map(split_assignments, texts)):
        name, _, value = text.rpartition("=")
        if not name.strip() or not value.strip():
            raise GraphError(f"cannot read {flag} {text!r}: write it as in {flag} '{example}'")
        if values.setdefault(name.strip(), value.strip()) != value.strip():
            raise GraphError(f"{flag} gives {name.strip()!r} twice")
    return values
