"""NumPy's functions that sort, search and count."""

from __future__ import annotations

from typing import Any, NamedTuple

from opgraph.builder import Value
from opgraph.dtypes import FLOAT64, FLOATS, INT64
from opgraph.numpy.creation import arange, full
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import apply, as_indices, as_number, as_size, as_value, promoted, require
from opgraph.numpy.shapes import along, cut, expand_dims, ravel, reshaped


def _ranked(x: Value, axis: int | None, descending: bool) -> tuple[Value, Value]:
    """The sorted elements and their indices. The sort is stable, and NaN is the largest."""
    x, axis = along(x, axis)
    values, order = x.graph.apply("TopK", as_number(x), [x.shape[axis]], axis=axis, largest=descending)
    return as_value(values, x.dtype), order


@implements()
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: bool = False) -> Value:
    return _ranked(a, axis, descending)[0]


@implements()
def argsort(
    a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Value:
    return _ranked(a, axis, descending)[1]


# A sorted array is partitioned around every one of its elements.
implements("partition")(lambda a, kth, axis=-1: sort(a, axis))
implements("argpartition")(lambda a, kth, axis=-1: argsort(a, axis))


@implements()
def lexsort(keys: Any) -> Value:
    first, *others = map(as_value, keys)
    order = argsort(first)
    for key in others:
        order = apply("GatherElements", order, argsort(apply("GatherElements", key, order, axis=-1)), axis=-1)
    return order


def _search(op: str) -> Any:
    def search(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        x, searched = along(a, axis)
        found = apply(op, as_number(x), axis=searched, keepdims=keepdims)
        return reshaped(found, [1] * a.ndim) if keepdims and axis is None else found

    return search


implements("argmax")(_search("ArgMax"))
implements("argmin")(_search("ArgMin"))


@implements()
def searchsorted(a: Value, v: Any, side: str = "left", sorter: Value | None = None) -> Value:
    """Sorts the two together, and counts the elements of a that come before each one of v."""
    require(side in ("left", "right"), f"side is 'left' or 'right', not {side!r}")
    require(a.ndim == 1, f"searches a vector, not {a.type}")
    a, wanted = promoted(a if sorter is None else a[sorter], as_value(v))
    start = 0 if side == "left" else a.size  # a stable sort leaves the one that is joined on first before its equals
    order = argsort(apply("Concat", *[ravel(wanted), a][:: 1 if side == "left" else -1], axis=0))
    passed = apply("CumSum", as_value((order < start) | (order >= start + wanted.size), INT64), 0)
    counts = apply("ScatterElements", passed, order, passed)
    return reshaped(cut(counts, 0, start, start + wanted.size), wanted.shape)


@implements()
def digitize(x: Value, bins: Value, right: bool = False) -> Value:
    side = "left" if right else "right"
    is_falling = (bins[:1] > bins[-1:]).any()
    return apply("Where", is_falling, bins.size - searchsorted(bins[::-1], x, side), searchsorted(bins, x, side))


@implements()
def isin(element: Value, test_elements: Value, assume_unique: bool = False, invert: bool = False) -> Value:
    pool = sort(test_elements, None)
    found = (searchsorted(pool, element, "right") > searchsorted(pool, element)) & (element == element)
    return ~found if invert else found


@implements()
def bincount(x: Value, weights: Value | None = None, minlength: Any = 0) -> Value:
    require(x.ndim == 1, f"counts a vector, not {x.type}")
    places = as_indices(as_number(x))
    length = apply("Max", places.max(initial=-1) + 1, as_size(minlength))
    terms = full(x.shape, 1) if weights is None else as_value(weights, FLOAT64)
    places = apply("Where", places < 0, length, places)  # an error, where Scatter would count from the end
    zeros = apply("Expand", as_value(0, terms.dtype), [length])
    return apply("ScatterND", zeros, expand_dims(places, 1), terms, reduction="add")


class UniqueAll(NamedTuple):
    values: Value
    indices: Value
    inverse_indices: Value
    counts: Value


class UniqueCounts(NamedTuple):
    values: Value
    counts: Value


class UniqueInverse(NamedTuple):
    values: Value
    inverse_indices: Value


@implements()
def unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    values, first, inverse, counts = ar.graph.apply("UniqueND", ar, axis=axis, outputs=4)
    if equal_nan and axis is None and ar.dtype in FLOATS:  # each NaN has an entry so far, at the end
        entries = apply("Min", arange(values.shape[0]), (values == values).sum())
        is_kept = entries == arange(values.shape[0])
        counts = full(counts.shape, 0).at[entries].add(counts)
        values, first, counts, inverse = values[is_kept], first[is_kept], counts[is_kept], entries[inverse]
    extras = (first, inverse if axis is not None else reshaped(inverse, ar.known_shape), counts)
    asked = [extra for extra, wanted in zip(extras, (return_index, return_inverse, return_counts)) if wanted]
    return (values, *asked) if asked else values


implements("unique_values")(lambda x: unique(as_value(x), equal_nan=False))
implements("unique_all")(lambda x: UniqueAll(*unique(as_value(x), True, True, True, equal_nan=False)))
implements("unique_counts")(lambda x: UniqueCounts(*unique(as_value(x), return_counts=True, equal_nan=False)))
implements("unique_inverse")(lambda x: UniqueInverse(*unique(as_value(x), return_inverse=True, equal_nan=False)))
