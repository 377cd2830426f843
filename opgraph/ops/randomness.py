"""Operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from opgraph import dtypes
from opgraph.builder import Graph, Value
from opgraph.dtypes import ALL, BOOL, FLOAT32, FLOATS, INDICES, INT32, DType
from opgraph.infer import Context, DTypeAttribute, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_scalar
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, cast_like, constant_of, reshape_like, where, zero_gradient

__all__ = [
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
]


class Random(Primitive):
    """With a seed, every run on every device gives the same draws. Without one, each run gives new draws."""

    seed: float | None = None

    foldable = False


class _Sampler(Random):
    dtype: DTypeAttribute | None = None  # by default, that of the input

    gives: ClassVar[tuple[DType, ...]] = FLOATS

    def infer_type(self, ctx: Context, *inputs: Operand) -> DType:
        dtype = self.dtype if self.dtype is not None else inputs[0].dtype if inputs else FLOAT32
        ctx.require(dtype in self.gives, f"the output's dtype must be among {dtypes.describe(self.gives)}, not {dtype}")
        return dtype


class _Shaped(_Sampler):
    shape: tuple[int, ...]

    def infer_shape(self, ctx: Context) -> Shape:
        ctx.require(min(self.shape, default=0) >= 0, f"the shape {list(self.shape)} cannot have a negative size")
        return self.shape


class _Like(_Sampler):
    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        return x.shape

    grad = zero_gradient


@register_op("RandomUniform")
class RandomUniform(_Shaped):
    """Draws that are uniform in [low, high)."""

    low: float = 0.0
    high: float = 1.0


@register_op("RandomUniformLike")
class RandomUniformLike(_Like):
    """Draws that are uniform in [low, high), in the shape of x."""

    low: float = 0.0
    high: float = 1.0


@register_op("RandomNormal")
class RandomNormal(_Shaped):
    """Draws from a normal distribution, whose standard deviation is `scale`."""

    mean: float = 0.0
    scale: float = 1.0


@register_op("RandomNormalLike")
class RandomNormalLike(_Like):
    """Draws from a normal distribution, whose standard deviation is `scale`, in the shape of x."""

    mean: float = 0.0
    scale: float = 1.0


@register_op("Bernoulli")
class Bernoulli(_Like):
    """1 with the probability x, and otherwise 0."""

    dtypes = {"x": FLOATS}
    gives = ALL


@register_op("Multinomial")
class Multinomial(_Sampler):
    """For each row of unnormalised log-probabilities, `sample_size` classes drawn with replacement."""

    dtype: DTypeAttribute = INT32
    sample_size: int = 1

    dtypes = {"x": FLOATS}
    gives = INDICES

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.require(self.sample_size >= 0, f"sample_size must be at least 0, not {self.sample_size}")
        if not x.has_rank:
            return ctx.fresh_size(why="the rank of x is unknown"), self.sample_size
        require_rank(ctx, x, 2)
        if self.sample_size:
            ctx.require((x.shape[1] >= 1) | (x.shape[0] == 0), "x must have a class to draw")
        return x.shape[0], self.sample_size


@register_op("Dropout")
class Dropout(Random):
    """In training mode, zeroes each element with the probability `ratio` (by default 0.5) and scales up the rest.

    Otherwise it gives x. The optional second output says which elements were kept.
    """

    dtypes = {"x": FLOATS, "ratio": FLOATS, "training_mode": (BOOL,)}
    host_inputs = ("ratio", "training_mode")
    optional_outputs = 1
    outputs_for_grad = 2  # another node would draw another mask

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, DType]:
        return x.dtype, BOOL

    def infer_shape(
        self, ctx: Context, x: Operand, ratio: Operand | None = None, training_mode: Operand | None = None
    ) -> tuple[Shape, Shape]:
        require_scalar(ctx, ratio, training_mode)
        return x.shape, x.shape

    def grad(
        self,
        g: Graph,
        dy: Sequence[Value],
        y: Sequence[Value],
        x: Value,
        ratio: Value | None = None,
        training_mode: Value | None = None,
    ) -> tuple[Value, Value | None]:
        mode = constant_of(training_mode)
        if training_mode is None or (mode is not None and not mode.any()):
            return dy[0], None
        training, dropped = (
            apply("Reshape", each, []) for each in (training_mode, g.constant(0.5) if ratio is None else ratio)
        )
        dx = where(y[1], dy[0]) / cast_like(1 - where(training, dropped), x)
        if ratio is None:
            return dx, None
        dratio = apply("ReduceSum", cast_like(dy[0] * y[0], ratio), keepdims=False) / (1 - dropped)
        return dx, reshape_like(where(training, dratio), ratio)
