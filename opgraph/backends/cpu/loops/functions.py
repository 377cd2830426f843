"""Elementary functions on vectors of float32, good to a few units in the last place. All keep NaN."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opgraph.backends.cpu.native.simd import Function, Vec, absolute, fma, inline, reinterpret, sqrt, where

LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693359375  # so few bits that any exponent's multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TO_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number, ties to even
_ROUNDER = _TO_WHOLE + 127  # adding it leaves the nearest whole number, as a biased exponent, in the low bits
_FINITE_MIN = float(np.finfo(np.float32).min)
_SQRT2 = math.sqrt(2)
_TAIL_END = 6.0  # the normal distribution has 1e-9 beyond this
_TANH_GELU = 2 * math.sqrt(2 / math.pi)


def _polynomial(function: Callable[[float], float], low: float, high: float, degree: int, at_zero: float) -> Function:
    """Returns a vector function that is exact at 0, and interpolates `function` at Chebyshev's points."""
    points = (np.polynomial.chebyshev.chebpts1(degree) + 1) * (high - low) / 2 + low
    slopes = [(function(x) - at_zero) / x for x in points.tolist()]
    highest, second, *others = np.polyfit(points, slopes, degree - 1).tolist()
    rest = (*others, at_zero)

    def evaluate(x: Vec) -> Vec:
        total = fma(x, highest, second)
        for coefficient in rest:
            total = fma(total, x, coefficient)
        return total

    return inline(evaluate)


_exp_near_zero = _polynomial(math.exp, -0.35, 0.35, 6, 1.0)
_exp2_near_zero = _polynomial(math.exp2, -0.5, 0.5, 6, 1.0)
_log2_tail = _polynomial(lambda a: math.log2(math.erfc(a / _SQRT2) / 2), 0, _TAIL_END, 9, -1.0)
_erf_ratio = _polynomial(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6, 2 / math.sqrt(math.pi))
_tanh_ratio = _polynomial(lambda s: math.tanh(s**0.5) / s**0.5, 0, 0.4, 5, 1.0)


@inline
def maximum(a: Vec, b: Vec) -> Vec:
    return where((a > b) | (a != a), a, b)


@inline
def minimum(a: Vec, b: Vec) -> Vec:
    return where((a < b) | (a != a), a, b)


@inline
def clip(x: Vec, low: float, high: float) -> Vec:
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


@inline
def pow_half(x: Vec) -> Vec:
    """Returns x**0.5 as C's pow does. Unlike a square root, it is 0 at -0 and inf at -inf."""
    return where(x == -math.inf, math.inf, sqrt(x) + 0.0)


@inline
def _power_of_two(rounded: Vec) -> Vec:
    return reinterpret(reinterpret(rounded) << 23)


@inline
def exp2_below_one(t: Vec) -> Vec:
    """Returns 2**t for t <= 0, with 0 in place of a subnormal result."""
    t = where(t < -127.0, -127.0, t)
    rounded = t + _ROUNDER
    return _exp2_near_zero(t - (rounded - _ROUNDER)) * _power_of_two(rounded)


@inline
def exp(x: Vec) -> Vec:
    x = clip(x, -110.0, 100.0)
    n = fma(x, LOG2_E, _ROUNDER) - _ROUNDER
    half = fma(n, 0.5, _ROUNDER)  # in two factors, the result overflows and underflows where it should
    rest = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return _exp_near_zero(rest) * _power_of_two(half) * _power_of_two(n - (half - _ROUNDER) + _ROUNDER)


@inline
def _normal_tail(a: Vec) -> Vec:
    """Returns the chance that a standard normal variable exceeds a, for a >= 0."""
    return where(a > _TAIL_END, 0.0, exp2_below_one(_log2_tail(a)))


@inline
def erf(x: Vec) -> Vec:
    far = fma(_normal_tail(absolute(x) * _SQRT2), -2.0, 1.0)
    return where(absolute(x) < 1.0, x * _erf_ratio(x * x), where(x < 0.0, -far, far))


@inline
def gated(x: Vec, gate: Vec) -> Vec:
    """Returns x * gate, except that -inf * 0 is 0, the limit of every gated activation."""
    return where(x < _FINITE_MIN, _FINITE_MIN, x) * gate


@inline
def nan_for_minus_inf(x: Vec) -> Vec:
    """Returns x with NaN for -inf. A gated activation of that gives what the plain product x * gate does."""
    return where(x == -math.inf, math.nan, x)


@inline
def gelu(x: Vec) -> Vec:
    tail = _normal_tail(absolute(x))
    return gated(x, where(x < 0.0, tail, 1.0 - tail))


@inline
def sigmoid(x: Vec) -> Vec:
    small = exp(-absolute(x))
    return where(x < 0.0, small, 1.0) / (small + 1.0)


@inline
def tanh(x: Vec) -> Vec:
    small = exp2_below_one(absolute(x) * (-2 * LOG2_E))
    far = (1.0 - small) / (1.0 + small)
    return where(absolute(x) < 0.625, x * _tanh_ratio(x * x), where(x < 0.0, -far, far))


@inline
def gelu_tanh(x: Vec) -> Vec:
    return gated(x, sigmoid(x * fma(x * x, _TANH_GELU * 0.044715, _TANH_GELU)))


@inline
def quantized(x: Vec, scale: float, zero: float, low: float, high: float) -> Vec:
    """Returns what QuantizeLinear does, as floats from `low` to `high`. NaN gives `low`."""
    code = x / scale + _TO_WHOLE - _TO_WHOLE + zero  # what is too large to be rounded so is clipped
    return where(code != code, low, clip(code, low, high))
