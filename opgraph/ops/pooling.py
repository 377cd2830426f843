"""Pooling over sliding windows: MindSpore's operators for NCHW, and ONNX's for any rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, INDICES, INT64, NUMBERS, DType
from opgraph.errors import InferenceError
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.attributes import Converter, converter_for
from opgraph.infer.rules import require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.infer.windows import AutoPad, OnnxWindowed, Window, require_real_cells, window_counts
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, cut_or_padded_like, recast, sizes_at, where
from opgraph.ops.building_blocks.moving import added_back
from opgraph.ops.building_blocks.windows import added_in_planes, at_winners, shared_out, signed_power

__all__ = [
    "AveragePool",
    "AveragePoolGrad",
    "AvgPool",
    "AvgPoolGrad",
    "LpPool",
    "MaxPool",
    "MaxPoolGrad",
    "MaxPoolGradWithArgmaxV2",
    "MaxPoolND",
    "MaxPoolWithArgmaxV2",
]


def _pair(value: Any) -> tuple[int, int]:
    match converter_for(int | Sequence[int]).convert(value):
        case int(both):
            return both, both
        case (h, w) | (1, 1, h, w):
            return h, w
    raise ValueError


# Always a pair once the operator is made.
Pair: TypeAlias = Annotated[Any, Converter("an int, a pair (h, w), or (1, 1, h, w)", _pair)]


def pooled_shape(ctx: Context, op: Any, x: Operand, real_cells: bool = True) -> Shape:
    windows = op.windows(x.shape[2:])
    counts = window_counts(ctx, windows, x.name)
    if real_cells:
        require_real_cells(ctx, windows, x.name)
    return (*x.shape[:2], *counts)


class _Pool2d(Primitive):
    def __attrs_post_init__(self) -> None:
        for name, least in (("kernel_size", 1), ("strides", 1), ("dilation", 1), ("pads", 0)):
            if (value := getattr(self, name, None)) is not None and min(value) < least:
                raise InferenceError(f"{name} must be at least {least}, not {value}")

    def pooled(self, ctx: Context, x: Operand, *alike: Operand) -> Shape:
        """The pooled shape of x, which the other operands must have."""
        require_rank(ctx, x, 4)
        shape = pooled_shape(ctx, self, x)
        for other in alike:
            require_shape(ctx, other, shape, "pooled shape")
        return shape


class _ModePool(_Pool2d):
    kernel_size: Pair = (1, 1)
    strides: Pair = (1, 1)
    pad_mode: Annotated[str, converter_for(Literal["valid", "same"])] = "valid"
    data_format: Literal["NCHW"] = "NCHW"

    def windows(self, lengths: Sequence[Any]) -> list[Window]:
        axes = zip(lengths, self.kernel_size, self.strides)
        return [
            Window.same(*axis) if self.pad_mode == "same" else Window.padded(*axis, 1, 0, 0, False) for axis in axes
        ]


class _Forward(_ModePool):
    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        return self.pooled(ctx, x)


class _Gradient(_ModePool):
    dtypes = {"x": FLOATS, "y": "x", "dy": "x"}

    def infer_shape(self, ctx: Context, x: Operand, y: Operand, dy: Operand) -> Shape:
        self.pooled(ctx, x, y, dy)
        return x.shape


@register_op("MaxPool")
class MaxPool(_Forward):
    """The largest cell of each window of an NCHW tensor. NaN beats any number, and padding never wins."""

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        return recast(self, MaxPoolGrad)(x, y, dy)


@register_op("AvgPool")
class AvgPool(_Forward):
    """The mean of the real cells of each window of an NCHW tensor."""

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        return recast(self, AvgPoolGrad)(x, y, dy)


@register_op("MaxPoolGrad")
class MaxPoolGrad(_Gradient):
    """The gradient of MaxPool: each dy is added at its window's winner, which is found again from x."""

    def expand(self, g: Graph, x: Value, y: Value, dy: Value) -> Value:
        return added_back(dy, x, self._winners(x))

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, y: Value, dy: Value) -> Any:
        return None, None, at_winners(ddx, self._winners(x), first_axis=0)

    def _winners(self, x: Value) -> Any:
        auto_pad: AutoPad = "SAME_UPPER" if self.pad_mode == "same" else "VALID"
        return MaxPoolND(kernel_shape=self.kernel_size, strides=self.strides, auto_pad=auto_pad)(x, outputs=2)[1]


@register_op("AvgPoolGrad")
class AvgPoolGrad(_Gradient):
    """The gradient of AvgPool: each dy is shared among its window's real cells."""

    def expand(self, g: Graph, x: Value, y: Value, dy: Value) -> Value:
        return shared_out(dy, self.windows(x.shape[2:]), with_padding=False)

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, y: Value, dy: Value) -> Any:
        return None, None, recast(self, AvgPool)(ddx)


