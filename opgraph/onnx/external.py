"""External data: the files beside a model that hold its large tensors."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import StringStringEntryProto, TensorProto, TypeProto

from opgraph.errors import ModelError
from opgraph.files import write_atomically

_LFS_POINTER = b"version https://git-lfs"
_COPIED_AT_ONCE = 2**24  # bytes


def find_data_file(model: Path | None, location: str) -> Path:
    """Return the real path of the file that a model calls `location`, which must lie inside the model's folder."""
    if model is None:
        raise ModelError(f"its external data is in the file {location!r}; load the model by its path to find that")
    # A model that is a link has two folders: download caches link both it and its data into the second.
    homes = [Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent]
    if "\0" not in location:
        for home in homes:
            path = Path(os.path.realpath(home / location))
            if os.path.isabs(location) or not any(map(path.is_relative_to, homes)):
                raise ModelError(f"its external data {location!r} is outside the model's folder, which is not allowed")
            if os.path.isfile(path):
                return path
    raise ModelError(f"its external data {location!r} is missing: {str(model.parent)!r} has no such file")


def location_entries(message: Message) -> Iterator[StringStringEntryProto]:
    """Yield the entry that names the file, for each external tensor anywhere in a model."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield from (entry for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, TypeProto):
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                for item in [value] if isinstance(value, Message) else value:
                    yield from location_entries(item)


def write_data_file(model: Path, chunks: Callable[[], Iterable[bytes | memoryview]]) -> str:
    """Write a data file beside a model, and return its name.

    The name holds a hash of the contents, so it never replaces the data of another model, or of this one's old version.
    """
    digest, model = hashlib.sha256(), Path(os.path.realpath(model))
    for chunk in chunks():
        digest.update(chunk)
    name = f"{model.name}.{digest.hexdigest()[:16]}.data"
    write_atomically(model.with_name(name), chunks())
    return name


class DataFile:
    """One file of external data, while a model is being loaded.

    If it `is_mapped`, reads give views of the file itself, which cost nothing until used but change when the file does.
    """

    def __init__(self, path: Path, location: str, is_mapped: bool = False) -> None:
        self._path, self._label = path, f"its external data {location!r}"
        self._version: tuple[int, ...] = ()
        self._ranges: dict[tuple[int, int], NDArray[np.uint8]] = {}
        self._bytes_read = 0
        self._whole: NDArray[np.uint8] | None = None
        with self._opened() as file:
            self._size = os.fstat(file.fileno()).st_size
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{self._label} is a Git LFS pointer; run `git lfs pull`")
            if is_mapped and self._size:
                self._whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        """Return these bytes, read-only. Each range has memory of its own, so that it can be freed alone."""
        if offset + length > self._size:
            raise ModelError(f"{self._label} is truncated: it has {self._size} bytes, but needs {offset + length}")
        if (offset, length) in self._ranges:  # tied weights
            return self._ranges[offset, length]
        if self._whole is None and self._bytes_read + length > self._size:
            self._whole = self._copy(0, self._size)  # ranges overlap, and could come to many times the file
        if self._whole is not None:
            return self._whole[offset : offset + length]
        self._bytes_read += length
        return self._ranges.setdefault((offset, length), self._copy(offset, length))

    def chunks(self) -> Iterator[memoryview]:
        """Yield the whole file, a part at a time."""
        for offset in range(0, self._size, _COPIED_AT_ONCE):
            yield self._copy(offset, min(_COPIED_AT_ONCE, self._size - offset)).data

    def _copy(self, offset: int, length: int) -> NDArray[np.uint8]:
        with self._opened() as file:
            data = np.fromfile(file, np.uint8, length, offset=offset)
        data.flags.writeable = False
        return data

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Open the file for one read: a model may have more files than a process may keep open."""
        try:
            with self._path.open("rb", buffering=0) as file:
                yield file
                status = os.fstat(file.fileno())
        except OSError as error:
            raise ModelError(f"cannot read {self._label}: {error.strerror}") from None
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if self._version not in ((), version):
            raise ModelError(f"{self._label} changed while it was being read; load it again")
        self._version = version
