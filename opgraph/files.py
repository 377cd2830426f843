"""Decoding the text that users write, and writing a file so that it is never half written."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from opgraph.errors import ModelError, OpGraphError


def decode_text(data: bytes, label: str, error_type: type[OpGraphError], errors: str = "strict") -> str:
    """Return a user's file as text, with plain line ends. It may be UTF-8 or UTF-16, with a byte-order mark or not.

    Anything else raises `error_type`, with a message that calls the file `label`. `errors` is as in `open`.
    """
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise error_type(f"{label}: line {line} is not {error.encoding.upper()}; save the file as UTF-8") from None


def write_atomically(path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file, so that whatever happens the path holds either its old contents or all of the new."""
    if "\0" in os.fspath(path):
        raise ModelError(f"cannot write {os.fspath(path)!r}: a path cannot hold a NUL")
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        if target.exists() and not target.is_file():
            raise ModelError(f"cannot write {os.fspath(path)!r}: it exists, and is not a regular file")
        with partial.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise ModelError(f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