class _ArgmaxPool(_Pool2d):
    kernel_size: Pair
    strides: Pair | None = None
    pads: Pair = (0, 0)
    dilation: Pair = (1, 1)
    ceil_mode: bool = False
    argmax_type: DTypeAttribute = INT64

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if any(pad > kernel // 2 for pad, kernel in zip(self.pads, self.kernel_size)):
            raise InferenceError(f"pads {self.pads} must be at most half of kernel_size {self.kernel_size}")
        if self.argmax_type not in INDICES:
            raise InferenceError(f"argmax_type must be int32 or int64, not {self.argmax_type}")

    def windows(self, lengths: Sequence[Any]) -> list[Window]:
        axes = zip(lengths, self.kernel_size, self.strides or self.kernel_size, self.dilation)
        return [Window.padded(*axis, pad, pad, self.ceil_mode) for axis, pad in zip(axes, self.pads)]


@register_op("MaxPoolWithArgmaxV2")
class MaxPoolWithArgmaxV2(_ArgmaxPool):
    """The largest cell of each window, and its position h*W + w. Ties go to the earliest cell; NaNs, to the last."""

    dtypes = {"x": NUMBERS}

    def infer_shape(self, ctx: Context, x: Operand) -> tuple[Shape, Shape]:
        shape = self.pooled(ctx, x)
        if self.argmax_type != INT64:
            ctx.require(x.shape[2] * x.shape[3] <= 2**31, "an int32 argmax must reach every cell of a plane")
        return shape, shape

    def infer_type(self, ctx: Context, x: Operand) -> tuple[DType, DType]:
        return x.dtype, self.argmax_type

    def expand(self, g: Graph, x: Value) -> tuple[Value, Value]:
        steps = {"strides": self.strides or self.kernel_size, "dilations": self.dilation}
        pool = MaxPoolND(kernel_shape=self.kernel_size, pads=self.pads * 2, ceil_mode=self.ceil_mode, **steps)
        y, indices = pool(x, outputs=2)
        return y, apply("Cast", apply("Mod", indices, sizes_at(x, 2) * sizes_at(x, 3)), to=self.argmax_type)

    def grad(self, g: Graph, dy: tuple[Value, None], y: tuple[Value, Value], x: Value) -> Any:
        return recast(self, MaxPoolGradWithArgmaxV2)(x, dy[0], y[1])


@register_op("MaxPoolGradWithArgmaxV2")
class MaxPoolGradWithArgmaxV2(_ArgmaxPool):
    """The gradient of MaxPoolWithArgmaxV2: each dy is added at its argmax, wherever in the plane that lies."""

    dtypes = {"x": NUMBERS, "dy": "x", "argmax": INDICES}

    def infer_shape(self, ctx: Context, x: Operand, dy: Operand, argmax: Operand) -> Shape:
        self.pooled(ctx, x, dy, argmax)
        return x.shape

    def expand(self, g: Graph, x: Value, dy: Value, argmax: Value) -> Value:
        return added_in_planes(x, argmax, dy)

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, dy: Value, argmax: Value) -> Any:
        return None, at_winners(ddx, argmax, first_axis=2)


class _OnnxPool(OnnxWindowed):
    kernel_shape: Sequence[int]
    ceil_mode: Flag = False

    dtypes: ClassVar[DTypeTable] = {"x": FLOATS}

    def windows(self, lengths: Sequence[Any], kernel: Sequence[Any] = ()) -> list[Window]:
        return super().windows(lengths, self.kernel_shape)

    def pooled(self, ctx: Context, x: Operand, real_cells: bool) -> Shape:
        require_rank(ctx, x, len(self.kernel_shape) + 2)
        return pooled_shape(ctx, self, x, real_cells)

    @property
    def mode_attributes(self) -> dict[str, Any] | None:
        """The attributes that give MaxPool and AvgPool these windows, if there are any."""
        is_unpadded = self.auto_pad == "VALID" or (self.auto_pad == "NOTSET" and not any(self.pads or ()))
        is_valid = is_unpadded and not self.ceil_mode
        is_dilated = max(self.dilations or [1]) > 1
        if len(self.kernel_shape) != 2 or is_dilated or not (is_valid or self.auto_pad == "SAME_UPPER"):
            return None
        pad_mode = "valid" if is_valid else "same"
        return {"kernel_size": self.kernel_shape, "strides": self.strides or 1, "pad_mode": pad_mode}


