"""NumPy's functions on the values of a graph, and their array API namespace. Each one only adds ordinary nodes.

With no value among its arguments, and outside a trace, a function here is NumPy's own.
"""

import sys as _sys
from types import ModuleType as _ModuleType
from typing import Any as _Any

from opgraph.builder.value import NUMPY as _NUMPY
from opgraph.builder.value import MissingAttributeError as _MissingAttributeError
from opgraph.numpy import differences, elementwise, products, special_functions, statistics, ufuncs, updating  # noqa: F401

from opgraph.numpy import standard  # isort: skip  (it lists what the others have registered)


def _namespace(version: str | None) -> _ModuleType:
    standard.check_version(version)
    return _sys.modules[__name__]


def __getattr__(name: str) -> _Any:
    raise _MissingAttributeError(f"numpy.{name} is not supported on the values of a graph")


_NUMPY["_namespace"] = _namespace
globals().update(standard.NAMES)
