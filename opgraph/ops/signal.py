"""Fourier transforms, and the windows and filters that go with them.

A complex tensor has a last axis of size 2, for the real and the imaginary part. In a real one that axis has size 1.
"""

from __future__ import annotations

from typing import Any

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOAT32, FLOATS, INDICES, INT64, NUMBERS, DType
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match, replace_axis, require_rank, scalar_value, size_from_values
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    cut_or_padded_like,
    flat,
    size_as_float,
    sizes_at,
    sum_over,
    typed_like,
    zero_gradient,
)
from opgraph.ops.building_blocks.moving import gathered_back

__all__ = ["DFT", "STFT", "BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"]


@register_op("DFT")
class DFT(Primitive):
    """The Fourier transform along an axis, -2 by default, of x cut or padded with zeros to `dft_length`.

    With `onesided`, the signal is real and the spectrum has only its first `dft_length//2 + 1` bins.
    """

    inverse: Flag = False
    onesided: Flag = False

    dtypes = {"x": FLOATS, "dft_length": INDICES, "axis": (INT64,)}
    host_inputs = ("dft_length", "axis")

    def infer_shape(
        self, ctx: Context, x: Operand, dft_length: Operand | None = None, axis: Operand | None = None
    ) -> Shape:
        require_rank(ctx, x, 2, None)
        _require_parts(ctx, x)
        to_bins, from_bins = self.onesided and not self.inverse, self.onesided and self.inverse
        if to_bins:
            ctx.require(x.shape[-1] == 1, "a one-sided transform needs a real x, whose last size is 1")
        shape, given = (*x.shape[:-1], 1 if from_bins else 2), scalar_value(ctx, axis) if axis else -2
        length = _at_least(ctx, dft_length, 1) if dft_length else None
        if not isinstance(given, int):
            if dft_length is None and not self.onesided:
                return shape
            return (*(size_from_values(ctx, axis or x) for _ in shape[:-1]), shape[-1])
        chosen = ctx.axis(given, x)
        ctx.require(chosen < x.rank - 1, "axis cannot be the last, which holds the parts of complex numbers")
        if dft_length is None:
            length = 2 * (shape[chosen] - 1) if from_bins else shape[chosen]
            ctx.require(length >= 1, f"axis {chosen} of x is too short for a transform")
        elif length is None:
            return replace_axis(shape, chosen, size_from_values(ctx, dft_length, low=1))
        return replace_axis(shape, chosen, length // 2 + 1 if to_bins else length)

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, dft_length: Value | None, axis: Value | None) -> Value:
        axes = g.constant([-2]) if axis is None else flat(axis)
        length = sizes_at(y if self.inverse else x, axes) if dft_length is None else flat(_scalar(dft_length))
        back = apply("DFT", dy, _scalar(length), axis, inverse=not self.inverse)
        if self.inverse and self.onesided:  # a bin stands for its mirror image too, unless it is its own
            paired = apply("Pad", apply("Slice", back, [1], apply("Div", length + 1, 2), axes), [1, 0], None, axes)
            bins = apply("Slice", back, [0], apply("Div", length, 2) + 1, axes)
            back = cut_or_padded_like(bins, x) + cut_or_padded_like(paired, x)
        scale = size_as_float(length, dy)
        return cut_or_padded_like(back / scale if self.inverse else back * scale, x)  # for a real x, the real part


