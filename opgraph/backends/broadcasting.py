"""How a loop over an output walks the inputs that are broadcast to it."""

from __future__ import annotations

import math
from collections.abc import Sequence


def collapsed_axes(
    shape: Sequence[int], inputs: Sequence[Sequence[int]], wholes: Sequence[Sequence[int]] | None = None
) -> list[list[int]]:
    """For each axis, innermost first: its size, and then each input's stride. There is always at least one axis.

    Neighbouring axes that every input treats alike become one. If the inputs are boxes in larger tensors, `wholes`
    has the shapes of those; otherwise the first axis's strides are 0 or 1.
    """
    axes: list[list[int]] = []
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] == 1:
            continue
        strides = [
            math.prod(whole[len(whole) + axis + 1 :]) if -axis <= len(given) and given[axis] != 1 else 0
            for given, whole in zip(inputs, wholes or inputs)
        ]
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *strides])
    return axes or [[1, *[0] * len(inputs)]]
