"""The error function and its complement, which NumPy lacks.

For a >= 0, erfc(a) = exp(-a*(a + q(a))), where q is smooth and bounded. So one polynomial for q gives both functions
with no branch, and erf = -expm1(...) keeps its relative accuracy near 0.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT32, FLOAT64, DType

# The polynomial is in (a - _MIDDLE)/(a + _MIDDLE), which brings all of a >= 0 into [-1, 1).
_MIDDLE = 4.0
_FITS = {FLOAT32: (7, 10.0), FLOAT64: (32, 26.0)}  # its degree, and the a at which erfc is about to underflow


def erf(xp: ArrayModule, x: Array) -> Array:
    """Returns the error function of float32 or float64 values."""
    return xp.copysign(xp.expm1(_log_erfc(xp, xp.abs(x))), x)


def erfc(xp: ArrayModule, a: Array) -> Array:
    """Returns 1 - erf, without cancellation, of float32 or float64 values that are at least 0."""
    return xp.exp(_log_erfc(xp, a))


def _log_erfc(xp: ArrayModule, a: Array) -> Array:
    last, *middle, first = _coefficients(a.dtype)
    u = 1 - 2 * _MIDDLE / (a + _MIDDLE)
    total = u * first
    for coefficient in reversed(middle):
        total += coefficient
        total *= u
    total += last
    total -= a
    total *= a
    return total


@functools.cache
def _coefficients(dtype: DType) -> list[float]:
    """Returns the coefficients of -q, lowest power first, fitted to the standard library's scalar functions."""
    degree, top = _FITS[dtype]
    end = (top - _MIDDLE) / (top + _MIDDLE)
    u = (np.polynomial.chebyshev.chebpts1(400) + 1) * (end + 1) / 2 - 1
    a = _MIDDLE * (1 + u) / (1 - u)
    logs = np.array([math.log1p(-math.erf(v)) if v < 0.5 else math.log(math.erfc(v)) for v in a])
    coefficients = np.zeros(degree + 1)
    for _ in range(2):  # the second pass fits the rounding errors of the first
        rest = logs / a + a - np.polynomial.polynomial.polyval(u, coefficients)
        fit = np.polynomial.Chebyshev.fit(u, rest, degree, w=1 / (1 + a))
        coefficients += fit.convert(kind=np.polynomial.Polynomial).coef.astype(float)
    return list(map(float, coefficients))
