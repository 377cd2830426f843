"""Some of SciPy's special functions. It reaches them as ufuncs, or through the namespace's `special` extension."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.numpy.operands import apply
from opgraph.numpy.ufuncs import define, where

_OF_ONE: dict[str, Callable[..., Value]] = {
    "erf": functools.partial(apply, "Erf"),
    "expit": functools.partial(apply, "Sigmoid"),
    "log_expit": lambda x: -apply("Softplus", -x),
    "logit": lambda p: apply("Log", p / (1 - p)),
    "entr": lambda p: where(p < 0, -math.inf, -p * apply("Log", where(p == 0, 1, p))),
}
_OF_TWO: dict[str, Callable[..., Value]] = {
    "xlogy": lambda x, y: where((x == 0) & (y == y), 0, x * apply("Log", y)),
    "xlog1py": lambda x, y: where((x == 0) & (y == y), 0, x * apply("Log1p", y)),
}
for _table, _like in ((_OF_ONE, np.exp), (_OF_TWO, np.hypot)):
    for _name, _body in _table.items():
        define(f"special.{_name}", _body, _like)
        NUMPY[_name] = NUMPY[f"special.{_name}"]
