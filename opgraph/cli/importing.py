"""--import: loads the module that holds a user's operators."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from opgraph.errors import OpGraphError

_OURS = (str(Path(__file__).parents[1]), str(Path(importlib.__file__).parent), "<frozen")


def import_hint(error: OpGraphError, modules: Sequence[str]) -> str:
    """For an error about an unknown operator, unless the flag was given."""
    is_unknown = any(words in str(error) for words in ("unknown operator", "no such operator"))
    return " (if it is yours, add --import MODULE)" if is_unknown and not modules else ""


def import_user_module(name: str) -> None:
    """By its name, which may be that of a file in the current folder, or by the path of its file."""
    path = Path(name)
    sys.path.append(str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    try:
        if path.suffix != ".py":
            importlib.import_module(name)
            return
        spec = importlib.util.spec_from_file_location(f"_{path.stem}" if path.stem in sys.modules else path.stem, path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
        where = f"\n  at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise OpGraphError(f"cannot import {name}: {type(error).__name__}: {error}{where}") from error
