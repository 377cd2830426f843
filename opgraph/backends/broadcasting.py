"""How a loop over an output walks the inputs that are broadcast to it."""

from __future__ import annotations

from collections.abc import Sequence


def collapsed_axes(shape: Sequence[int], inputs: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each axis, innermost first: its size, and then each input's stride. The first axis's strides are 0 or 1.

    Neighbouring axes that every input treats alike become one. There is always at least one axis.
    """
    axes: list[list[int]] = []
    passed, previous = [1] * len(inputs), None
    for axis in range(-1, -len(shape) - 1, -1):
        if shape[axis] == 1:
            continue
        moving = [-axis <= len(given) and given[axis] != 1 for given in inputs]
        if moving == previous:
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *[stride * moves for stride, moves in zip(passed, moving)]])
        passed, previous = [stride * shape[axis] if moves else stride for stride, moves in zip(passed, moving)], moving
    return axes or [[1, *[0] * len(inputs)]]
