"""Reads sizes and conditions from text. The text is parsed, and never evaluated."""

from __future__ import annotations

import ast
import itertools
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from opgraph.dims.condition import Truth, all_of, any_of, negate
from opgraph.dims.expr import Size, is_too_long, symbol
from opgraph.dims.extrema import broadcast, maximum, minimum
from opgraph.errors import GraphError, TooLongError

_MAX_CHARACTERS = 4000
_MAX_EXPONENT = 8

_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS = {"min": minimum, "max": maximum, "broadcast": broadcast}


def parse_size(text: str) -> Size:
    """Read a formula such as "(H + 1)//2"."""
    size: Size = _parse(text, _size, "size")
    return size


def parse_condition(text: str) -> Truth:
    """Read a condition such as "1 <= H <= 512 and H % 32 == 0"."""
    truth: Truth = _parse(text, _condition, "condition")
    return truth


def _parse(text: str, read: Callable[[ast.expr], Any], what: str) -> Any:
    try:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"it is longer than {_MAX_CHARACTERS} characters")
        if re.search(r"(?<![\w.])0\d", text):  # Python would read the 000 of 10,000 as 0
            raise ValueError("write numbers without separators or leading zeros")
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
        return read(tree.body)
    except SyntaxError as error:
        cause = error.msg
    except ZeroDivisionError:
        cause = "it divides by 0"
    except (RecursionError, MemoryError):
        cause = "it is nested too deeply"
    except (ValueError, TooLongError) as error:
        cause = str(error)
    raise GraphError(f"cannot read the {what} {text[:200]!r}: {cause}")


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            return _bounded(value)
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(exponent))) if exponent <= _MAX_EXPONENT:
            base, power = _size(left), _bounded(1)
            for _ in range(exponent):
                power = _bounded(power * base)
            return power
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return _bounded(_ARITHMETIC[type(op)](_size(left), _size(right)))
        case ast.Call(ast.Name(name), [_, _, *_] as args, []) if name in _FUNCTIONS:
            return _bounded(_FUNCTIONS[name](*map(_size, args)))
    raise ValueError(f"{ast.unparse(node)!r} is not made of whole numbers, names, + - * // %, min and max")


def _bounded(size: Size) -> Size:
    if is_too_long(size) or abs(size if isinstance(size, int) else size.constant) > 2**64:
        raise ValueError("it is too large, or nested too deeply")
    return size


def _condition(node: ast.expr) -> Truth:
    match node:
        case ast.BoolOp(op, values):
            return (all_of if isinstance(op, ast.And) else any_of)([_condition(value) for value in values])
        case ast.UnaryOp(ast.Not(), operand):
            return negate(_condition(operand))
        case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
            pairs = itertools.pairwise([_size(side) for side in (left, *others)])
            return all_of(_COMPARISONS[type(op)](a, b) for op, (a, b) in zip(ops, pairs))
    raise ValueError("it must compare sizes, as in 'H % 32 == 0' or '1 <= N <= 8'")
