"""Sliding windows along one axis: the geometry that pooling and convolution share, in rules and in kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from opgraph import dims
from opgraph.errors import InferenceError, TooLongError
from opgraph.infer.context import Context
from opgraph.infer.primitive import Primitive

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

# Dilated windows that start in the padding are checked one by one, which for a symbolic size takes a requirement each.
_MOST_IN_PADDING, _MOST_IN_PADDING_OF_FORMULA = 4096, 64


@attrs.frozen(eq=False)
class Window:
    """Window `o`, of `count`, reads positions `o*stride - before + j*dilation` for j in range(kernel).

    The sizes are formulas in a rule and ints in a kernel. With ceil mode, the last window may overhang `after`.
    """

    length: Any
    kernel: Any
    stride: int
    dilation: int
    before: Any
    after: Any
    count: Any

    @property
    def span(self) -> Any:
        return self.dilation * (self.kernel - 1) + 1

    @classmethod
    def padded(cls, length: Any, kernel: Any, stride: int, dilation: int, before: int, after: int, ceil: int) -> Window:
        room = length + before + after - dilation * (kernel - 1) - 1
        count = room // stride + 1
        if ceil:  # but no window starts in the far padding
            count = dims.ceil_div(room, stride) + 1
            count = dims.maximum(count - 1, dims.minimum(count, dims.ceil_div(length + before, stride)))
        return cls(length, kernel, stride, dilation, before, after, count)

    @classmethod
    def same(cls, length: Any, kernel: Any, stride: int, dilation: int = 1, extra_first: bool = False) -> Window:
        count = dims.ceil_div(length, stride)
        total = dims.maximum((count - 1) * stride + dilation * (kernel - 1) + 1 - length, 0)
        before = (total + extra_first) // 2
        return cls(length, kernel, stride, dilation, before, total - before, count)

    def reach(self, tap: int) -> tuple[slice, slice]:
        """The windows in which this tap lands on a real cell, and the cells that it lands on."""
        offset = tap * self.dilation - self.before
        first = max(-(offset // self.stride), 0)
        stop = max(min((self.length - 1 - offset) // self.stride + 1, self.count), first)
        start = first * self.stride + offset
        return slice(first, stop), slice(start, start + (stop - first) * self.stride, self.stride)


def window_counts(ctx: Context, windows: Sequence[Window], name: str) -> tuple[dims.Size, ...]:
    """The spatial sizes of the output, given that each axis holds at least one window."""
    for axis, window in enumerate(windows, 2):
        ctx.require(window.count >= 1, f"axis {axis} of {name} must hold a window that spans {window.span}")
    return tuple(window.count for window in windows)


def require_real_cells(ctx: Context, windows: Sequence[Window], name: str) -> None:
    """Pooling needs a real cell in every window. Padding can fill one, and dilation can step over a short axis."""
    for axis, w in enumerate(windows, 2):
        ctx.require(w.length >= 1, f"axis {axis} of {name} is pooled, so it cannot be empty")
        why = f"a window on axis {axis} of {name} must hold a real cell, not padding alone"
        if isinstance(w.before, int) and w.before:
            ctx.require(w.before < w.span, why)
            starts = range(-w.before, 0, w.stride)[: w.dilation]  # in the padding; later ones repeat their offsets
            if len(starts) > _MOST_IN_PADDING:
                ctx.fail(f"more than {_MOST_IN_PADDING} dilated windows start in the padding of axis {axis} of {name}")
            if len(starts) > _MOST_IN_PADDING_OF_FORMULA and not isinstance(w.length, int):
                raise TooLongError(why)
            for index, start in enumerate(starts):
                ctx.require((w.count <= index) | (start % w.dilation < w.length), why)
        if isinstance(w.after, int) and w.after >= w.span:
            ctx.require((w.count - 1) * w.stride - w.before < w.length, why)


class OnnxWindowed(Primitive):
    """The attributes that ONNX's convolutions and pools share."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Sequence[int] | None = None
    pads: Sequence[int] | None = None
    strides: Sequence[int] | None = None

    def __attrs_post_init__(self) -> None:
        for name, least in (("dilations", 1), ("strides", 1), ("pads", 0), ("kernel_shape", 1)):
            if min(getattr(self, name, None) or [least]) < least:
                raise InferenceError(f"{name} must be at least {least}, not {getattr(self, name)}")

    def per_axis(self, name: str, count: int, default: int) -> Sequence[int]:
        values: Sequence[int] = getattr(self, name) or (default,) * count
        if len(values) != count:
            raise InferenceError(f"{name} must have {count} entries for these inputs, not {len(values)}")
        return values

    def windows(self, lengths: Sequence[Any], kernel: Sequence[Any]) -> list[Window]:
        rank = len(lengths)
        if len(kernel) != rank:
            raise InferenceError(f"the kernel has {len(kernel)} spatial axes and the input has {rank}; they must match")
        axes = zip(lengths, kernel, self.per_axis("strides", rank, 1), self.per_axis("dilations", rank, 1))
        if self.auto_pad.startswith("SAME"):
            return [Window.same(*axis, extra_first=self.auto_pad == "SAME_LOWER") for axis in axes]
        explicit = self.auto_pad == "NOTSET"
        ceil = getattr(self, "ceil_mode", False)  # pools have one; with VALID too, as in onnxruntime
        pads = self.per_axis("pads", 2 * rank, 0) if explicit else (0,) * (2 * rank)
        return [Window.padded(*axis, pads[i], pads[rank + i], ceil) for i, axis in enumerate(axes)]
