"""Reading with NumPy's indices: `x[index]`, and the functions that pick elements."""

from __future__ import annotations

import operator
from typing import Any

import attrs
import numpy as np

from opgraph import dims
from opgraph.builder import Value
from opgraph.dims import Condition, Expr, Size
from opgraph.dtypes import BOOL
from opgraph.errors import InferenceError
from opgraph.numpy.creation import arange, full, meshgrid
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import apply, as_indices, as_size, as_sizes, as_value, axis_of, known, require
from opgraph.numpy.shapes import (
    FIRST,
    LAST,
    along,
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flip,
    moveaxis,
    ravel,
)

_BASIC = (int, np.integer, Expr, slice, type(None), type(...))


@attrs.frozen
class Index:
    """An index, spelled out for each axis that the array has once `new_axes` are inserted."""

    new_axes: list[int]
    slices: dict[int, slice]  # those that do not keep all
    picks: dict[int, Value]  # int64 scalars and arrays; a mask has become one array for each of its axes
    are_adjacent: bool  # whether the picks were written side by side, so that their result stays in their place


def as_items(index: Any) -> list[Any]:
    """The parts of an index, with each array or list as a value."""
    items = index if isinstance(index, tuple) else (index,)
    return [item if _is_basic(item) else _as_array(item) for item in items]


def _is_basic(item: Any) -> bool:
    return isinstance(item, _BASIC) and not isinstance(item, bool)


def _as_array(item: Any) -> Value:
    if not isinstance(item, Value | Condition | list | tuple | range | np.ndarray | np.bool_ | bool):
        raise InferenceError(
            f"an index holds ints, sizes, slices, None, ... and arrays of ints or bools, not {item!r:.80}"
        )
    array = as_value(item)
    return array if array.dtype == BOOL else as_indices(array if isinstance(item, Value) else item)


def is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype == BOOL


def axes_taken(item: Any) -> int:
    """How many axes of the array a part of an index stands for."""
    return item.ndim if is_mask(item) else int(item is not None and item is not ...)


def require_mask_fits(mask: Value, sizes: tuple[Size, ...]) -> None:
    for own, size in zip(mask.shape, sizes):
        require(own == size, f"a mask of size {own} must match an axis of size {size}")


def spell_out(x: Value, items: list[Any]) -> Index:
    spare = x.ndim - sum(map(axes_taken, items))
    if spare < 0:
        raise InferenceError(f"{x.name} has {x.ndim} axes, but the index takes {x.ndim - spare}")
    if sum(item is ... for item in items) > 1:
        raise InferenceError("an index can hold ... only once")
    new_axes: list[int] = []
    picks: dict[int, Value] = {}
    slices, places, axis = {}, [], 0
    for place, item in enumerate(items):
        if item is None or (is_mask(item) and not item.ndim):
            new_axes.append(axis)
        if isinstance(item, slice):
            if any(part is not None for part in (item.start, item.stop, item.step)):
                slices[axis] = item
        elif item is not None and item is not ...:
            places.append(place)
            if is_mask(item):
                require_mask_fits(item, x.shape[axis - len(new_axes) :])
            picks.update(
                enumerate(nonzero(item if item.ndim else ravel(item)) if is_mask(item) else [as_indices(item)], axis)
            )
        axis += spare if item is ... else max(axes_taken(item), 1)
    return Index(new_axes, slices, picks, not places or places[-1] - places[0] < len(places))


@implements("_getitem", view=lambda x, index: all(map(_is_basic, index if isinstance(index, tuple) else [index])))
def getitem(x: Value, index: Any) -> Value:
    parts = spell_out(x, as_items(index))
    x = sliced(expand_dims(x, parts.new_axes), parts.slices)
    arrays = [axis for axis, pick in parts.picks.items() if pick.ndim]
    if len(arrays) > 1:
        front = moveaxis(x, list(parts.picks), range(len(parts.picks)))
        places = [expand_dims(pick, -1) for pick in broadcast_arrays(*parts.picks.values())]
        x = apply("GatherND", front, apply("Concat", *places, axis=-1))
        start, count = 0, places[0].ndim - 1
    else:
        for axis, pick in reversed(parts.picks.items()):
            x = apply("Gather", x, pick, axis=axis)
        if not arrays:
            return x
        start, count = arrays[0] - list(parts.picks).index(arrays[0]), parts.picks[arrays[0]].ndim
    goal = min(parts.picks) if parts.are_adjacent else 0
    return moveaxis(x, range(start, start + count), range(goal, goal + count))


