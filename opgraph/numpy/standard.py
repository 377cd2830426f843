"""What the array API standard asks of a namespace, besides NumPy's functions: dtypes, constants and inspection."""

from __future__ import annotations

import types
from typing import Any

import ml_dtypes
import numpy as np

from opgraph import dtypes
from opgraph.builder import Value
from opgraph.builder.value import NUMPY, building
from opgraph.errors import GraphError
from opgraph.ir.types import MAX_RANK

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

# The standard's names for ufuncs, and NumPy's other names.
ALIASES = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "abs": "absolute",
    "bitwise_invert": "invert",
    "bitwise_left_shift": "left_shift",
    "bitwise_not": "invert",
    "bitwise_right_shift": "right_shift",
    "conj": "conjugate",
    "fix": "trunc",
    "mod": "remainder",
    "pow": "power",
    "true_divide": "divide",
}


def _dtype_of(x: Any) -> np.dtype[Any]:
    return x.dtype if isinstance(x, Value | np.ndarray) else np.dtype(x)


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    is_named = isinstance(kind, str)
    return (
        np.isdtype(dtypes.FLOAT16 if is_named and dtype == dtypes.BFLOAT16 else dtype, kind)
        if is_named
        else dtype == kind
    )


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Any:
        return building.get(None)

    def devices(self) -> list[Any]:
        return [self.default_device()]

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        return {"real floating": dtypes.FLOAT64, "integral": dtypes.INT64, "indexing": dtypes.INT64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        standard = (dtype for dtype in dtypes.ALL if dtype not in dtypes.HALVES)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def _extension(name: str) -> types.SimpleNamespace:
    prefix = f"{name}."
    return types.SimpleNamespace(**{key.removeprefix(prefix): f for key, f in NUMPY.items() if key.startswith(prefix)})


NUMPY.update({alias: NUMPY[name] for alias, name in ALIASES.items()})
NUMPY["can_cast"] = lambda from_, to, casting="safe", like=None: np.can_cast(_dtype_of(from_), to, casting)

NAMES: dict[str, Any] = {
    **{name: function for name, function in NUMPY.items() if name.isidentifier() and hasattr(np, name)},
    **{name: getattr(np, name) for name in ("e", "inf", "nan", "newaxis", "pi")},
    **{dtype.name: dtype.type for dtype in dtypes.ALL},
    "finfo": lambda type: ml_dtypes.finfo(_dtype_of(type)),  # type: ignore[no-untyped-call]
    "iinfo": lambda type: np.iinfo(_dtype_of(type)),
    "isdtype": isdtype,
    "linalg": _extension("linalg"),
    "special": _extension("special"),
    "__array_api_version__": VERSIONS[-1],
    "__array_namespace_info__": NamespaceInfo,
}


def check_version(version: str | None) -> None:
    if version is not None and version not in VERSIONS:
        raise GraphError(f"the array API's version must be one of {', '.join(VERSIONS)}, not {version!r}")
