"""The channels-last operators that onnxruntime's optimiser writes into diffusion models."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.infer import Flag, Primitive, register_op
from opgraph.infer.windows import OnnxWindowed
from opgraph.ops.building_blocks.basics import apply, cast_like, recast
from opgraph.ops.convolution import Conv
from opgraph.ops.tuned import to_channels_first, to_channels_last

__all__ = ["GroupNorm", "NhwcConv"]


def _channels_first(x: Value) -> Value:
    return apply("Transpose", x, perm=to_channels_first(x.ndim))


def _channels_last(x: Value) -> Value:
    return apply("Transpose", x, perm=to_channels_last(x.ndim))


@register_op("com.microsoft::NhwcConv")
class NhwcConv(OnnxWindowed):
    """Conv, with the channels last in x, in w and in the result."""

    group: int = 1
    kernel_shape: Sequence[int] | None = None

    dtypes = {"x": FLOATS, "w": "x", "bias": "x"}

    def expand(self, g: Graph, x: Value, w: Value, bias: Value | None = None) -> Value:
        return _channels_last(recast(self, Conv)(_channels_first(x), _channels_first(w), bias))


@register_op("com.microsoft::GroupNorm")
class GroupNorm(Primitive):
    """GroupNormalization, and then Swish if `activation` is set."""

    groups: int
    activation: Flag
    channels_last: Flag = True
    epsilon: float = 1e-5

    dtypes = {"x": FLOATS, "scale": FLOATS, "bias": "scale"}

    def expand(self, g: Graph, x: Value, scale: Value, bias: Value) -> Value:
        operands = _channels_first(x) if self.channels_last else x, cast_like(scale, x), cast_like(bias, x)
        y = apply("GroupNormalization", *operands, num_groups=self.groups, epsilon=self.epsilon)
        y = apply("Swish", y) if self.activation else y
        return _channels_last(y) if self.channels_last else y
