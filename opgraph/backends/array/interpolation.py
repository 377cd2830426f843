"""Reads images between their cells: the filters, and the gathering, that the resampling kernels share."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT32, FLOAT64, HALVES, INT64, DType

Tap: TypeAlias = tuple[Array, Array]  # positions along one axis, which are whole numbers, and their weights


def working_dtype(dtype: DType) -> DType:
    """Returns the narrowest float, from float32 up, in which to blend values of a dtype."""
    return FLOAT32 if dtype == FLOAT32 or dtype in HALVES or dtype.itemsize <= 2 else FLOAT64


def cubic_filter(xp: ArrayModule, distance: Array, a: float) -> Array:
    """Returns the weights of Keys' cubic filter, at distances of 0 or more."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * xp.square(xp.minimum(distance, 2) - 2)
    return xp.where(distance <= 1, near, far)


def linear_taps(xp: ArrayModule, position: Array) -> list[Tap]:
    low = xp.floor(position)
    fraction = position - low
    return [(low, 1 - fraction), (low + 1, fraction)]


def cubic_taps(xp: ArrayModule, position: Array, a: float = -0.75) -> list[Tap]:
    low = xp.floor(position)
    return [(low + step, cubic_filter(xp, xp.abs(position - low - step), a)) for step in (-1, 0, 1, 2)]


class Images:
    """A batch, [N, C, *lengths], laid out so that reading a position gives all its channels, or zeros outside."""

    def __init__(self, xp: ArrayModule, x: Array, dtype: DType) -> None:
        self.xp, self.lengths = xp, x.shape[2:]
        # One more cell on each axis holds the zeros. A weight of 0 would not do: it turns an infinity into NaN.
        cells = xp.zeros((x.shape[0], *(length + 1 for length in self.lengths), x.shape[1]), dtype)
        cells[(slice(None), *map(slice, self.lengths))] = xp.moveaxis(x, 1, -1)
        self._cells, self._rows = cells, cells.reshape(math.prod(cells.shape[:-1]), x.shape[1])

    def read(self, image: Array, positions: Sequence[Array]) -> Array:
        """Returns the cells at whole positions, given as one array for each axis. Those broadcast with `image`."""
        return self._gather(image, [self._index(position, axis) for axis, position in enumerate(positions)])

    def terms(self, image: Array, taps: Sequence[Sequence[Tap]]) -> Iterator[Array]:
        """Yields the cells times their weights, for each way to pick one tap on every axis."""
        indexed = [[(self._index(at, axis), weight) for at, weight in each] for axis, each in enumerate(taps)]
        for corner in itertools.product(*indexed):
            indices, weights = zip(*corner)
            term = self._gather(image, indices)
            term *= functools.reduce(operator.mul, weights)[..., None]
            yield term

    def blend(self, image: Array, taps: Sequence[Sequence[Tap]]) -> Array:
        return functools.reduce(operator.iadd, self.terms(image, taps))

    def add(self, image: Array, positions: Sequence[Array], values: Array) -> None:
        """Adds values to the cells that `read` returns. That spoils the zeros outside: only `planes` may follow."""
        rows = self._row(image, [self._index(position, axis) for axis, position in enumerate(positions)])
        channels = self._rows.shape[1]
        places = rows[..., None] * channels + self.xp.arange(channels)  # `at` is much quicker along one axis
        self.xp.add.at(self._rows.reshape(-1), places.ravel(), self.xp.broadcast_to(values, places.shape).ravel())

    def planes(self) -> Array:
        """Returns the batch as [N, C, *lengths] again."""
        return self.xp.moveaxis(self._cells[(slice(None), *map(slice, self.lengths))], -1, 1)

    def _index(self, position: Array, axis: int) -> Array:
        length = self.lengths[axis]
        return self.xp.where((position >= 0) & (position < length), position, length).astype(INT64)

    def _gather(self, image: Array, indices: Sequence[Array]) -> Array:
        return self.xp.take(self._rows, self._row(image, indices), axis=0)

    def _row(self, row: Array, indices: Sequence[Array]) -> Array:
        for length, index in zip(self.lengths, indices):
            row = row * (length + 1) + index
        return row