def sliced(x: Value, slices: dict[int, slice]) -> Value:
    rows = []
    for axis, part in slices.items():
        start, stop = as_bound(part.start), as_bound(part.stop)
        step = 1 if part.step is None else as_size(part.step)
        require(step != 0, "a slice's step cannot be 0")
        is_forward = known(step > 0) or (not known(step < 0) and bool(step > 0))
        if not is_forward and start is not None and (isinstance(start, Value) or not known(start >= -x.shape[axis])):
            # Slice would clamp a start before the beginning to 0, where NumPy finds nothing. Forward they agree.
            x, start, stop, step = flip(x, axis), -1 - start, None if stop is None else -1 - stop, -step
            is_forward = True
        first, last = (0, LAST) if is_forward else (-1, FIRST)
        rows.append((first if start is None else start, last if stop is None else stop, axis, step))
    if not rows:
        return x
    starts, stops, axes, steps = map(list, zip(*rows))
    return apply("Slice", x, starts, stops, axes, None if all(dims.same(step, 1) for step in steps) else steps)


def as_bound(bound: Any) -> Any:
    """A slice's start or stop as None, a size, or an int64 scalar that only a run can tell."""
    if isinstance(bound, Value):
        if bound.known_shape:
            raise InferenceError(f"a slice's bound must be a scalar, not {bound.type}")
        return as_indices(bound)
    return bound if bound is None or isinstance(bound, Expr) else min(max(operator.index(bound), FIRST), LAST)


@implements()
def nonzero(a: Value) -> tuple[Value, ...]:
    if not a.ndim:
        raise InferenceError("a scalar has no indices")
    rows = apply("NonZero", a)
    return tuple(apply("Gather", rows, axis) for axis in range(a.ndim))


implements("flatnonzero")(lambda a: nonzero(ravel(a))[0])
implements("argwhere")(lambda a: apply("NonZero", a).T)


@implements("ix_")
def open_mesh(*vectors: Any) -> tuple[Value, ...]:
    picks = [nonzero(x)[0] if is_mask(x) else x for x in map(_as_array, vectors)]
    return meshgrid(*picks, sparse=True, indexing="ij")


@implements()
def unravel_index(indices: Any, shape: Any) -> tuple[Value, ...]:
    sizes, places = as_sizes(shape), as_indices(indices)
    places = apply("Gather", arange(dims.product(sizes)), apply("Where", places < 0, LAST, places))  # or an error
    return tuple(places // dims.product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


@implements()
def delete(arr: Value, obj: Any, axis: int | None = None) -> Value:
    arr, axis = along(arr, axis)
    return compress(full(arr.shape[axis], True).at[obj].set(False), arr, axis)


@implements()
def take(a: Value, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Value:
    (a, axis), places = along(a, axis), as_indices(indices)
    if mode == "wrap":
        places = places % a.shape[axis]
    elif mode == "clip":
        places = apply("Clip", places, 0, a.shape[axis] - 1)
    elif mode != "raise":
        raise InferenceError(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    return apply("Gather", a, places, axis=axis)


@implements()
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr, axis = along(arr, axis)
    if indices.ndim != arr.ndim:
        raise InferenceError(f"the indices must have the array's rank, {arr.ndim}, not {indices.ndim}")
    others = broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in (arr, indices)))
    wide = [broadcast_to(x, (*others[:axis], x.shape[axis], *others[axis + 1 :])) for x in (arr, as_indices(indices))]
    return apply("GatherElements", *wide, axis=axis)


@implements()
def compress(condition: Value, a: Value, axis: int | None = None) -> Value:
    return take(a, nonzero(condition)[0], axis)


implements("extract")(lambda condition, arr: compress(ravel(as_value(condition)), as_value(arr)))


@implements(view=True)
def diagonal(a: Value, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Value:
    matrices, shift = moveaxis(a, (axis1, axis2), (-2, -1)), as_size(offset)
    *batch, rows, columns = matrices.shape
    top, left = dims.maximum(-shift, 0), dims.maximum(shift, 0)
    steps = arange(dims.maximum(dims.minimum(rows - top, columns - left), 0))
    places = (steps + top) * columns + steps + left
    return apply("Gather", matrices.reshape(*batch, rows * columns), places, axis=-1)


implements("linalg.diagonal", view=True)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements("lib.stride_tricks.sliding_window_view", view=True)
def sliding_window_view(x: Value, window_shape: Any, axis: Any = None) -> Value:
    widths = window_shape if isinstance(window_shape, tuple | list) else [window_shape]
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    for each, width in zip([axis_of(each, x.ndim) for each in axes], map(as_size, widths), strict=True):
        require(width <= x.shape[each], f"a window of {width} must fit an axis of size {x.shape[each]}")
        places = expand_dims(arange(x.shape[each] - width + 1), 1) + arange(width)
        x = moveaxis(apply("Gather", x, places, axis=each), each + 1, -1)
    return x
