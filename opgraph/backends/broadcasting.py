"""How a loop over an output walks the inputs that are broadcast to it."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def collapsed_axes(
    shape: Sequence[int], inputs: Sequence[Sequence[int]], wholes: Sequence[Sequence[int]] | None = None
) -> list[list[int]]:
    """For each axis, innermost first: its size, and then each input's stride. There is always at least one axis.

    Neighbouring axes that every input treats alike become one. If the inputs are boxes in larger tensors, `wholes`
    has the shapes of those; otherwise the first axis's strides are 0 or 1.
    """
    return merged_axes(shape, [broadcast_strides(x, len(shape), whole) for x, whole in zip(inputs, wholes or inputs)])


def broadcast_strides(shape: Sequence[int], rank: int = 0, whole: Sequence[int] = ()) -> list[int]:
    """The strides of a contiguous array, or of a box in one, with at least `rank` axes. They are 0 along axes of 1."""
    strides, step = [0] * max(rank, len(shape)), 1
    for axis in range(-1, -len(shape) - 1, -1):
        strides[axis] = step * (shape[axis] != 1)
        step *= (whole or shape)[axis]
    return strides


def merged_axes(shape: Sequence[int], strides: Collection[Sequence[int]]) -> list[list[int]]:
    """`collapsed_axes` for operands with any strides, which line up with the shape at its end."""
    axes: list[list[int]] = []
    for size, *steps in zip(reversed(shape), *map(reversed, strides)):
        if size == 1:
            continue
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        else:
            axes.append([size, *steps])
    return axes or [[1, *[0] * len(strides)]]
