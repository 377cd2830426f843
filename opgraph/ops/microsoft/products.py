"""Products and convolutions into which onnxruntime has merged their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, plus, recast
from opgraph.ops.convolution import Conv, Convolution
from opgraph.ops.linalg import Gemm

__all__ = ["FusedConv", "FusedGemm", "FusedMatMul"]

# What each activation takes: attributes of that operator, or for Clip, inputs.
_PARAMETERS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


@register_op("com.microsoft::FusedMatMul")
class FusedMatMul(Primitive):
    """alpha * a @ b. `transBatchA` first makes the first axis of a its rows, and `transA` then swaps its last two."""

    alpha: float = 1.0
    transA: Flag = False
    transB: Flag = False
    transBatchA: Flag = False
    transBatchB: Flag = False

    dtypes = {"a": FLOATS, "b": "a"}

    def expand(self, g: Graph, a: Value, b: Value) -> Value:
        a = _arranged(a, self.transBatchA, self.transA)
        if b.ndim == 2:  # so that alpha goes into constant weights
            return apply("Gemm", a, b, alpha=self.alpha, transB=self.transB)
        y = a @ _arranged(b, self.transBatchB, self.transB)
        return y if self.alpha == 1 else y * self.alpha


def _arranged(x: Value, first_is_rows: int, swapped: int) -> Value:
    if x.ndim < 2 or not (first_is_rows or swapped):
        return x
    *batch, rows, columns = (*range(1, x.ndim - 1), 0, x.ndim - 1) if first_is_rows else range(x.ndim)
    return apply("Transpose", x, perm=(*batch, *((columns, rows) if swapped else (rows, columns))))


@register_op("com.microsoft::FusedGemm")
class FusedGemm(Primitive):
    """Gemm, and then the operator that `activation` names, with `activation_alpha` for its `alpha`, and so on."""

    activation: Literal[
        "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"
    ]
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None
    alpha: float = 1.0
    beta: float = 1.0
    transA: Flag = False
    transB: Flag = False

    dtypes = {"a": FLOATS, "b": "a", "c": "a"}

    def expand(self, g: Graph, a: Value, b: Value, c: Value | None = None) -> Value:
        given = {name: getattr(self, f"activation_{name}") for name in _PARAMETERS.get(self.activation, ())}
        y = recast(self, Gemm)(a, b, c)
        return apply(self.activation, y, **{name: value for name, value in given.items() if value is not None})


@register_op("com.microsoft::FusedConv")
class FusedConv(Convolution):
    """Conv, plus `residual`, and then the operator that `activation` names.

    `activation_params` has Clip's bounds, LeakyRelu's alpha, or HardSigmoid's alpha and beta.
    """

    activation: Literal["Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"] | None = None
    activation_params: Sequence[float] = ()

    dtypes = {**Convolution.dtypes, "residual": "x"}

    def infer_shape(
        self, ctx: Context, x: Operand, w: Operand, bias: Operand | None = None, residual: Operand | None = None
    ) -> Shape:
        names = _PARAMETERS.get(self.activation or "", ())
        why = f"activation_params must hold the {' and '.join(names)} of {self.activation}"
        ctx.require(not names or len(self.activation_params) == len(names), why)
        shape = self.convolved_shape(ctx, x, w, bias)
        require_shape(ctx, residual, shape)
        return shape

    def expand(self, g: Graph, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None) -> Value:
        y = plus(recast(self, Conv)(x, w, bias), residual)
        if self.activation is None:
            return y
        if self.activation == "Clip":
            return apply("Clip", y, *self.activation_params)
        return apply(self.activation, y, **dict(zip(_PARAMETERS.get(self.activation, ()), self.activation_params)))
