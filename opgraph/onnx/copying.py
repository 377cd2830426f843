"""Writes a model that was read from one path to another, where its external data must still be found."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from onnx import ModelProto

from opgraph.errors import ModelError
from opgraph.onnx.external import DataFile, find_data_file, location_entries, write_data_file
from opgraph.onnx.files import write_model


def write_copy(model: ModelProto, source: Path, target: Path) -> None:
    """Write the model to `target`. A data file that cannot be found from there is copied, and `model` pointed at it."""
    real_target, entries = Path(os.path.realpath(target)), list(location_entries(model))
    names = {entry.value: entry.value for entry in entries}
    if not (target.exists() and target.samefile(source)):
        for location in names:
            path = find_data_file(source, location)
            with contextlib.suppress(ModelError):
                if find_data_file(real_target, location) == path:
                    continue
            names[location] = write_data_file(target, DataFile(path, location).chunks)
    for entry in entries:
        entry.value = names[entry.value]
    write_model(model, target)
