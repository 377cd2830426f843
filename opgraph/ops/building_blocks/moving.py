"""What the gradients of operators that only move elements share."""

from __future__ import annotations

from opgraph.builder import Value
from opgraph.infer import Primitive
from opgraph.ops.building_blocks.basics import apply, flat, full_like, reshape_like


def numbered(x: Value) -> Value:
    """0, 1, 2 and so on, in the shape of x."""
    return reshape_like(apply("Range", 0, apply("Size", x), 1), x)


def added_at(zeros: Value, places: Value, dy: Value) -> Value:
    """A vector with each element of dy added at its place. ScatterND would do, but onnxruntime's races on repeats."""
    return apply("ScatterElements", zeros, flat(places), flat(dy), reduction="add")


def added_back(dy: Value, x: Value, sources: Value) -> Value:
    """Zeros shaped like x, plus each dy at its source, which counts through the whole of x."""
    return reshape_like(added_at(flat(full_like(x, 0)), sources, dy), x)


def moved_back(op: Primitive, dy: Value, x: Value, *others: Value | None) -> Value:
    """The gradient of any operator whose output holds only elements of x, whatever its rank and its other operands.

    Run on the elements' numbers, the operator itself tells where each came from.
    """
    return added_back(dy, x, x.graph.apply(op, numbered(x), *others))


def gathered_back(dy: Value, x: Value, indices: Value, axis: int) -> Value:
    """The gradient of Gather, for an axis counted from the end."""
    listed, behind = flat(indices), -axis - 1
    rest = [apply("Shape", x, start=-behind)] if behind else []
    shape = apply("Concat", apply("Shape", x, end=axis), apply("Shape", listed), *rest, axis=0)
    places = apply("Expand", apply("Reshape", listed, [-1, *[1] * behind]), shape)
    updates = apply("Reshape", dy, shape, allowzero=True)
    return apply("ScatterElements", full_like(x, 0), places, updates, axis=axis, reduction="add")
