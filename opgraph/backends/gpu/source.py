"""Joins CUDA source and its headers into one text, so that the text alone decides whether a cached build is current."""

from __future__ import annotations

import json
import re
from pathlib import Path

from opgraph.backends.gpu.compiler import LaunchError
from opgraph.files import decode_text

_INCLUDE = Path(__file__).parent / "include"
_QUOTED_INCLUDE = re.compile(r'\s*#\s*include\s*"([^"]+)"')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")


def translation_unit(source: str | Path, name: str) -> str:
    """Return opgraph's own headers, then the source, with each quoted include replaced by its file.

    A header is looked for beside the file that names it, then among opgraph's. Any other is left to the compiler.
    """
    flattener = _Flattener()
    flattener.add_file(_INCLUDE / "signature.cuh")
    if isinstance(source, Path):
        flattener.add_file(source)
    else:
        flattener.add_text(source, f"{name}.cu", _INCLUDE)
    return "\n".join([*flattener.lines, ""])


class _Flattener:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._once: set[Path] = set()
        self._open: set[Path] = set()  # so that headers with include guards may name each other

    def add_file(self, path: Path) -> None:
        path = path.resolve()
        if path in self._once | self._open:
            return
        try:
            text = decode_text(path.read_bytes(), str(path), LaunchError)
        except OSError as error:
            raise LaunchError(f"cannot read CUDA source {path}: {error}") from None
        if any(map(_PRAGMA_ONCE.match, text.splitlines())):
            self._once.add(path)
        self._open.add(path)
        self.add_text(text, path.name, path.parent)
        self._open.remove(path)

    def add_text(self, text: str, name: str, folder: Path) -> None:
        self.lines.append(f"#line 1 {json.dumps(name)}")
        for number, line in enumerate(text.splitlines(), 1):
            include = _QUOTED_INCLUDE.match(line)
            candidates = [folder / include[1], _INCLUDE / include[1]] if include else []
            if header := next(filter(Path.is_file, candidates), None):
                self.add_file(header)
                self.lines.append(f"#line {number + 1} {json.dumps(name)}")
            else:
                self.lines.append("" if _PRAGMA_ONCE.match(line) else line)
