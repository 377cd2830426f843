"""Writes a model that was read from one path to another, where its external data must still be found."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, TypeProto

from opgraph.errors import ModelError
from opgraph.files import write_atomically
from opgraph.onnx.files import TEXT_SUFFIXES
from opgraph.onnx.tensors import TensorReader


def write_copy(model: ModelProto, source: Path, target: Path) -> None:
    """In the source's folder the two share their data. Elsewhere it is copied, and `model` is pointed at the copy."""
    if target.suffix in TEXT_SUFFIXES:
        raise ModelError(f"models are written in ONNX's binary form, but {target.suffix} stands for its text syntax")
    entries = [entry for tensor in _external(model) for entry in tensor.external_data if entry.key == "location"]
    locations = dict.fromkeys(entry.value for entry in entries)
    if any((source.parent / location).resolve() == target.resolve() for location in locations):
        raise ModelError(f"cannot write {str(target)!r}: it holds the model's external data")
    if entries and source.parent.resolve() != target.parent.resolve():
        if target.is_dir():
            raise ModelError(f"cannot write {str(target)!r}: it is a directory")
        reader = TensorReader(source)
        names = {location: f"{target.name}{f'.{i}' if i else ''}.data" for i, location in enumerate(locations)}
        for location, name in names.items():
            write_atomically(target.parent / name, [memoryview(reader.map_file(location))])
        for entry in entries:
            entry.value = names[entry.value]
    write_atomically(target, [model.SerializeToString()])


def _external(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, TypeProto):
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                for item in [value] if isinstance(value, Message) else value:
                    yield from _external(item)
