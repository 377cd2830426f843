"""Operators in a user's style, for the mutation benchmark. Each kernel is named after its operator."""

import numpy as np

import opgraph as og
from opgraph import ops

WIDE = ["float32", "float64"]


class Norm(og.Primitive):
    axis: int = -1
    dtypes = {"x": og.dtypes.FLOATS}

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        return x.shape[:axis] + x.shape[axis + 1 :]

    def grad(self, g, dy, y, x):
        return x * ops.Unsqueeze()(ops.Where()(y > 0, dy / y, 0.0), [self.axis])


def norm(xp, op, x):
    wide = x.astype("float64")
    return xp.sqrt((wide * wide).sum(axis=op.axis)).astype(x.dtype)


class Peak(og.Primitive):
    axis: int = -1
    keepdims: bool = False

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 1, "the axis cannot be empty")
        return x.shape[:axis] + ((1,) if self.keepdims else ()) + x.shape[axis + 1 :]

    def grad(self, g, dy, y, x):
        if not self.keepdims:
            dy, y = ops.Unsqueeze()(dy, [self.axis]), ops.Unsqueeze()(y, [self.axis])
        wins = ops.CastLike()(ops.Equal()(x, y), x)
        return dy * wins / ops.ReduceSum()(wins, [self.axis])


def peak(xp, op, x):
    return x.max(axis=op.axis, keepdims=op.keepdims)


class Hypot(og.Primitive):
    dtypes = {"a": og.dtypes.FLOATS, "b": "a"}

    def infer_shape(self, ctx, a, b):
        return ctx.broadcast(a, b)

    def grad(self, g, dy, y, a, b):
        length = ops.Where()(y > 0, y, 1.0)
        return dy * (a / length), dy * (b / length)


def hypot(xp, op, a, b):
    return xp.hypot(a, b)


class CappedRelu(og.Primitive):
    cap: float = 6.0

    def infer_shape(self, ctx, x):
        return x.shape

    def grad(self, g, dy, y, x):
        return ops.Where()((x > 0) & (x < self.cap), dy, 0.0)


def capped_relu(xp, op, x):
    return xp.minimum(xp.maximum(x, 0), op.cap)


class SoftRamp(og.Primitive):
    beta: float = 1.0
    dtypes = {"x": og.dtypes.FLOATS}

    def infer_shape(self, ctx, x):
        return x.shape

    def grad(self, g, dy, y, x):
        return dy * ops.Sigmoid()(x * self.beta)


def soft_ramp(xp, op, x):
    z = x.astype("float64") * op.beta
    return (xp.where(z > 30, z, xp.log1p(xp.exp(z))) / op.beta).astype(x.dtype)


class TanhGelu(og.Primitive):
    dtypes = {"x": WIDE}

    def infer_shape(self, ctx, x):
        return x.shape

    def grad(self, g, dy, y, x):
        t = ops.Tanh()(0.7978845608 * (x + 0.044715 * x * x * x))
        return dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * 0.7978845608 * (1 + 0.134145 * x * x))


def tanh_gelu(xp, op, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3)))


class RmsNorm(og.Primitive):
    eps: float = 1e-5
    dtypes = {"x": WIDE, "weight": "x"}

    def infer_shape(self, ctx, x, weight=None):
        ctx.require(x.rank >= 1, "x needs an axis")
        if weight is not None:
            ctx.require(weight.rank == 1, "weight must be a vector")
            ctx.require(weight.shape[0] == x.shape[-1], "weight must match the last axis")
        return x.shape

    def grad(self, g, dy, y, x, weight=None):
        scale = 1 / ops.Sqrt()(ops.ReduceMean()(x * x, [-1]) + self.eps)
        unit = x * scale
        inner = dy if weight is None else dy * weight
        return scale * (inner - unit * ops.ReduceMean()(inner * unit, [-1])), dy * unit


def rms_norm(xp, op, x, weight):
    y = x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + op.eps)
    return y if weight is None else y * weight


class LogSumExp(og.Primitive):
    axis: int = -1
    dtypes = {"x": WIDE}

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 1, "the axis cannot be empty")
        return x.shape[:axis] + x.shape[axis + 1 :]

    def grad(self, g, dy, y, x):
        return ops.Unsqueeze()(dy, [self.axis]) * ops.Exp()(x - ops.Unsqueeze()(y, [self.axis]))


def log_sum_exp(xp, op, x):
    top = x.max(axis=op.axis, keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0)
    return xp.log(xp.exp(x - top).sum(axis=op.axis)) + top.squeeze(op.axis)


class Huber(og.Primitive):
    delta: float = 1.0
    dtypes = {"a": WIDE, "b": "a"}

    def infer_shape(self, ctx, a, b):
        return ctx.broadcast(a, b)

    def grad(self, g, dy, y, a, b):
        slope = dy * ops.Clip()(a - b, -self.delta, self.delta)
        return slope, -slope


def huber(xp, op, a, b):
    gap = xp.abs(a - b)
    return xp.where(gap <= op.delta, 0.5 * gap * gap, op.delta * (gap - 0.5 * op.delta))


class TopGap(og.Primitive):
    axis: int = -1

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 2, "needs two entries along the axis")
        return x.shape[:axis] + x.shape[axis + 1 :]


