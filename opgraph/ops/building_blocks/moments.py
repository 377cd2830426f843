"""The mean and variance behind a normalization, as nodes, and the way back through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from opgraph.builder import Value
from opgraph.ops.building_blocks.basics import all_but_channels, apply, count_per, reshape_like, sum_over

Axes: TypeAlias = Sequence[int] | Value


def mean_over(x: Value, axes: Axes) -> Value:
    """With the axes kept. No axes mean no mean."""
    return apply("ReduceMean", x, axes, noop_with_empty_axes=True)


class Standardized:
    """`value` is x less its mean over the axes, times `inverse`, which is 1 / sqrt(variance + epsilon)."""

    def __init__(self, x: Value, axes: Axes, epsilon: float) -> None:
        self._axes, self._centered = axes, x - mean_over(x, axes)
        self.inverse = 1 / apply("Sqrt", mean_over(self._centered * self._centered, axes) + epsilon)
        self.value = self._centered * self.inverse

    def back(self, dvalue: Value) -> Value:
        """The gradient for x, from that of `value`."""
        along = mean_over(dvalue * self.value, self._axes)
        return self.inverse * (dvalue - mean_over(dvalue, self._axes) - self.value * along)

    def back_from_mean(self, dmean: Value) -> Value:
        return dmean / count_per(self._centered, self.inverse)

    def back_from_variance(self, dvariance: Value) -> Value:
        return self._centered * self.back_from_mean(2 * dvariance)


def by_channel(vector: Value, x: Value) -> Value:
    """The vector in a shape that broadcasts along axis 1 of x."""
    ones = apply("Expand", vector.graph.constant(1), apply("Shape", apply("Shape", x, start=2)))
    return apply("Reshape", vector, apply("Concat", apply("Shape", vector), ones, axis=0), allowzero=True)


def scale_and_bias_grad(dy: Value, scaled: Value, scale: Value) -> tuple[Value, Value]:
    """For y = scaled * scale + bias, by channel."""
    axes = all_but_channels(dy)
    return reshape_like(sum_over(dy * scaled, axes), scale), reshape_like(sum_over(dy, axes), scale)
