"""Recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import attrs

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, INDICES, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import at_full_precision
from opgraph.ops.building_blocks.pullback import pullback
from opgraph.ops.building_blocks.recurrent import layer

__all__ = ["GRU", "LSTM", "RNN"]

ActivationName: TypeAlias = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu",
    "Softsign", "Softplus",
]  # fmt: skip

# The activations that take an alpha or a beta, and its default.
_ALPHAS = {"Affine": 1.0, "LeakyRelu": 0.01, "ThresholdedRelu": 1.0, "ScaledTanh": 1.0, "HardSigmoid": 0.2, "Elu": 1.0}
_BETAS = {"Affine": 0.0, "ScaledTanh": 1.0, "HardSigmoid": 0.5}


@attrs.frozen
class Activation:
    name: str
    alpha: float
    beta: float


class RecurrentAttributes(Primitive):
    hidden_size: int | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Flag = False
    activations: Sequence[ActivationName] | None = None
    activation_alpha: Sequence[float] = ()  # used up in turn by the activations that take one
    activation_beta: Sequence[float] = ()
    clip: float | None = None

    default_activations: ClassVar[tuple[str, ...]]

    def __attrs_post_init__(self) -> None:
        each = len(self.default_activations)
        if self.activations is not None and len(self.activations) not in (each * self.directions, each * 2):
            raise ValueError(f"activations must name {each} for each direction, not {list(self.activations)}")
        if self.clip is not None and not self.clip >= 0:
            raise ValueError(f"clip must be at least 0, not {self.clip}")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def activations_of(self, direction: int) -> list[Activation]:
        alphas, betas, each = iter(self.activation_alpha), iter(self.activation_beta), len(self.default_activations)
        return [
            Activation(
                name,
                next(alphas, _ALPHAS[name]) if name in _ALPHAS else 0.0,
                next(betas, _BETAS[name]) if name in _BETAS else 0.0,
            )
            for name in self.activations or self.default_activations * 2
        ][direction * each :][:each]


class Recurrent(RecurrentAttributes):
    """What the layers share.

    x is [steps, batch, features], the output [steps, directions, batch, hidden], and a state [directions, batch,
    hidden]; with `layout`, the batch comes first in each. w and r multiply x and the state, and bias holds a half for
    each. Past a sample's entry in `lengths` its output is 0, and so are the last states of a sample with no steps.
    """

    gates: ClassVar[int]

    dtypes: ClassVar[DTypeTable] = {"x": FLOATS, "w": "x", "r": "x", "bias": "x", "lengths": INDICES, "initial_h": "x"}
    optional_outputs = 1

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        r: Operand,
        bias: Operand | None = None,
        lengths: Operand | None = None,
        initial_h: Operand | None = None,
    ) -> tuple[Shape, ...]:
        require_rank(ctx, x, 3)
        require_rank(ctx, r, 3)
        steps, batch = x.shape[1::-1] if self.layout else x.shape[:2]
        hidden = r.shape[2] if self.hidden_size is None else self.hidden_size
        state = (batch, self.directions, hidden) if self.layout else (self.directions, batch, hidden)
        require_shape(ctx, w, (self.directions, self.gates * hidden, x.shape[2]))
        require_shape(ctx, r, (self.directions, self.gates * hidden, hidden))
        require_shape(ctx, bias, (self.directions, 2 * self.gates * hidden))
        require_shape(ctx, lengths, (batch,))
        require_shape(ctx, initial_h, state)
        return (batch, steps, *state[1:]) if self.layout else (steps, *state), state

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return (x.dtype,) * (1 + self.optional_outputs)

    @at_full_precision
    def grad(self, g: Graph, dy: Any, y: Any, *inputs: Value | None) -> list[Value | None]:
        return pullback(g, functools.partial(layer, self), inputs, dy)


@register_op("RNN")
class RNN(Recurrent):
    """A plain recurrent layer, h = f(x @ w.T + h @ r.T + bias). It gives every h, and optionally the last."""

    gates = 1
    default_activations = ("Tanh",)


@register_op("GRU")
class GRU(Recurrent):
    """A gated recurrent layer, with weights in the order update, reset, candidate.

    It gives every state, and optionally the last.
    """

    linear_before_reset: Flag = False

    gates = 3
    default_activations = ("Sigmoid", "Tanh")


@register_op("LSTM")
class LSTM(Recurrent):
    """A long short-term memory layer, with weights in the order input, output, forget, candidate.

    It gives every state, and optionally the last state and the last cell. With `input_forget`, the forget gate is
    1 less the input gate.
    """

    input_forget: Flag = False

    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")
    dtypes = {**Recurrent.dtypes, "initial_c": "x", "peepholes": "x"}
    optional_outputs = 2

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        r: Operand,
        bias: Operand | None = None,
        lengths: Operand | None = None,
        initial_h: Operand | None = None,
        initial_c: Operand | None = None,
        peepholes: Operand | None = None,
    ) -> tuple[Shape, ...]:
        y, state = super().infer_shape(ctx, x, w, r, bias, lengths, initial_h)
        require_shape(ctx, initial_c, state)
        require_shape(ctx, peepholes, (self.directions, 3 * state[2]))
        return y, state, state