@register_op("MaxPoolND")
class MaxPoolND(_OnnxPool):
    """ONNX's MaxPool. The optional second output counts each winner's position through the whole of x."""

    storage_order: Flag = False  # count the spatial axes in column-major order

    dtypes = {"x": NUMBERS}
    optional_outputs = 1

    def infer_shape(self, ctx: Context, x: Operand) -> tuple[Shape, Shape]:
        shape = self.pooled(ctx, x, real_cells=True)
        return shape, shape

    def infer_type(self, ctx: Context, x: Operand) -> tuple[DType, DType]:
        return x.dtype, INT64

    def grad(self, g: Graph, dy: tuple[Value, ...], y: tuple[Value, ...], x: Value) -> Any:
        if len(y) > 1 and not self.storage_order:
            return added_back(dy[0], x, y[1])
        if attributes := self.mode_attributes:
            return MaxPoolGrad(**attributes)(x, y[0], dy[0])
        if pool := self._with_argmax():
            return pool.grad(g, (dy[0], None), pool(x), x)
        _, indices = recast(self, MaxPoolND, storage_order=False)(x, outputs=2)
        return added_back(dy[0], x, indices)

    def _with_argmax(self) -> MaxPoolWithArgmaxV2 | None:
        kernel, pads = self.kernel_shape, self.pads or (0,) * 4
        if self.auto_pad != "NOTSET" or len(kernel) != 2 or pads[:2] != pads[2:]:
            return None
        if any(pad > size // 2 for pad, size in zip(pads, kernel)):
            return None
        strides, dilation = self.strides or 1, self.dilations or 1
        return MaxPoolWithArgmaxV2(
            kernel_size=kernel, strides=strides, pads=pads[:2], dilation=dilation, ceil_mode=bool(self.ceil_mode)
        )


@register_op("AveragePool")
class AveragePool(_OnnxPool):
    """The mean of each window: of its real cells, or with `count_include_pad` of its padding too."""

    count_include_pad: Flag = False

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        shape = self.pooled(ctx, x, real_cells=not self.count_include_pad)
        # PyTorch and onnxruntime leave a last window's overhang out of the divisor, and ONNX's evaluator counts it.
        # Exported models mean the former. None is dilated, so for a dilated window there is no telling.
        if self.count_include_pad and self.ceil_mode:
            for w in (w for w in self.windows(x.shape[2:]) if w.dilation > 1):
                fits = (w.count - 1) * w.stride + w.span <= w.before + w.length + w.after
                ctx.require(
                    fits, "with count_include_pad, the divisor of a dilated window past the padding is undefined"
                )
        return shape

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        attributes = self.mode_attributes
        if attributes and not (self.count_include_pad and attributes["pad_mode"] == "same"):
            return AvgPoolGrad(**attributes)(x, y, dy)
        return recast(self, AveragePoolGrad)(x, y, dy)


@register_op("AveragePoolGrad")
class AveragePoolGrad(_OnnxPool):
    """The gradient of AveragePool: each dy is shared among its window's cells. Of x and y it uses only the shapes."""

    count_include_pad: Flag = False

    dtypes = _Gradient.dtypes

    def infer_shape(self, ctx: Context, x: Operand, y: Operand, dy: Operand) -> Shape:
        shape = recast(self, AveragePool).infer_shape(ctx, x)
        require_shape(ctx, y, shape, "pooled shape")
        require_shape(ctx, dy, shape, "pooled shape")
        return x.shape

    def expand(self, g: Graph, x: Value, y: Value, dy: Value) -> Value:
        return shared_out(dy, self.windows(x.shape[2:]), bool(self.count_include_pad))

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, y: Value, dy: Value) -> Any:
        return None, None, recast(self, AveragePool)(ddx)


@register_op("LpPool")
class LpPool(_OnnxPool):
    """The p-norm of each window."""

    p: int = 2

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.require(self.p >= 1, f"p must be at least 1, not {self.p}")
        return self.pooled(ctx, x, real_cells=False)

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        is_zero = y == 0
        slope = where(is_zero, 0, dy / where(is_zero, 1, y) ** (self.p - 1))
        return signed_power(x, self.p - 1) * self._added_to_windows(slope, x)

    def _added_to_windows(self, dy: Value, x: Value) -> Any:
        """The gradient of each window's sum, which is its mean times its cells as long as no window overhangs."""
        mean = recast(self, AveragePool, count_include_pad=True, ceil_mode=False)
        rank, dy = len(self.kernel_shape), dy * math.prod(self.kernel_shape)
        if not self.ceil_mode or self.auto_pad.startswith("SAME"):
            return mean.grad(x.graph, dy, dy, x)
        overhang = [stride - 1 for stride in self.per_axis("strides", rank, 1)]
        longer = apply("Pad", x, [0] * (rank + 4) + overhang)
        dy = cut_or_padded_like(dy, mean(longer))
        return cut_or_padded_like(mean.grad(x.graph, dy, dy, longer), x)
