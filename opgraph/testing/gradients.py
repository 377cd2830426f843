"""Holds a graph's gradients against finite differences."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.builder import Graph
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from opgraph.errors import GradientError, NoKernelError, OpGraphError, SpecError
from opgraph.testing.comparing import may_overflow, peak, typical
from opgraph.testing.derivative import Arrays, Derivative, weights_for
from opgraph.testing.yardstick import ordinary

_STEP_AND_TOLERANCE = {FLOAT64: (1e-6, 1e-5), FLOAT32: (2e-3, 2e-2)}
_LONGEST_STEP = 0.02  # unless rounding calls for more: even at large inputs, a function may turn within 1
_TIES_PROBED = 4
_Direction = Mapping[str, Any]  # for some inputs, how fast each element moves


class NoWideKernel(NoKernelError):
    """The graph runs on the CPU neither in float64 nor in float32."""


def gradient_fault(
    graph: Graph, feeds: Arrays, devices: Sequence[str] = ("cpu",), wrt: Sequence[str] | None = None, probes: int = 24
) -> str | None:
    """What is wrong with the gradients of the float outputs at these feeds, if anything.

    `wrt` names inputs and constants; by default, the float inputs. So many elements of each are probed.
    """
    names = [name for name, x in graph.inputs.items() if x.dtype in FLOATS] if wrt is None else wrt
    if not names or not any(y.dtype in FLOATS for y in graph.outputs.values()):
        return None
    return FiniteDifferences(graph, names, probes=probes).at(feeds, devices).fault()


@attrs.define(eq=False)
class FiniteDifferences:
    """A graph whose gradients are to be probed, in float64 if it runs in that, and otherwise in float32."""

    graph: Graph
    wrt: Sequence[str]
    probes: int = 24  # elements of each input
    tuned: bool = True
    tolerance: float = 0  # if it is more than the usual one
    at_kinks: bool = True  # whether the gradient is judged where the two sides have different slopes
    surrogate: Callable[[Arrays], Arrays] | None = None  # gives the outputs whose slopes count
    called: Callable[[str], str] = str  # how an answer speaks of an input
    _derivatives: dict[DType, Derivative] = attrs.Factory(dict)

    def at(self, feeds: Arrays, devices: Sequence[str]) -> Point:
        try:
            if self._derivative(FLOAT64).keeps_dtype:
                return Point(self, self._derivative(FLOAT64), feeds, devices)
        except (GradientError, SpecError):
            raise
        except OpGraphError:
            pass
        try:
            self._derivative(FLOAT32).outputs(feeds)
        except NoKernelError as error:
            raise NoWideKernel(str(error)) from error
        return Point(self, self._derivative(FLOAT32), feeds, devices)

    def _derivative(self, dtype: DType) -> Derivative:
        if dtype not in self._derivatives:
            self._derivatives[dtype] = Derivative(self.graph, self.wrt, dtype, self.tuned)
        return self._derivatives[dtype]


@attrs.frozen
class _Slopes:
    """What the two one-sided difference quotients allow. At a kink, anything between the two sides is right."""

    low: float
    high: float
    noise: float  # how much of them may be rounding, for outputs of size 1

    @property
    def steepness(self) -> float:
        return max(-self.low, self.high)


class Point:
    """The outputs and the gradients at one set of feeds."""

    def __init__(self, settings: FiniteDifferences, derivative: Derivative, feeds: Arrays, devices: Sequence[str]):
        self._settings, self.derivative, self.feeds = settings, derivative, derivative.fed(feeds)
        self._random = np.random.default_rng(0)
        self._forward = settings.surrogate or derivative.outputs
        self.outputs = derivative.outputs(self.feeds)
        self._base = settings.surrogate(self.feeds) if settings.surrogate else self.outputs
        for name, y in self.outputs.items():
            if self._base[name].shape != y.shape:
                raise SpecError(f"the surrogate gives the shape {self._base[name].shape}, not {y.shape}")
        self.weights = weights_for(self._base)
        self.gradients = {device: derivative.gradients(self.feeds, self.weights, device) for device in devices}
        values = (*self._base.values(), *self.outputs.values(), *self.feeds.values())
        self.is_singular = not all(np.isfinite(y).all() for y in values) or may_overflow(values)

    def fault(self) -> str | None:
        """What is wrong with the gradients, if anything."""
        called = self._settings.called
        for name in self.derivative.wrt:
            shape = self.feeds[name].shape
            for result in (result[name] for result in self.gradients.values() if result[name].shape != shape):
                return f"the gradient for {called(name)} has the shape {result.shape}, not {shape}"
            for index in self._random.permutation(math.prod(shape))[: self._settings.probes]:
                wrong = self._fault_of(name, index)
                if wrong and not self._is_right_off_ties(name, index):
                    place = ", ".join(map(str, np.unravel_index(index, shape)))
                    return f"the gradient for {called(name)}[{place}] is {wrong}"
        for size, direction in self._ties() if self._settings.at_kinks else ():
            if wrong := self._fault_along(direction, size):
                tied = f"the elements of {' and '.join(map(called, direction))} that tie at {'±' * bool(size)}{size:g}"
                return f"as {tied} move together, the slope by the gradient is {wrong}"
        return None

    def _fault_of(self, name: str, index: int) -> str | None:
        x = self.feeds[name]
        return self._fault_along({name: np.arange(x.size).reshape(x.shape) == index}, abs(float(x.flat[index])))

    def _ties(self) -> Iterator[tuple[float, _Direction]]:
        """Directions that keep a tie, along which its elements' shares of the gradient must add up."""
        inputs = {name: self.feeds[name] for name in self.derivative.wrt}
        sizes, counts = np.unique(np.abs(np.concatenate([x.ravel() for x in inputs.values()])), return_counts=True)
        tied = sizes[(counts > 1) & np.isfinite(sizes)].tolist()
        for size in tied if len(tied) <= _TIES_PROBED else (tied[0], *tied[1 - _TIES_PROBED :]):
            moves = {name: np.where(np.abs(x) == size, np.where(x < 0, -1, 1), 0) for name, x in inputs.items()}
            yield size, {name: move for name, move in moves.items() if move.any()}

    def _fault_along(self, direction: _Direction, size: float) -> str | None:
        """The end of a sentence about the slope in a direction, in which the elements that move are of this size."""
        relative = _STEP_AND_TOLERANCE[self._precision][0]
        step = min(relative * max(size, 1), _LONGEST_STEP + 200 * float(np.finfo(self._precision).eps) * size)
        if not math.isfinite(size) or (slopes := self._slopes(direction, step)) is None:
            return None
        for device, result in self.gradients.items():
            with np.errstate(all="ignore"):
                terms = np.concatenate([(result[x] * move)[move != 0].ravel() for x, move in direction.items()])
                said, shares = float(terms.sum()), float(np.abs(terms).sum()) * (terms.size > 1)
            if self._allows(slopes, said, shares) or (not math.isfinite(said) and self.is_singular):
                continue
            closer = self._slopes(direction, step / 4)
            if closer is None or self._allows(closer, said, shares) or not self._settle(slopes, closer, said):
                continue
            is_kink = slopes.high - slopes.low > 0.1 * slopes.steepness + 2 * self._slack(slopes, 0, *self._scales)
            if self._settings.at_kinks or not is_kink:
                found = f"{slopes.low:.6g} to {slopes.high:.6g}" if is_kink else f"{(slopes.low + slopes.high) / 2:.6g}"
                return f"{said:.6g} on {device}, but finite differences give {found}{', at a kink' * is_kink}"
        return None

    def _allows(self, slopes: _Slopes, said: float, shares: float) -> bool:
        """The scales are measured only if they are needed."""
        excess = max(slopes.low - said, said - slopes.high)
        return excess <= self._slack(slopes, shares, 0, 0) or excess <= self._slack(slopes, shares, *self._scales)

    def _slack(self, slopes: _Slopes, shares: float, of_gradients: float, of_outputs: float) -> float:
        tolerance = max(_STEP_AND_TOLERANCE[self._precision][1], self._settings.tolerance)
        size = max(min(abs(slopes.low), abs(slopes.high)), of_gradients, shares if math.isfinite(shares) else 0)
        return tolerance * size + slopes.noise * max(self._peak, of_outputs)

    def _settle(self, slopes: _Slopes, closer: _Slopes, said: float) -> bool:
        """Whether two steps tell of one slope. At a jump or a cusp, the shorter step finds a steeper one."""
        slack, closer_slack = (self._slack(each, 0, *self._scales) for each in (slopes, closer))
        steep = max(2 * slopes.steepness, abs(said)) if math.isfinite(said) else 1.2 * slopes.steepness
        overlap = max(closer.low - slopes.high, slopes.low - closer.high) <= slack + closer_slack
        return overlap and closer.steepness <= steep + closer_slack

    def _is_right_off_ties(self, name: str, index: int) -> bool:
        """Where several elements tie, a right gradient need not lie between one element's two slopes."""
        wrt, size = self.derivative.wrt, abs(self.feeds[name].flat[index])
        equals = sum(np.count_nonzero(abs(self.feeds[x]) == size) for x in wrt)
        if equals < 2 or not all(np.isfinite(result[name].flat[index]) for result in self.gradients.values()):
            return False
        reach = min(1e4 * _STEP_AND_TOLERANCE[self._precision][0], 0.1)
        apart = {x: self.feeds[x] + self._random.uniform(0, reach, self.feeds[x].shape) for x in wrt}
        try:
            nearby = Point(self._settings, self.derivative, self.feeds | apart, list(self.gradients))
        except OpGraphError:
            return False
        return nearby._fault_of(name, index) is None

    def _slopes(self, direction: _Direction, step: float) -> _Slopes | None:
        """None if either side has no slope. Each output that has a kink may take its slope from either side."""
        sides = []
        for signed in (-step, step):
            fed = self.derivative.fed(self.feeds | {x: self.feeds[x] + signed * move for x, move in direction.items()})
            try:
                moved = self._forward(fed)
            except OpGraphError:  # the edge of the operator's domain
                return None
            if any(moved[name].shape != y.shape for name, y in self._base.items()):
                return None
            with np.errstate(all="ignore"):
                changes = [((moved[y].astype(FLOAT64) - self._base[y]) * w)[w != 0] for y, w in self.weights.items()]
                sides.append(np.concatenate(changes) / signed)
        if not np.isfinite(sides).all():
            return None
        left, right = sides
        noise = 16 * float(np.finfo(self._precision).eps) / step
        is_kink = np.abs(left - right) > 0.1 * np.maximum(np.abs(left), np.abs(right)) + 4 * noise * self._peak
        smooth = float(left[~is_kink].sum()), float(right[~is_kink].sum())
        low, high = (float(pick(left, right)[is_kink].sum()) for pick in (np.minimum, np.maximum))
        return _Slopes(min(smooth) + low, max(smooth) + high, noise)

    @functools.cached_property
    def _peak(self) -> float:
        return max(map(peak, self._base.values()))

    @functools.cached_property
    def _precision(self) -> DType:
        """That in which the outputs are computed. A kernel may take float64, and work in float32."""
        is_coarse = self.derivative.dtype != FLOAT64 or (not self._feels(1e-10) and self._feels(3e-7))
        return FLOAT32 if is_coarse else FLOAT64

    def _feels(self, share: float) -> bool:
        """Whether any output changes when the inputs grow by about this share."""
        wrt, feeds = self.derivative.wrt, self.feeds
        grown = {x: feeds[x] * (1 + share * self._random.uniform(1, 2, feeds[x].shape)) for x in wrt}
        try:
            moved = self._forward(self.derivative.fed(feeds | grown))
        except OpGraphError:
            return True
        return not all(np.array_equal(moved[name], y, equal_nan=True) for name, y in self._base.items())

    @functools.cached_property
    def _scales(self) -> tuple[float, float]:
        """The usual sizes of the gradients and of the outputs, here and at ordinary inputs.

        They stand in for what cancels to nearly 0 here, so neither counts above 1: a deep net may blow up there.
        """
        gradients = [x for result in self.gradients.values() for x in result.values()]
        outputs: list[Any] = []
        for _ in range(4):
            with contextlib.suppress(OpGraphError):
                feeds = ordinary(self.feeds, self.derivative.wrt, self.derivative.wrt, self._random)
                outputs += (results := self.derivative.outputs(feeds)).values()
                gradients += self.derivative.gradients(feeds, weights_for(results)).values()
        return min(max(map(typical, gradients), default=0), 1), min(max(map(typical, outputs), default=0), 1)
