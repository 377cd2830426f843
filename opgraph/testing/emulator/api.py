"""What CuPy has: its names, signatures and ufunc loops, read from a file so that CuPy need not be installed.

The file is generated from CuPy itself, and a test holds it against CuPy.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path

FILE = Path(__file__).with_name("cupy_api.json")

_API = json.loads(FILE.read_bytes())
FUNCTIONS: dict[str, str] = _API["functions"]  # each with its parameters, in the notation of `differences`
UFUNCS: dict[str, str] = _API["ufuncs"]  # each with its loops, as in "ff->f"; E is bfloat16
FROM_NUMPY: dict[str, str] = _API["from_numpy"]  # NumPy's own objects, each with its name there
NAMES: tuple[str, ...] = (*FUNCTIONS, *UFUNCS, *FROM_NUMPY, *_API["others"])


@functools.cache
def members(owner: str) -> list[str]:
    """The public names in a module or a class, such as "linalg". The top level is ""."""
    prefix = f"{owner}." if owner else ""
    return sorted({name.removeprefix(prefix).partition(".")[0] for name in NAMES if name.startswith(prefix)})
