"""How far rounding may move the results of one problem.

An element may be off by the tolerance times its own size, plus the tolerance times the scale of its tensor, plus as
much as it moves when the inputs move by the tolerance. So a result that is all tiny must still be right, and a sum
that cancels need not be.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import FLOAT16, FLOATS
from opgraph.errors import OpGraphError
from opgraph.testing.comparing import first_disagreement, float_range, may_overflow, peak, tolerance_of, typical

_Feeds = Mapping[str, HostArray]
_MEASUREMENTS = 8  # at most, and only while they do not explain a difference
_SHORTER = 64  # a result that moves about as far on a step so many times shorter has jumped


def ordinary(feeds: _Feeds, data: Collection[str], free: Collection[str], rng: np.random.Generator) -> _Feeds:
    """The feeds with `data` drawn anew near 1, or near its own size if that is less and is not `free` to change.

    The results there show the size of the terms that cancel where a result is near 0, as in the tail of GELU.
    """
    signs = [1] if rng.random() < 0.5 else [-1, 1]  # some operators take no negative input

    def drawn(name: str) -> HostArray:
        array = feeds[name]
        size = 1 if name in free else min(peak(array), 1) or 1
        return np.asarray(size * rng.uniform(0.5, 2, array.shape) * rng.choice(signs, array.shape))

    return {**feeds, **{name: drawn(name) for name in data}}


class Yardstick:
    """Compares results for one set of feeds. `run` computes them in a wide dtype, and is called only if needed.

    `data` names the float feeds that may be moved, and `free` those of them that were drawn with no range. A result
    that jumps right at the feeds must still be matched, as where an input equals a threshold, unless `allow_jumps`.
    """

    def __init__(
        self,
        run: Callable[[_Feeds], Sequence[HostArray]],
        feeds: _Feeds,
        data: Collection[str],
        free: Collection[str],
        tolerance: float | None = None,
        slack: float = 1,
        allow_jumps: bool = False,
    ) -> None:
        self._run, self._feeds, self._free = run, feeds, free
        self._data = sorted(name for name in data if feeds[name].dtype in FLOATS)
        self._tolerance, self._slack, self._allow_jumps = tolerance, slack, allow_jumps
        self._rng = np.random.default_rng(0)
        self._measurements = 0
        self._results: Sequence[HostArray] = ()
        self._scales: dict[int, float] = {}  # by output
        self._movements: dict[int, Any] = {}

    @functools.cached_property
    def may_overflow(self) -> bool:
        """Whether the feeds are so large that no two ways of computing need agree."""
        return may_overflow(self._feeds.values())

    def difference(self, index: int, actual: HostArray, expected: HostArray, rounding: Any = 0) -> str | None:
        """Where the two differ for the output of this index, if they do. `expected` may be off by `rounding`."""
        agree = actual == expected
        if actual.dtype not in FLOATS or agree.all():
            return first_disagreement(actual, expected, agree)
        dtypes = (actual.dtype, *(self._feeds[name].dtype for name in self._data))
        tolerance = self._slack * max(tolerance_of(dtype, self._tolerance) for dtype in dtypes)
        error, size = _error(actual, expected), np.nan_to_num(np.abs(expected.astype(float)), posinf=0)
        floor = float_range(actual.dtype)[0] * (tolerance if actual.dtype == FLOAT16 else 1)  # others may flush to 0
        scale = typical(expected)
        while True:
            movement = self._movements.get(index, 0)
            with np.errstate(over="ignore"):
                allowed = tolerance * size + tolerance * max(scale, self._scales.get(index, 0)) + floor + rounding
                agree = np.isfinite(error) & (error <= allowed + (movement if np.shape(movement) == size.shape else 0))
            if agree.all() or self.may_overflow:
                return None
            if self._measurements == _MEASUREMENTS:
                return first_disagreement(actual, expected, agree)
            self._measurements += 1
            with np.errstate(all="ignore"):
                with contextlib.suppress(OpGraphError):  # the moved feeds may be outside the operator's domain
                    self._measure_movements()
                with contextlib.suppress(OpGraphError):
                    self._measure_scales()

    def _measure_scales(self) -> None:
        for index, result in enumerate(self._run(ordinary(self._feeds, self._data, self._free, self._rng))):
            self._scales[index] = max(self._scales.get(index, 0), typical(result))

    def _measure_movements(self) -> None:
        self._results = self._results or self._run(self._feeds)
        steps = {}
        for name in self._data:
            feed = self._feeds[name]
            step = self._slack * min(tolerance_of(feed.dtype), tolerance_of(feed.dtype, self._tolerance))
            steps[name] = step * self._rng.choice([-1, 1], feed.shape) * self._rng.uniform(0.5, 1, feed.shape)
        far = self._movements_for(steps, 1)
        near = {} if self._allow_jumps else self._movements_for(steps, 1 / _SHORTER)
        for index, movement in far.items():
            steady = np.where(near.get(index, 0) > movement / 2, 0, movement)
            self._movements[index] = np.maximum(self._movements.get(index, 0), steady)

    def _movements_for(self, steps: _Feeds, reach: float) -> dict[int, HostArray]:
        moved = {name: np.asarray(self._feeds[name].astype(float) * (1 + reach * step)) for name, step in steps.items()}
        return {
            index: np.nan_to_num(np.abs(after.astype(float) - before.astype(float)), posinf=0)
            for index, (before, after) in enumerate(zip(self._results, self._run({**self._feeds, **moved})))
            if before.shape == after.shape
        }


def _error(actual: HostArray, expected: HostArray) -> Any:
    """The distance between elements. It is 0 between two NaNs, and an infinity lies just past the largest number."""
    largest = float_range(actual.dtype)[1]
    with np.errstate(all="ignore"):
        one, two = (np.clip(array.astype(float), -largest, largest) for array in (actual, expected))
        return np.where(np.isnan(one) & np.isnan(two), 0, np.abs(one - two))
