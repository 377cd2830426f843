"""Finds spec files, and tells them from other TOML files."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from opgraph import registry
from opgraph.errors import SpecError
from opgraph.files import decode_text
from opgraph.testing.spec_file import Case, read_spec

_TENSOR = re.compile(r"\s*(b?float|u?int|bool)\d*\s*\[", re.IGNORECASE)


@attrs.frozen
class _Outline:
    """As much of a TOML file as it takes to tell whose it is."""

    op: str | None
    has_cases: bool
    has_tensors: bool  # some string is a tensor's type
    is_bare: bool  # it has one key
    has_text_operands: bool  # it has inputs, outputs or an error, and those are strings


def spec_files(path: Path) -> list[Path]:
    """The file itself, or the TOML files in a folder and below it."""
    if not path.exists():
        raise SpecError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    if not (files := _toml_files(path)):
        raise SpecError(f"{path}: the folder holds no .toml file")
    return files


def spec_folders(record: registry.OpRecord) -> list[Path]:
    """Each `specs` beside the operator's module, or beside a package that holds it, or in the current folder."""
    places = []
    if file := getattr(sys.modules.get(record.inferer.__module__), "__file__", None):
        places = [Path(file).resolve().parent]
        while (places[-1] / "__init__.py").exists() or places[-1].name == "src":
            places.append(places[-1].parent)
    folders = dict.fromkeys(place / "specs" for place in (*places, Path.cwd().resolve()))
    return [folder for folder in folders if _toml_files(folder)]


def is_spec(path: Path) -> bool:
    """Whether a TOML file was meant as a spec, whatever slips it has. Other projects have ops and cases too."""
    try:
        outline = _outline(path.read_bytes())
    except OSError:
        return False
    if outline.has_tensors:
        return outline.has_cases or outline.op is not None
    is_known = outline.op is not None and registry.find(outline.op) is not None
    return is_known and (outline.has_text_operands or (outline.is_bare and path.parent.name == "specs"))


def cases_in(paths: Sequence[Path], op: str) -> list[Case]:
    """The operator's cases in these files and folders. A spec that seems to be its own but is not raises SpecError."""
    cases = []
    for file, stated in _stated_ops(paths):
        is_unknown = stated is not None and stated != op and registry.find(stated) is None
        if is_unknown and _letters(op) in (_letters(stated or ""), _letters(file.stem)):
            raise SpecError(f"{file}: unknown operator {stated!r}; did you mean {op!r}?")
        if stated == op or (stated is None and (file in paths or is_spec(file))):
            cases += read_spec(file)
    return cases


def unknown_ops(paths: Sequence[Path]) -> dict[Path, str]:
    """The specs in these files and folders whose operator is not registered, each with the name that it gives."""
    return {file: op for file, op in _stated_ops(paths) if op is not None and not registry.find(op) and is_spec(file)}


def _toml_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() == ".toml"
        and file.name != "pyproject.toml"
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _stated_ops(paths: Sequence[Path]) -> Iterator[tuple[Path, str | None]]:
    files = {file.resolve(): file for path in paths for file in spec_files(path)}
    for file in files.values():
        try:
            yield file, _outline(file.read_bytes()).op
        except OSError as error:
            raise SpecError(f"{file}: {error.strerror}") from None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


@functools.lru_cache(maxsize=1024)  # checking many operators meets each file many times
def _outline(data: bytes) -> _Outline:
    documents = _valid_parts(data)
    top = {key.lower(): value for document in reversed(documents) for key, value in document.items()}
    leaves = [leaf for document in documents for leaf in _leaves(document)]
    return _Outline(
        op=top["op"].strip() if isinstance(top.get("op"), str) else None,
        has_cases="case" in top or "cases" in top,
        has_tensors=any(isinstance(value, str) and _TENSOR.match(value) for _, value in leaves),
        is_bare=len(top) == 1,
        has_text_operands={type(value) for key, value in leaves if key in ("inputs", "outputs", "error")} == {str},
    )


def _valid_parts(data: bytes) -> list[dict[str, Any]]:
    """The whole document; or, of a broken one, each line that is TOML by itself."""
    text = decode_text(data, "", SpecError, errors="replace")  # `read_spec` is strict, if this is a spec
    with contextlib.suppress(ValueError, RecursionError):
        return [tomllib.loads(text)]
    parts = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            parts.append(tomllib.loads(line))
    return parts


def _leaves(document: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value that is neither a table nor a list, with the nearest key above it."""
    pending = list(document.items())
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        else:
            yield key, value
