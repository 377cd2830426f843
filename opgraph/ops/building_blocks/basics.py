"""What the gradient rules of many operators share. Each function adds nodes to the graph of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from opgraph.builder import Graph, Value
from opgraph.dims import Size, Truth
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from opgraph.infer import Primitive
from opgraph.ir.types import same_shape

_Op = TypeVar("_Op", bound=Primitive)
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def apply(op: str, *inputs: Any, **attributes: Any) -> Value:
    """`g.apply`, for an operator of one output and at least one input that is a value."""
    result: Value = next(x for x in inputs if isinstance(x, Value)).graph.apply(op, *inputs, **attributes)
    return result


def recast(op: Primitive, kind: type[_Op], **changes: Any) -> _Op:
    """An operator of another class, with those attributes of `op` that the two share."""
    shared = attrs.fields_dict(cast(Any, type(op))).keys() & attrs.fields_dict(cast(Any, kind)).keys()
    return kind(**{name: getattr(op, name) for name in shared} | changes)


def known(x: Value, condition: Truth) -> bool:
    """True only when the graph of x proves the condition."""
    return x.graph.draft.knowledge.facts.proves(condition)


def constant_of(x: Value | None) -> np.ndarray[Any, Any] | None:
    """The elements of x, if no run can change them."""
    return None if x is None else x.tensor.data


def sizes_at(x: Value, axes: int | list[int] | Value) -> Value:
    return apply("Gather", apply("Shape", x), axes)


def full_like(x: Value, number: float, dtype: DType | None = None) -> Value:
    return apply("Expand", x.graph.constant(number, x.dtype if dtype is None else dtype), apply("Shape", x))


def flat(x: Value) -> Value:
    return apply("Reshape", x, [-1])


def reshaped(x: Value, *sizes: Size) -> Value:
    return apply("Reshape", x, sizes, allowzero=True)


def reshape_like(x: Value, like: Value) -> Value:
    return apply("Reshape", x, apply("Shape", like), allowzero=True)


def typed_like(x: Value, like: Value) -> Value:
    """x with the type of `like`, for an x that has its shape in every run, though perhaps by other formulas."""
    return x if x.type == like.type and x.type.shape is not None else reshape_like(x, like)


def cut_or_padded_like(x: Value, like: Value) -> Value:
    """x cut, or padded with zeros, at the end of each axis."""
    growth = apply("Shape", like) - apply("Shape", x)
    return typed_like(apply("Pad", x, apply("Concat", growth * 0, growth, axis=0)), like)


def where(condition: Value, x: Value | float, otherwise: Value | float = 0) -> Value:
    return apply("Where", condition, x, otherwise)


def sum_over(x: Value, axes: Sequence[int] | Value, keepdims: bool = True) -> Value:
    """The sum of x over the axes, or x itself if there are none."""
    if not isinstance(axes, Value) and not axes:
        return x
    return apply("ReduceSum", x, axes, keepdims=keepdims, noop_with_empty_axes=isinstance(axes, Value))


def sum_to(x: Value, like: Value) -> Value:
    """Undoes the broadcasting of `like` to the shape of x. Where the axes to sum are known, it is a plain sum."""
    have, want = x.type.shape, like.type.shape
    if have is not None and want is not None and (extra := len(have) - len(want)) >= 0:
        if same_shape(have, want):
            return x
        differing = [axis for axis, size in enumerate(want) if not known(x, size == have[extra + axis])]
        if all(known(x, want[axis] == 1) for axis in differing):
            total = sum_over(x, [*range(extra), *(extra + axis for axis in differing)], keepdims=bool(differing))
            return total if total.type == like.type else reshape_like(total, like)
    return apply("SumTo", x, apply("Shape", like))


def zero_gradient(*arguments: Any, **_: Any) -> None:
    """The rule of an operator that is constant between jumps: `grad = zero_gradient`."""


def at_full_precision(rule: _Rule) -> _Rule:
    """Makes a gradient rule compute in one dtype, at least float32, and round each result once, to its input's."""

    @functools.wraps(rule)
    def widened(op: object, g: Graph, dy: Any, y: Any, *inputs: Value | None) -> Any:
        dtype = FLOAT64 if any(x is not None and x.dtype == FLOAT64 for x in inputs) else FLOAT32

        def wide(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(wide, x))
            return x if x is None or x.dtype == dtype or x.dtype not in FLOATS else apply("Cast", x, to=dtype)

        answer = rule(op, g, *wide((dy, y, *inputs)))
        parts = zip(answer if isinstance(answer, tuple | list) else [answer], inputs)
        return [cast_like(part, x) if isinstance(part, Value) and x is not None else part for part, x in parts]

    return cast(_Rule, widened)


def cast_to(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply("Cast", x, to=dtype)


def cast_like(x: Value, like: Value) -> Value:
    return cast_to(x, like.dtype)


def plus(x: Value, addend: Value | None) -> Value:
    """x plus an input that may have been left out."""
    return x if addend is None else x + addend


def expand_like(x: Value, like: Value) -> Value:
    have, want = x.type.shape, like.type.shape
    fits = have is not None and want is not None and same_shape(have, want)
    return x if fits else apply("Expand", x, apply("Shape", like))


def attains(x: Value, extremum: Value) -> Value:
    """True where x equals the extremum that was taken of it, and where x is NaN, which wins every comparison."""
    return (x == extremum) | apply("IsNaN", x)


def size_as_float(size: Value | Size, like: Value) -> Value:
    """A size as a scalar of the dtype of `like`."""
    # ReduceL1 hides the formula, of which a Cast would otherwise assume that the float holds it exactly.
    held = size if isinstance(size, Value) else like.graph.constant([size])
    return cast_like(apply("ReduceL1", held, keepdims=False), like)


def count_per(x: Value, reduced: Value) -> Value:
    """How many elements of x went into each one of `reduced`, as a float."""
    return size_as_float(apply("Size", x), x) / size_as_float(apply("Size", reduced), x)


def axes_from(x: Value, first: int) -> Sequence[int] | Value:
    """The axes of x from this one on. They are computed in the run if that takes a rank that is unknown."""
    if first < 0 or x.type.shape is not None:
        return list(range(first, 0 if first < 0 else len(x.shape)))
    return apply("Range", first, apply("Size", apply("Shape", x)), 1)


def all_but_channels(x: Value) -> Sequence[int] | Value:
    spatial = axes_from(x, 2)
    return apply("Concat", [0], spatial, axis=0) if isinstance(spatial, Value) else [0, *spatial]