def top_gap(xp, op, x):
    ordered = xp.moveaxis(xp.sort(x, axis=op.axis), op.axis, 0)
    return ordered[-1] - ordered[-2]


class Steps(og.Primitive):
    def infer_shape(self, ctx, x):
        ctx.require(x.shape[-1] >= 1, "the last axis cannot be empty")
        return (*x.shape[:-1], x.shape[-1] - 1)

    def grad(self, g, dy, y, x):
        return ops.Pad()(dy, [1, 0], None, [-1]) - ops.Pad()(dy, [0, 1], None, [-1])


def steps(xp, op, x):
    return x[..., 1:] - x[..., :-1]


class BlockMean(og.Primitive):
    width: int = 2
    dtypes = {"x": WIDE}

    def infer_shape(self, ctx, x):
        ctx.require(self.width >= 1, "width must be positive")
        return (*x.shape[:-1], x.shape[-1] // self.width)


def block_mean(xp, op, x):
    count = x.shape[-1] // op.width
    return x[..., : count * op.width].reshape(*x.shape[:-1], count, op.width).sum(axis=-1) / op.width


class TakeRows(og.Primitive):
    dtypes = {"indices": og.dtypes.INDICES}
    moves = ("x",)

    def infer_shape(self, ctx, x, indices):
        ctx.require(x.rank >= 1, "x must have rows")
        return indices.shape + x.shape[1:]

    def grad(self, g, dy, y, x, indices):
        zeros = ops.Expand()(g.constant(0, x.dtype), ops.Shape()(x))
        places = ops.Unsqueeze()(ops.Cast(to="int64")(indices), [-1])
        return ops.ScatterND(reduction="add")(zeros, places, dy), None


def take_rows(xp, op, x, indices):
    return xp.take(x, indices, axis=0)


class Dense(og.Primitive):
    gain: float = 1.0
    dtypes = {"x": WIDE, "w": "x", "bias": "x"}

    def infer_shape(self, ctx, x, w, bias=None):
        ctx.require(x.rank == 2 and w.rank == 2, "x and w must be matrices")
        ctx.require(x.shape[1] == w.shape[1], "x and w must have rows of one length")
        if bias is not None:
            ctx.require(bias.rank == 1, "bias must be a vector")
            ctx.require(bias.shape[0] == w.shape[0], "bias must have an entry for each row of w")
        return x.shape[0], w.shape[0]

    def grad(self, g, dy, y, x, w, bias=None):
        scaled = dy * self.gain
        return scaled @ w, ops.Transpose()(scaled) @ x, ops.ReduceSum(keepdims=False)(dy, [0])


def dense(xp, op, x, w, bias):
    y = op.gain * (x @ w.T)
    return y if bias is None else y + bias


class RoundUp(og.Primitive):
    multiple: int = 4
    dtypes = {"x": og.dtypes.INDICES}

    def infer_shape(self, ctx, x):
        ctx.require(self.multiple >= 1, "multiple must be positive")
        return x.shape

    def infer_values(self, ctx, x):
        values = ctx.values(x)
        return values and [(value + self.multiple - 1) // self.multiple * self.multiple for value in values]


def round_up(xp, op, x):
    return x + -x % op.multiple


class Positives(og.Primitive):
    def infer_shape(self, ctx, x):
        count = ctx.fresh_size(high=x.size)
        return (count,), (count,)

    def infer_type(self, ctx, x):
        return x.dtype, "int64"


def positives(xp, op, x):
    return x[x > 0], xp.flatnonzero(x > 0)


class Variance(og.Primitive):
    axis: int = -1
    unbiased: bool = True
    dtypes = {"x": WIDE}

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 2, "needs two entries along the axis")
        return x.shape[:axis] + x.shape[axis + 1 :]

    def grad(self, g, dy, y, x):
        count = ops.ReduceSum()(x * 0 + 1, [self.axis]) - (1 if self.unbiased else 0)
        return ops.Unsqueeze()(dy, [self.axis]) * 2 * (x - ops.ReduceMean()(x, [self.axis])) / count


def variance(xp, op, x):
    centred = x - x.mean(axis=op.axis, keepdims=True)
    return (centred**2).sum(axis=op.axis) / (x.shape[op.axis] - (1 if op.unbiased else 0))


class Decay(og.Primitive):
    """A weight's step in training: its results and its gradient are all tiny."""

    dtypes = {"w": WIDE}

    def infer_shape(self, ctx, w):
        return w.shape

    def grad(self, g, dy, y, w):
        return dy * (-1e-7 - 3e-8 * w * w)


def decay(xp, op, w):
    return -1e-7 * w - 1e-8 * w**3


class Sorted(og.Primitive):
    descending: bool = False
    optional_outputs = 1

    def infer_shape(self, ctx, x):
        ctx.require(x.rank >= 1, "x needs an axis")
        return x.shape, x.shape

    def infer_type(self, ctx, x):
        return x.dtype, "int64"


def sorted_(xp, op, x):
    order = xp.argsort(-x if op.descending else x, axis=-1, kind="stable")
    return xp.take_along_axis(x, order, -1), order.astype(np.int64)
