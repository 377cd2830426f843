"""Reads what follows a tensor's type in a spec: the range `in 0..N`, and the values `= [1, nan]`."""

from __future__ import annotations

import ast
import math
import re
import warnings
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from opgraph import dims, dtypes
from opgraph.dims import Size
from opgraph.dtypes import DType
from opgraph.errors import SpecError
from opgraph.ir import Element

Span: TypeAlias = tuple[Size | float, Size | float]
Nesting: TypeAlias = tuple[int, ...]  # the lengths of the lists, from the outermost in

_WORDS = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "true": True, "false": False}
_THOUSANDS = re.compile(r"\d,0\d\d\b")


def read_values(text: str) -> tuple[tuple[Element, ...], Nesting]:
    """The values in row-major order, and how they were nested. The text is parsed, and never evaluated."""
    if _THOUSANDS.search(text):
        raise SpecError("a comma separates values, so write 1000 and not 1,000")
    try:
        with warnings.catch_warnings(action="ignore"):
            values, nesting = _flatten(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise SpecError("write values as in [1, 2.5, nan, N]") from None
    return tuple(values), nesting


def read_span(text: str, dtype: DType) -> Span:
    """The two ends of a range such as `0..N` or `-0.5..1e3`."""
    ends = text.split("..")
    if len(ends) != 2 or "..." in text or "[" in text or not all(end.strip() for end in ends):
        raise SpecError("write a range as in 0..N or -0.5..0.5")
    low, high = (_read_end(end, dtype) for end in ends)
    if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
        raise SpecError(f"the range begins at {low}, which is past its end, {high}")
    return low, high


def nesting_fits(nesting: Nesting, shape: Sequence[Size | None]) -> bool:
    """Whether lists of these lengths can be of this shape. A list may hold several neighbouring axes, flattened."""
    if len(nesting) <= 1:
        return not nesting or _could_hold(shape, nesting[0])
    splits = range(1, len(shape) - len(nesting) + 2)
    reached = {0}  # how many axes the lists so far may have used up
    for length in nesting:
        reached = {at + n for at in reached for n in splits if _could_hold(shape[at : at + n], length)}
    return len(shape) in reached


def _could_hold(sizes: Sequence[Size | None], count: int) -> bool:
    known = [size for size in sizes if isinstance(size, int)]
    product = math.prod(known)
    return count == product if len(known) == len(sizes) or not product else count % product == 0


def _flatten(node: ast.expr) -> tuple[list[Element], Nesting]:
    if not isinstance(node, ast.List):
        return [_element(node)], ()
    rows = [_flatten(item) for item in node.elts]
    inner = {nesting for _, nesting in rows} or {()}
    if len(inner) > 1:
        raise SpecError("the rows of the values differ in length")
    return [value for values, _ in rows for value in values], (len(rows), *inner.pop())


def _element(node: ast.expr) -> Element:
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, ast.Constant() | ast.Name() as operand):
            return -_element(operand) if isinstance(sign, ast.USub) else _element(operand)
    size = dims.parse_size(ast.unparse(node))
    for name in dims.symbols_of(size):
        if name.lower() in _WORDS:
            raise SpecError(f"{name} is a value, so it cannot be part of a formula")
    return size


def _read_end(text: str, dtype: DType) -> Size | float:
    end: Size | float = read_values(text)[0][0]
    if isinstance(end, dims.Expr):
        return end
    if dtype not in dtypes.FLOATS:
        lowest, highest = dtypes.limits(dtype)
        if isinstance(end, float):
            raise SpecError(f"a range of {dtype} needs whole numbers, not {text.strip()}")
        if not lowest <= end <= highest + 1:
            raise SpecError(f"{dtype} does not reach {end}")
    elif not abs(end) <= float(np.nextafter(dtype.type(np.inf), dtype.type(0))):
        raise SpecError(f"the ends of a range must be finite in {dtype}, and {text.strip()} is not")
    return end
