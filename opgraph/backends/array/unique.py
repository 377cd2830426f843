"""The distinct values of a tensor, by a stable sort."""

from __future__ import annotations

import math

from opgraph import ops
from opgraph.backends.array.common import array_kernel, stable_order
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import BFLOAT16, FLOAT32, INT32, INT64


def _sortable(x: Array) -> Array:
    return x.astype(FLOAT32) if x.dtype == BFLOAT16 else x


def _first_positions(xp: ArrayModule, order: Array, differs: Array) -> Array:
    """For each element, where its value first appears. `differs` compares each sorted element with the one before."""
    group = xp.cumsum(differs) - 1
    heads = xp.empty(order.size + 1, INT64)
    heads[xp.where(differs, group, order.size)] = order  # all but each group's head go to a spare slot
    first = xp.empty(order.size, INT64)
    first[order] = heads[group]
    return first


def _number_rows(xp: ArrayModule, rows: Array) -> tuple[Array, Array]:
    """Which elements are the first of their value in their row, and each one's number among the row's values."""
    count, length = rows.shape
    keys = _sortable(rows)
    order = (xp.argsort(keys, axis=1, kind="stable") + xp.arange(count)[:, None] * length).ravel()
    ordered = keys.ravel()[order].reshape(rows.shape)
    differs = xp.ones(rows.shape, bool)
    differs[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    first = _first_positions(xp, order, differs.ravel())
    is_first = (first == xp.arange(first.size)).reshape(rows.shape)
    numbers = (xp.cumsum(is_first, axis=1) - 1).ravel()[first]
    return is_first, numbers.reshape(rows.shape).astype(INT64 if rows.dtype == INT64 else INT32, copy=False)


@array_kernel("Unique")
def unique(xp: ArrayModule, op: ops.Unique, x: Array) -> tuple[Array, Array]:
    is_first, numbers = _number_rows(xp, x[None])
    return x[is_first[0]], numbers[0]


@array_kernel("UniqueWithPad")
def unique_with_pad(xp: ArrayModule, op: ops.UniqueWithPad, x: Array, pad_num: Array) -> tuple[Array, Array]:
    rows = x.reshape(-1, x.shape[-1])
    count, length = rows.shape
    is_first, numbers = _number_rows(xp, rows)
    y = xp.empty((count, length + 1), x.dtype)  # repeats go to the spare column
    y[...] = pad_num.reshape(count, 1)
    y[xp.arange(count)[:, None], xp.where(is_first, numbers, length)] = rows
    return y[:, :length].reshape(x.shape), numbers.reshape(x.shape)


@array_kernel("UniqueND")
def unique_nd(xp: ArrayModule, op: ops.UniqueND, x: Array) -> tuple[Array, ...]:
    slices = x.ravel() if op.axis is None else xp.moveaxis(x, op.axis, 0)
    length = slices.shape[0]
    keys = _sortable(slices).reshape(length, math.prod(slices.shape[1:]))
    order = xp.arange(length)
    for column in reversed(range(keys.shape[1])):
        order = order[stable_order(xp, keys[order, column])]
    differs = xp.ones(length, bool)
    differs[1:] = (keys[order[1:]] != keys[order[:-1]]).any(axis=1)
    heads = order[differs] if op.sorted else xp.sort(order[differs])
    numbers, counts = xp.empty(length, INT64), xp.zeros(heads.size, INT64)
    numbers[heads] = xp.arange(heads.size)
    inverse = numbers[_first_positions(xp, order, differs)]
    xp.add.at(counts, inverse, 1)
    return xp.moveaxis(slices[heads], 0, op.axis or 0), heads, inverse, counts
