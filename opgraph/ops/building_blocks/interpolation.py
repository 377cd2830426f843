"""Reading images between their cells, written in operators, for the gradients of those that do it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import attrs

from opgraph import dims
from opgraph.builder import Value
from opgraph.dims import Size
from opgraph.dtypes import INT64
from opgraph.ops.building_blocks.basics import apply, cast_like, full_like, reshaped, size_as_float, sum_over, where


def near(position: Value, length: Size) -> Value:
    """Nothing changes farther out than this, and an infinity would spoil the weights."""
    return apply("Clip", position, -2, size_as_float(length + 1, position))


@attrs.frozen
class Taps:
    """For each position along one axis, in a new last axis: whole positions, weights, and the weights' derivatives."""

    cells: Value
    weights: Value
    slopes: Value

    @classmethod
    def nearest(cls, position: Value) -> Taps:
        cells = apply("Unsqueeze", apply("Round", position), [-1])
        return cls(cells, *(position.graph.constant([number], position.dtype) for number in (1, 0)))

    @classmethod
    def linear(cls, position: Value) -> Taps:
        cells, fraction = _around(position, [0, 1])
        slopes = position.graph.constant([-1, 1], position.dtype)
        return cls(cells, fraction * slopes + position.graph.constant([1, 0], position.dtype), slopes)

    @classmethod
    def cubic(cls, position: Value) -> Taps:
        """Keys' filter with a = -0.75. The weight of each tap is a polynomial in the fraction."""
        cells, t = _around(position, [-1, 0, 1, 2])
        table = [-0.75, 1.25, -1.25, 0.75], [1.5, -2.25, 1.5, -0.75], [-0.75, 0, 0.75, 0], [0, 1, 0, 0]
        cubes, squares, firsts, constants = (t.graph.constant(row, t.dtype) for row in table)
        weights = ((t * cubes + squares) * t + firsts) * t + constants
        return cls(cells, weights, ((t * 1.5 * cubes + squares) * t) * 2 + firsts)


def _around(position: Value, steps: Sequence[int]) -> tuple[Value, Value]:
    position = apply("Unsqueeze", position, [-1])
    low = apply("Floor", position)
    return low + low.graph.constant(steps, low.dtype), position - low


class Reading:
    """x, which is [N, C, *lengths], read with taps on each axis. Outside it there are zeros.

    `images` says which of the N to read, and broadcasts with the positions. The channels come last in the result.
    """

    def __init__(self, x: Value, images: Value, taps: Sequence[Taps]) -> None:
        (batch, channels, *lengths), self._x, self._taps = x.shape, x, taps
        self._count = batch * dims.product(lengths)
        rows = reshaped(apply("Transpose", x, perm=[0, *range(2, len(x.shape)), 1]), self._count, channels)
        self._rows = apply("Pad", rows, [0, 0, 1, 0])  # a weight of 0 would turn an infinity into NaN
        self._tap_axes = list(range(-len(taps), 0))
        index, insides = apply("Unsqueeze", images, self._tap_axes), []
        for axis, length in enumerate(lengths):
            cells = self._spread(taps[axis].cells, axis)
            insides.append((cells >= 0) & (cells < size_as_float(length, cells)))
            index = index * length + apply("Cast", where(insides[-1], cells), to=INT64)
        self._index = where(functools.reduce(operator.and_, insides), index, x.graph.constant(self._count))
        self._cells = apply("Gather", self._rows, self._index)

    def values(self) -> Value:
        weights = apply("Unsqueeze", self._weights(), [-1])
        return sum_over(self._cells * weights, [axis - 1 for axis in self._tap_axes], keepdims=False)

    def image_gradient(self, dy: Value) -> Value:
        (batch, channels, *lengths), index = self._x.shape, apply("Unsqueeze", self._index, [-1])
        shares = self._for_each_tap(dy) * apply("Unsqueeze", self._weights(), [-1])
        rows = apply("ScatterND", full_like(self._rows, 0), index, shares, reduction="add")
        dx = reshaped(apply("Pad", rows, [0, 0, -1, 0]), batch, *lengths, channels)
        return apply("Transpose", dx, perm=[0, len(lengths) + 1, *range(1, len(lengths) + 1)])

    def position_gradients(self, dy: Value) -> list[Value]:
        pull = sum_over(self._cells * self._for_each_tap(dy), [-1], keepdims=False)
        return [sum_over(pull * self._weights(axis), self._tap_axes, keepdims=False) for axis in range(len(self._taps))]

    def _weights(self, derived: int | None = None) -> Value:
        """Of each way to pick one tap on every axis; or their derivatives along one axis."""
        factors = (taps.slopes if axis == derived else taps.weights for axis, taps in enumerate(self._taps))
        return cast_like(functools.reduce(operator.mul, map(self._spread, factors, range(len(self._taps)))), self._x)

    def _spread(self, x: Value, axis: int) -> Value:
        """The taps of each axis get a last axis of their own."""
        others = [other for other in self._tap_axes if other != self._tap_axes[axis]]
        return apply("Unsqueeze", x, others) if others else x

    def _for_each_tap(self, dy: Value) -> Value:
        return apply("Unsqueeze", dy, [axis - 1 for axis in self._tap_axes])
