"""Arithmetic on the elements of small tensors. Each result is exactly what a kernel would give, or None."""

from __future__ import annotations

import math
import typing
from collections.abc import Callable, Set
from typing import Any

from opgraph import dims, dtypes
from opgraph.dims import Condition, Expr, Size, Truth
from opgraph.dims.condition import Comparison, Junction
from opgraph.dims.expr import Atom, is_too_long, terms_of
from opgraph.dtypes import DType
from opgraph.infer.context import Context
from opgraph.ir import Element, Ratio

# A formula may be assumed to fit its dtype only if that leaves room for sizes up to this.
_ROOM = 2**12
# Memory bounds a product of different sizes, so an int64 that fits with any one size this long needs no assumption.
_LONG = 2**28
_FRACTION_BITS = {dtypes.BFLOAT16: 7, dtypes.FLOAT16: 10, dtypes.FLOAT32: 23, dtypes.FLOAT64: 52}


def to_ratio(element: Element) -> Ratio | None:
    """A number as an exact fraction."""
    if isinstance(element, Ratio):
        return element if element.exact else None
    if isinstance(element, float):
        return Ratio(*element.as_integer_ratio()) if math.isfinite(element) else None
    return None if element is None else Ratio(to_size(element))


def to_size(element: Size | Truth) -> Size:
    """A condition as 1 or 0."""
    if isinstance(element, Junction):
        return (dims.minimum if element.word == "and" else dims.maximum)(*map(to_size, element.parts))
    if isinstance(element, Comparison):
        if element.relation == ">=":
            return dims.minimum(dims.maximum(element.size + 1, 0), 1)
        differs = dims.minimum(abs(element.size), 1)
        return differs if element.relation == "!=" else 1 - differs
    return int(element) if isinstance(element, int) else typing.cast(Expr, element)


