"""Model files, in each of ONNX's forms: binary, its text syntax, and protobuf's JSON and text."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from opgraph.errors import ModelError, printable
from opgraph.files import decode_text, write_atomically
from opgraph.onnx.limits import MAX_NESTING

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_BYTES = 2**31  # of a protobuf message
_BINARY_START = re.compile(rb"\x08[\x01-\x1f]")  # the IR version, which no text begins with
_TEXT_START = re.compile(r"(\s|#[^\n]*\n)*+<\s*(ir_version|opset_import|producer_\w+|domain|model_version)\s*:")
_FORM_NAMES = {"onnxtxt": "ONNX text", "json": "ONNX JSON", "textproto": "ONNX textproto"}
_OTHER_SUFFIXES = (
    ".npy .npz .safetensors .pt .pth .pkl .h5 .ort .tflite .gguf .data .onnx_data "
    ".zip .gz .tar .svg .png .pdf .html .py .toml .yaml .txt .md .csv"
)
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model itself; fetch that with `git lfs pull`",
    rb"(/annex/objects/|[./]*\.git/annex/)": "a git-annex pointer, not the model; fetch that with `git annex get`",
    rb"PK\x03\x04": "not an ONNX model but a zip archive, such as a PyTorch checkpoint; unpack it or export it to ONNX",
    rb"\x80[\x02-\x05]": "not an ONNX model but a Python pickle; export it to ONNX",
    rb"\x1f\x8b": "not an ONNX model but a gzip file; unpack it",
    rb"\x89HDF": "not an ONNX model but an HDF5 file; export it to ONNX",
    rb"(?s).{4}ORTM": "not an ONNX model but onnxruntime's own format; use the .onnx file that it was made from",
    rb"(?i)\s*<(!doctype|html)": "not an ONNX model but a web page; the download may have failed",
}


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """Return the model, with its external data unread, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        return _complete(source, "the model"), None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), None
    if isinstance(source, str) and "=>" in source and "{" in source and not os.path.exists(source):
        return _parse(source.encode(errors="replace"), "the text", "onnxtxt"), None
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path, bytes, ONNX's text syntax or an onnx.ModelProto, not {source!r:.80}")
    path = Path(source)
    label = repr(str(path))
    return _parse(_read_file(path, label), label, _form_of(path)), path


def write_model(model: onnx.ModelProto, path: Path) -> None:
    """Write a model atomically, in the form that the path's suffix stands for."""
    check_model_suffix(path)
    data = onnx.serialization.registry.get(_form_of(path)).serialize_proto(model)
    if len(data) > MAX_BYTES:
        raise ModelError(f"cannot write {str(path)!r}: as text, the model is past the limit of 2 GB; use .onnx")
    write_atomically(path, [data])


def check_model_suffix(path: Path) -> None:
    """Refuse a path whose suffix would say something false about a model that was written there."""
    if _form_of(path) == "onnxtxt":
        what = "ONNX's text syntax, which cannot hold all of a model"
    elif path.suffix.lower() in _OTHER_SUFFIXES.split():
        what = "another kind of file"
    else:
        return
    raise ModelError(f"cannot write {str(path)!r}: {path.suffix} stands for {what}; use .onnx, .json or .textproto")


def _form_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _read_file(path: Path, label: str) -> bytes:
    try:
        if path.is_dir():
            inside = ", ".join(repr(found.name) for found in sorted(path.glob("*.onnx"))[:5])
            raise ModelError(f"{label} is a directory, not a model" + (f"; it holds {inside}" if inside else ""))
        if path.is_char_device() or path.stat().st_size > MAX_BYTES:
            raise ModelError(
                f"{label} is not an ONNX model: those are files of at most 2 GB, with external data beside"
            )
        return path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"{label} does not exist") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from None


def _parse(data: bytes, label: str, form: str = "protobuf") -> onnx.ModelProto:
    """Parse in the form that the file's suffix stands for, unless the contents plainly have another."""
    if not data:
        raise ModelError(f"{label} is empty")
    for start, what in _OTHER_FORMATS.items():
        if re.match(start, data):
            raise ModelError(f"{label} is {what}")
    is_binary = bool(_BINARY_START.match(data))
    if not is_binary and form != "protobuf":
        return _complete(_parse_text(decode_text(data, label, ModelError), label, form), label)
    try:
        return _complete(onnx.ModelProto.FromString(data), label)
    except DecodeError as error:
        if re.search("depth|recursion", str(error), re.IGNORECASE):
            raise ModelError(f"{label} is nested too deeply") from None
    if is_binary:
        raise ModelError(f"{label} is truncated or corrupt: it starts as an ONNX model but does not parse")
    text = ""
    with contextlib.suppress(ModelError):
        text = decode_text(data, label, ModelError)
    if _TEXT_START.match(text):
        return _complete(_parse_text(text, label, "onnxtxt"), label)
    hint = "; a model in JSON or textproto must have that suffix" if "ir_version" in text or "irVersion" in text else ""
    raise ModelError(f"{label} is not an ONNX model{hint}")


def _parse_text(text: str, label: str, form: str) -> onnx.ModelProto:
    try:
        if form != "onnxtxt":
            model = onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
            model.ParseFromString(model.SerializeToString())  # for the binary form's limit on nesting
            return model
        # The parser recurses in C++, where too many brackets would overflow the stack.
        brackets = re.findall(r"[{}()]", re.sub(r'"(?:[^"\\]|\\.)*+"?|#[^\n]*', "", text))
        if max(itertools.accumulate(1 if bracket in "{(" else -1 for bracket in brackets), default=0) > MAX_NESTING:
            raise ModelError(f"{label} is nested too deeply: the limit is {MAX_NESTING} levels")
        return onnx.parser.parse_model(text)
    except (RecursionError, DecodeError):
        raise ModelError(f"{label} is nested too deeply") from None
    except (
        onnx.parser.ParseError,
        json_format.Error,
        text_format.Error,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise ModelError(
            f"{label} is not valid {_FORM_NAMES[form]}: {printable(' '.join(cause[:600].split()))}"
        ) from None


def _complete(model: onnx.ModelProto, label: str) -> onnx.ModelProto:
    """Protobuf accepts a file that is cut between two fields, and much that was never a model."""
    if not model.HasField("graph"):
        cause = "is truncated or incomplete" if 0 < model.ir_version < 32 else "is not an ONNX model"
        raise ModelError(f"{label} {cause}: it has no graph")
    if not model.opset_import:
        raise ModelError(f"{label} is truncated or incomplete: it names no opset")
    return model


@contextlib.contextmanager
def naming_bad_text(model: onnx.ModelProto) -> Iterator[None]:
    """Protobuf gives bytes for a name that is not UTF-8. Looking for one is slow, so it waits for a failure."""
    try:
        yield
    except (TypeError, AttributeError):
        if (text := _bad_text(model)) is None:
            raise
        raise ModelError(f"the model is corrupt: its text {text[:80]!r} is not UTF-8") from None


def _bad_text(message: Message) -> bytes | None:
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                found = _bad_text(item) if isinstance(item, Message) else item
                if isinstance(found, bytes):
                    return found
    return None
