"""NumPy's functions that give the same elements another shape or order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.builder.value import building
from opgraph.dims import Size
from opgraph.errors import InferenceError
from opgraph.infer.context import Context
from opgraph.ir import Shape
from opgraph.ir.types import format_shape, same_shape
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import Axes, apply, as_sizes, as_value, axes_of, axis_of, require

FIRST, LAST = -(2**63), 2**63 - 1  # a Slice's bounds for "all the way"

implements("shape")(lambda a: as_value(a).known_shape)
implements("ndim")(lambda a: as_value(a).ndim)


@implements()
def size(a: Value, axis: Axes = None) -> Size:
    return dims.product(a.shape[each] for each in axes_of(axis, a.ndim))


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """x in a shape that has no -1."""
    is_same = x.type.shape is not None and same_shape(x.shape, tuple(shape))
    return x if is_same else apply("Reshape", x, list(shape), allowzero=True)


def _is_fortran(order: str) -> bool:
    require(order in ("C", "F"), f"the order {order!r} is not supported: a value has no layout in memory")
    return order == "F"


@implements(view=True)
def reshape(a: Value, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Value:
    """Sizes that the array has too cancel before a -1 is worked out, so an empty batch is no obstacle."""
    sizes = as_sizes(newshape if shape is None else shape)
    if _is_fortran(order):
        return reshape(a.T, sizes[::-1]).T
    open_axes = [axis for axis, size in enumerate(sizes) if dims.same(size, -1)]
    if len(open_axes) != 1 or a.type.shape is None:
        return apply("Reshape", a, sizes, allowzero=True)
    left, others = list(a.shape), []
    for given in sizes[: open_axes[0]] + sizes[open_axes[0] + 1 :]:
        twin = next((axis for axis, own in enumerate(left) if dims.same(own, given)), None)
        if twin is None:
            others.append(given)
        else:
            del left[twin]
    total, rest = dims.product(left), dims.product(others)
    why = f"the shape {format_shape(a.shape)} must fit {format_shape(sizes)}"
    require(rest >= 1, why)
    require(total % rest == 0, why)
    sizes[open_axes[0]] = total // rest
    return reshaped(a, sizes)


@implements(view=True)
def ravel(a: Value, order: str = "C") -> Value:
    return a if a.type.shape is not None and a.ndim == 1 else apply("Reshape", a.T if _is_fortran(order) else a, [-1])


def along(x: Value, axis: int | None) -> tuple[Value, int]:
    """The array and the axis to work along, for the functions in which no axis means the flattened array."""
    return (ravel(x), 0) if axis is None else (x, axis_of(axis, x.ndim))


@implements("transpose", "permute_dims", view=True)
def transpose(a: Value, axes: Axes = None) -> Value:
    if axes is None:
        return apply("Transpose", a)
    order = axes_of(axes, a.ndim)
    return a if order == list(range(a.ndim)) else apply("Transpose", a, perm=order)


@implements(view=True)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    order = list(range(a.ndim))
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements("matrix_transpose", "linalg.matrix_transpose", view=True)
def matrix_transpose(x: Value) -> Value:
    return swapaxes(x, -1, -2)


@implements(view=True)
def moveaxis(a: Value, source: Axes, destination: Axes) -> Value:
    moved = axes_of(source, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(axes_of(destination, a.ndim), moved, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@implements(view=True)
def expand_dims(a: Value, axis: int | Sequence[int] = 0) -> Value:
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    return apply("Unsqueeze", a, axes) if axes else a


@implements(view=True)
def squeeze(a: Value, axis: Axes = None) -> Value:
    """Without an axis, the result's rank depends on the sizes, so this branches on each."""
    axes = [each for each in range(a.ndim) if a.shape[each] == 1] if axis is None else axes_of(axis, a.ndim)
    return apply("Squeeze", a, axes) if axes else a


def at_least(x: Any, rank: int) -> Value:
    """x with leading axes of size 1, up to this rank."""
    value = as_value(x)
    return expand_dims(value, range(rank - value.ndim))


def at_least_3d(x: Any) -> Value:
    value = at_least(x, 2)
    return expand_dims(value, 2) if value.ndim == 2 else value


def _each(function: Any, *arguments: Any) -> Any:
    return lambda *arrays: (
        function(arrays[0], *arguments) if len(arrays) == 1 else tuple(function(x, *arguments) for x in arrays)
    )


implements("atleast_1d", view=True)(_each(at_least, 1))
implements("atleast_2d", view=True)(_each(at_least, 2))
implements("atleast_3d", view=True)(_each(at_least_3d))


@implements()
def broadcast_shapes(*shapes: Any) -> Shape:
    """That the shapes broadcast becomes a requirement."""
    context = Context(building.get().draft.knowledge, "broadcast", None)
    return context.broadcast((), *map(as_sizes, shapes))


@implements(view=True)
def broadcast_to(array: Value, shape: Any) -> Value:
    sizes = tuple(as_sizes(shape))
    why = f"the shape {format_shape(array.known_shape)} must broadcast to {format_shape(sizes)}"
    if array.ndim > len(sizes):
        raise InferenceError(why)
    for have, want in zip(array.shape[::-1], sizes[::-1]):
        require((have == want) | (have == 1), why)
    return array if same_shape(array.shape, sizes) else reshaped(apply("Expand", array, list(sizes)), sizes)


@implements()
def broadcast_arrays(*arrays: Any) -> tuple[Value, ...]:
    values = list(map(as_value, arrays))
    shape = broadcast_shapes(*(x.known_shape for x in values))
    return tuple(x if same_shape(x.shape, shape) else reshaped(apply("Expand", x, list(shape)), shape) for x in values)


@implements(view=True)
def flip(m: Value, axis: Axes = None) -> Value:
    axes = axes_of(axis, m.ndim)
    return apply("Slice", m, [-1] * len(axes), [FIRST] * len(axes), axes, [-1] * len(axes)) if axes else m


implements("flipud", view=True)(lambda m: flip(m, 0))
implements("fliplr", view=True)(lambda m: flip(m, 1))


@implements(view=True)
def rot90(m: Value, k: int = 1, axes: Sequence[int] = (0, 1)) -> Value:
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m


def cut(x: Value, axis: int, start: Size | Value = 0, stop: Size | Value = LAST) -> Value:
    """x[start:stop] along one axis."""
    return apply("Slice", x, [start], [stop], [axis])


@implements()
def roll(a: Value, shift: Any, axis: Axes = None) -> Value:
    if axis is None:
        return reshaped(roll(ravel(a), shift, 0), a.known_shape)
    shifts = [shift] if isinstance(shift, Value) and not shift.ndim else as_sizes(shift)
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    count, result = max(len(shifts), len(axes)), a
    for steps, each in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        length = a.shape[axis_of(each, a.ndim)]
        places = (apply("Range", 0, length, 1) - steps) % dims.maximum(length, 1)
        result = apply("Gather", result, places, axis=each)
    return result