@register_op("STFT")
class STFT(Primitive):
    """The Fourier transform of each frame of a signal, times a window: [batch, frames, bins, 2].

    A frame is as long as `frame_length`, or the window, or else the whole signal. A real signal may have rank 2.
    """

    onesided: Flag = True

    dtypes = {"signal": FLOATS, "frame_step": INDICES, "window": "signal", "frame_length": INDICES}
    host_inputs = ("frame_step", "frame_length")

    def infer_shape(
        self,
        ctx: Context,
        signal: Operand,
        frame_step: Operand,
        window: Operand | None = None,
        frame_length: Operand | None = None,
    ) -> Shape:
        require_rank(ctx, signal, 2, 3)
        if signal.rank == 3:
            _require_parts(ctx, signal)
        batch, samples = signal.shape[:2]
        step = _at_least(ctx, frame_step, 1)
        length = _at_least(ctx, frame_length, 1) if frame_length else None if window else samples
        if window:
            require_rank(ctx, window, 1)
            why = f"window has {window.size} elements, so frame_length cannot be {length}"
            length = window.size if length is None else match(ctx, length, window.size, why)
        if length is None:
            unknown = frame_length or signal
            return (batch, size_from_values(ctx, unknown, 1, samples), size_from_values(ctx, unknown, 1, samples), 2)
        ctx.require((length >= 1) & (length <= samples), f"signal has {samples} samples, and a frame needs {length}")
        frames = size_from_values(ctx, frame_step, 1, samples) if step is None else (samples - length) // step + 1
        return (batch, frames, length // 2 + 1 if self.onesided else length, 2)

    @at_full_precision
    def grad(
        self, g: Graph, dy: Value, y: Value, signal: Value, frame_step: Value, window: Any, frame_length: Any
    ) -> tuple[Value | None, ...]:
        with_parts = apply("Slice", apply("Concat", apply("Shape", signal), [1], axis=0), [0], [3])
        samples = apply("Reshape", signal, with_parts, allowzero=True)
        if window is not None:
            length = apply("Size", window)
        else:
            length = sizes_at(signal, 1) if frame_length is None else _scalar(frame_length)
        starts = apply("Range", 0, sizes_at(y, 1), 1) * _scalar(frame_step)
        places = apply("Unsqueeze", starts, [1]) + apply("Range", 0, length, 1)
        frames = apply("Gather", samples, places, axis=1)
        back = apply("DFT", dy, length, inverse=True) * size_as_float(length, dy)
        d_frames, d_window = cut_or_padded_like(back, frames), None
        if window is not None:
            d_window = sum_over(d_frames * frames, [0, 1, 3], keepdims=False)
            d_frames *= apply("Unsqueeze", window, [1])
        return typed_like(gathered_back(d_frames, samples, places, -2), signal), None, d_window


class _Table(Primitive):
    """Made from a few numbers, in the dtype that an attribute names."""

    output_datatype: DTypeAttribute = FLOAT32

    def infer_type(self, ctx: Context, *inputs: Operand) -> DType:
        dtype: DType = self.output_datatype
        ctx.require(dtype in NUMBERS, f"output_datatype must be a float or an integer, not {dtype}")
        return dtype


class CosineWindow(_Table):
    """A `periodic` window is the symmetric one that is longer by 1, without its last element."""

    periodic: Flag = True

    dtypes = {"size": INDICES}
    host_inputs = ("size",)

    def weights(self) -> tuple[float, ...]:
        """Of cos(0), cos(t), cos(2*t) and so on, for t from 0 to 2*pi."""
        raise NotImplementedError

    def infer_shape(self, ctx: Context, size: Operand) -> Shape:
        length = _at_least(ctx, size, 0)
        return (size_from_values(ctx, size) if length is None else length,)


@register_op("HannWindow")
class HannWindow(CosineWindow):
    """One period of a raised cosine, which is 0 at the ends."""

    def weights(self) -> tuple[float, ...]:
        return (0.5, -0.5)


@register_op("HammingWindow")
class HammingWindow(CosineWindow):
    """alpha - beta*cos(t), over one period."""

    alpha: float = 0.54
    beta: float = 0.46

    def weights(self) -> tuple[float, ...]:
        return (self.alpha, -self.beta)


@register_op("BlackmanWindow")
class BlackmanWindow(CosineWindow):
    """A window of two cosines, with lower side lobes than Hann's."""

    def weights(self) -> tuple[float, ...]:
        return (0.42, -0.5, 0.08)


@register_op("MelWeightMatrix")
class MelWeightMatrix(_Table):
    """Triangular filters as columns, evenly spaced on the mel scale, with a row for each bin of a one-sided DFT."""

    dtypes = {
        "num_mel_bins": INDICES,
        "dft_length": INDICES,
        "sample_rate": INDICES,
        "lower_edge_hertz": FLOATS,
        "upper_edge_hertz": FLOATS,
    }
    host_inputs = tuple(dtypes)
    grad = zero_gradient  # the edges are rounded to bins

    def infer_shape(
        self,
        ctx: Context,
        num_mel_bins: Operand,
        dft_length: Operand,
        sample_rate: Operand,
        lower_edge_hertz: Operand,
        upper_edge_hertz: Operand,
    ) -> Shape:
        filters, length = _at_least(ctx, num_mel_bins, 0), _at_least(ctx, dft_length, 0)
        _at_least(ctx, sample_rate, 1)
        low, high = scalar_value(ctx, lower_edge_hertz), scalar_value(ctx, upper_edge_hertz)
        if isinstance(low, float) and isinstance(high, float):
            ctx.require(0 <= low <= high < float("inf"), f"the edges must rise from 0 or more, not be {low} and {high}")
        return (
            size_from_values(ctx, dft_length, low=1) if length is None else length // 2 + 1,
            size_from_values(ctx, num_mel_bins) if filters is None else filters,
        )


def _scalar(x: Value) -> Value:
    return apply("Cast", apply("Gather", flat(x), 0), to=INT64)


def _require_parts(ctx: Context, x: Operand) -> None:
    parts = x.shape[-1]
    ctx.require((parts >= 1) & (parts <= 2), f"the last size of {x.name} must be 1 (real) or 2 (complex), not {parts}")


def _at_least(ctx: Context, scalar: Operand, low: int) -> Size | None:
    value: Size | None = scalar_value(ctx, scalar)
    if value is not None:
        ctx.require(value >= low, f"{scalar.name} must be at least {low}, not {value}")
    return value