def linear(apply: Callable[..., Any], *elements: Element) -> Element:
    """Add, subtract, negate, compare, or take extrema: anything that is the same over a common denominator."""
    if not any(isinstance(element, float | Ratio) for element in elements):
        return apply(*map(to_size, elements))
    ratios = [ratio for element in elements if (ratio := to_ratio(element))]
    if len(ratios) < len(elements):
        return None
    denominator = math.lcm(*(ratio.denominator for ratio in ratios))
    result = apply(*(ratio.numerator * (denominator // ratio.denominator) for ratio in ratios))
    return result if isinstance(result, bool | Condition) else Ratio(result, denominator)


def multiply(a: Element, b: Element) -> Element:
    if not isinstance(a, float | Ratio):
        return a * b
    x, y = to_ratio(a), to_ratio(b)
    return x and y and Ratio(x.numerator * y.numerator, x.denominator * y.denominator)


def divide(ctx: Context, a: Element, b: Element) -> Element:
    """As ONNX's Div: integers are truncated toward zero."""
    if not isinstance(a, float | Ratio):
        return truncated_quotient(ctx, a, b)
    x, y = to_ratio(a), to_ratio(b)
    if not x or not y or not isinstance(y.numerator, int) or not y.numerator:
        return None
    return Ratio(x.numerator * y.denominator * (1 if y.numerator > 0 else -1), x.denominator * abs(y.numerator))


def truncated_quotient(ctx: Context, a: Size, b: Size) -> Size | None:
    if ctx.known(b < 0):
        a, b = -a, -b
    if not (ctx.known(b >= 0) and ctx.assume(b >= 1, "a size is a divisor")):
        return None
    if ctx.known(a > -b):
        return dims.maximum(a, 0) // b if not ctx.known(a >= 0) else a // b
    if ctx.known(a <= 0):
        return -(-a // b)
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def rounded(element: Element, up: bool) -> Element:
    """Floor or ceiling. A quotient that was rounded once never crosses a whole number, so it need not be exact."""
    ratio = element if isinstance(element, Ratio) else to_ratio(element)
    if ratio is None:
        return None
    return Ratio(dims.ceil_div(ratio.numerator, ratio.denominator) if up else ratio.numerator // ratio.denominator)


def nearest(element: Element) -> Element:
    """Round, with halves going to the even neighbour."""
    if (ratio := to_ratio(element)) is None:
        return None
    size, unit = ratio.numerator, ratio.denominator  # a power of two, since the ratio is exact
    return ratio if unit == 1 else Ratio((size + unit // 2 - 1 + size // unit % 2) // unit)


def sign(element: Element) -> Element:
    if isinstance(element, float | Ratio):
        ratio = to_ratio(element)
        return ratio and Ratio(sign(ratio.numerator))
    return dims.minimum(dims.maximum(element, -1), 1)


def select(ctx: Context, condition: Truth, a: Element, b: Element) -> Element:
    """`a if condition else b`"""
    if (verdict := ctx.knowledge.facts.decide(condition)) is not None:
        return a if verdict else b
    if a is None or b is None:
        return None
    if isinstance(a, bool | Condition):
        return (condition & a) | (dims.negate(condition) & b)

    def choose(x: Size, y: Size) -> Size:
        for candidate in (x, y, dims.minimum(x, y), dims.maximum(x, y)):
            if ctx.known(dims.negate(condition) | (candidate == x)) and ctx.known(condition | (candidate == y)):
                return candidate
        return y + to_size(condition) * (x - y)

    return linear(choose, a, b)


def cast(ctx: Context, element: Element, dtype: DType) -> Element:
    if dtype == dtypes.BOOL:
        return linear(lambda size: size != 0, element)
    if dtype in dtypes.FLOATS:
        return to_ratio(element)
    ratio = element if isinstance(element, Ratio) else to_ratio(element)
    return ratio and truncated_quotient(ctx, ratio.numerator, ratio.denominator)


def settle(ctx: Context, element: Element, dtype: DType) -> Element:
    """The element if its dtype holds it without wrapping or rounding, and otherwise None."""
    if element is None or isinstance(element, float):
        return element
    if dtype == dtypes.BOOL:
        return None if is_too_long(element) else ctx.knowledge.facts.simplify_condition(element)
    if dtype not in dtypes.FLOATS:
        return _within(ctx, element, *dtypes.limits(dtype), dtype)

    common = math.gcd(element.denominator, *terms_of(element.numerator).values())
    denominator, largest = element.denominator // common, 2 ** (_FRACTION_BITS[dtype] + 1)
    numerator = _within(ctx, element.numerator // common, -largest, largest, dtype)
    if numerator is None or denominator > largest:
        return None
    exact = denominator.bit_count() == 1
    return numerator / denominator if exact and isinstance(numerator, int) else Ratio(numerator, denominator, exact)


def _within(ctx: Context, size: Size, low: int, high: int, dtype: DType) -> Size | None:
    if not isinstance(size, Expr):
        return size if low <= size <= high else None
    if is_too_long(size):
        return None
    size = ctx.simplify(size)
    roomy = max(map(abs, terms_of(size).values())) * _ROOM <= high
    if roomy and dtype == dtypes.INT64:
        names = dims.symbols_of(size)
        if _magnitude(size, names) <= high or all(_magnitude(size, {name}) <= high for name in names):
            return size
    fits = (size >= low) & (size <= high)
    return size if (ctx.assume(fits, f"{size} fits {dtype} exactly") if roomy else ctx.known(fits)) else None


def _magnitude(size: Size, long: Set[str]) -> int:
    """A bound on |size| while the symbols `long` are at most _LONG and the others are at most 2."""

    def of_atom(atom: Atom) -> int:
        if atom.kind == "symbol":
            return _LONG if atom.key in long else 2
        if atom.kind == "floordiv":
            dividend, divisor = atom.args
            return _magnitude(dividend, long) // (abs(divisor) if isinstance(divisor, int) else 1) + 1
        return max(_magnitude(arg, long) for arg in atom.args)

    return sum(abs(factor) * math.prod(map(of_atom, atoms)) for atoms, factor in terms_of(size).items())
