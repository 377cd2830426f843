"""What the gradient rules of many operators share. Each function adds nodes to the graph of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.builder import Value
from opgraph.dims import Truth
from opgraph.ir.types import same_shape


def apply(op: str, *inputs: Any, **attributes: Any) -> Value:
    """`g.apply`, for an operator of one output and at least one input that is a value."""
    result: Value = next(x for x in inputs if isinstance(x, Value)).graph.apply(op, *inputs, **attributes)
    return result


def known(x: Value, condition: Truth) -> bool:
    """True only when the graph of x proves the condition."""
    return x.graph.draft.knowledge.facts.proves(condition)


def constant_of(x: Value | None) -> np.ndarray[Any, Any] | None:
    """The elements of x, if no run can change them."""
    return None if x is None else x.tensor.data


def full_like(x: Value, number: float) -> Value:
    return apply("Expand", x.graph.constant(number, x.dtype), apply("Shape", x))


def reshape_like(x: Value, like: Value) -> Value:
    return apply("Reshape", x, apply("Shape", like), allowzero=True)


def where(condition: Value, x: Value | float, otherwise: Value | float = 0) -> Value:
    return apply("Where", condition, x, otherwise)


def sum_over(x: Value, axes: Sequence[int] | Value, keepdims: bool = True) -> Value:
    """No axes mean no sum."""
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
