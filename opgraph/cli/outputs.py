"""Checks the path of an output flag, before any work is done and anything is overwritten."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opgraph.errors import ModelError, OpGraphError

if TYPE_CHECKING:
    from onnx import ModelProto


def check_suffix(path: Path | None, what: str, suffixes: Sequence[str]) -> None:
    """Refuse a path whose suffix does not say what will be written to it."""
    if path is not None and path.suffix.lower() not in suffixes:
        raise OpGraphError(f"cannot write {str(path)!r}: the file for {what} must end in {' or '.join(suffixes)}")


def protect(path: Path | None, inputs: Mapping[str, Iterable[str | Path]]) -> None:
    """Refuse a path that is one of these files, under any name or link. The keys say what the files hold."""
    if path is not None and os.path.exists(path):
        for what, files in inputs.items():
            if any(os.path.exists(file) and path.samefile(file) for file in files):
                raise OpGraphError(f"cannot write {str(path)!r}: it holds {what}")


def protect_model(path: Path | None, arguments: argparse.Namespace, model: ModelProto, is_model: bool = False) -> None:
    """Refuse a path that holds the model, its external data or an imported module. A model may replace the model."""
    protect(
        path,
        {
            "the model": [] if is_model else [arguments.model],
            "the model's external data": _data_files(model, arguments.model),
            "a module given with --import": arguments.modules,
        },
    )


def _data_files(model: ModelProto, path: Path) -> Iterable[Path]:
    from opgraph.onnx.external import find_data_file, location_entries

    for location in {entry.value for entry in location_entries(model)}:
        try:
            yield find_data_file(path, location)
        except ModelError:  # a file that is not there cannot be lost
            continue
