"""NumPy's functions that join, split, repeat and pad."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from opgraph import dims
from opgraph.builder import Value
from opgraph.errors import InferenceError
from opgraph.numpy.creation import arange
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import apply, as_indices, as_size, as_sizes, as_value, axis_of, promoted, require
from opgraph.numpy.shapes import (
    LAST,
    along,
    at_least,
    at_least_3d,
    broadcast_to,
    cut,
    expand_dims,
    moveaxis,
    ravel,
    reshaped,
)
from opgraph.numpy.sorting import searchsorted


@implements("concatenate", "concat")
def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, dtype: Any = None) -> Value:
    parts = promoted(*arrays) if dtype is None else [as_value(x, dtype) for x in arrays]
    return apply("Concat", *(map(ravel, parts) if axis is None else parts), axis=axis or 0)


@implements()
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Value:
    return concatenate([expand_dims(as_value(x), axis) for x in arrays], axis, dtype=dtype)


@implements()
def hstack(tup: Iterable[Any], *, dtype: Any = None) -> Value:
    parts = [at_least(x, 1) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


implements("vstack")(lambda tup, *, dtype=None: concatenate([at_least(x, 2) for x in tup], dtype=dtype))
implements("dstack")(lambda tup: concatenate(list(map(at_least_3d, tup)), 2))
implements("column_stack")(lambda tup: concatenate([x if np.ndim(x) > 1 else at_least(x, 2).T for x in tup], 1))
implements("append")(lambda arr, values, axis=None: concatenate([as_value(arr), as_value(values)], axis))


@implements(view=True)
def unstack(x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(view=True)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    length = ary.shape[axis_of(axis, ary.ndim)]
    if isinstance(indices_or_sections, Iterable):
        ends = as_sizes(indices_or_sections)
    else:
        count = int(indices_or_sections)
        require(count >= 1, f"cannot make {count} parts")
        ends = [part * (length // count) + dims.minimum(part, length % count) for part in range(1, count)]
    return [cut(ary, axis, start, stop) for start, stop in itertools.pairwise([0, *ends, LAST])]


@implements(view=True)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if isinstance(indices_or_sections, Iterable):
        return array_split(ary, indices_or_sections, axis)
    length, count = ary.shape[axis_of(axis, ary.ndim)], int(indices_or_sections)
    require(count >= 1 and length % count == 0, f"an axis of size {length} must split into {count} equal parts")
    return list(ary.graph.apply("Split", ary, axis=axis, num_outputs=count))


implements("vsplit", view=True)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements("hsplit", view=True)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements("dsplit", view=True)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))


@implements()
def tile(A: Value, reps: Any) -> Value:
    counts = as_sizes(reps)
    x = at_least(A, len(counts))
    return apply("Tile", x, [1] * (x.ndim - len(counts)) + counts) if counts else x


@implements()
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    a, axis = along(a, axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if isinstance(repeats, int | np.integer | dims.Expr):
        count = as_size(repeats)
        copies = broadcast_to(expand_dims(a, axis + 1), (*before, length, count, *after))
        return reshaped(copies, (*before, length * count, *after))
    counts = broadcast_to(as_indices(repeats), length)
    places = searchsorted(counts.cumsum(), arange(counts.sum()), side="right")
    return apply("Gather", a, places, axis=axis)


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """What comes before and after each axis, from any of NumPy's short forms."""
    rows = [list(row) for row in given] if _is_list(given) and all(map(_is_list, given)) else None
    rows = [list(given) if _is_list(given) else [given]] if rows is None else rows
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise InferenceError(f"needs one number, one pair, or a pair for each of {rank} axes; got {given!r:.80}")
    return [row * (2 // len(row)) for row in (rows * rank)[:rank]]


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0


@implements()
def pad(array: Value, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Value:
    if mode not in ("constant", "empty", "edge", "reflect", "symmetric", "wrap"):
        raise InferenceError(f"the mode {mode!r} is not supported")
    if isinstance(pad_width, dict):
        by_axis = {axis_of(axis, array.ndim): _pairs(pair, 1)[0] for axis, pair in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(array.ndim)]
    widths = [as_sizes(pair) for pair in _pairs(pad_width, array.ndim)]
    require(dims.all_of(width >= 0 for pair in widths for width in pair), "a width cannot be negative")
    flat = [before for before, _ in widths] + [after for _, after in widths]
    if mode in ("edge", "reflect", "wrap"):
        return apply("Pad", array, flat, mode=mode)
    if mode != "symmetric" and not _is_list(constant_values):
        return apply("Pad", array, flat, as_value(constant_values, array.dtype))
    for axis, ((before, after), fills) in enumerate(zip(widths, _pairs(constant_values, array.ndim))):
        if mode == "symmetric":
            period = 2 * array.shape[axis]
            places = arange(-before, array.shape[axis] + after) % dims.maximum(period, 1)
            array = apply("Gather", array, apply("Min", places, period - 1 - places), axis=axis)
        else:
            for pair, fill in zip(([before, 0], [0, after]), fills):
                array = apply("Pad", array, pair, as_value(fill, array.dtype), [axis])
    return array
