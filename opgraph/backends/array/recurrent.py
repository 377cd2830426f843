"""Recurrent layers: one loop over the steps, and a cell for each kind of layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.linalg import product
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.ops.recurrent import Activation, Recurrent

_States: TypeAlias = Sequence[Array]

_ACTIVATIONS: dict[str, Callable[[ArrayModule, Array, float, float], Array]] = {
    "Relu": lambda xp, x, alpha, beta: xp.maximum(x, 0),
    "Tanh": lambda xp, x, alpha, beta: xp.tanh(x),
    "Sigmoid": lambda xp, x, alpha, beta: 1 / (1 + xp.exp(-x)),
    "Affine": lambda xp, x, alpha, beta: alpha * x + beta,
    "LeakyRelu": lambda xp, x, alpha, beta: xp.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda xp, x, alpha, beta: xp.where(x < alpha, 0, x),
    "ScaledTanh": lambda xp, x, alpha, beta: alpha * xp.tanh(beta * x),
    "HardSigmoid": lambda xp, x, alpha, beta: xp.clip(alpha * x + beta, 0, 1),
    "Elu": lambda xp, x, alpha, beta: xp.where(x < 0, alpha * xp.expm1(x), x),
    "Softsign": lambda xp, x, alpha, beta: x / (1 + xp.abs(x)),
    "Softplus": lambda xp, x, alpha, beta: xp.logaddexp(x, 0),
}


def _function(xp: ArrayModule, activation: Activation, clip: float | None) -> Callable[[Array], Array]:
    apply, alpha, beta = _ACTIVATIONS[activation.name], activation.alpha, activation.beta
    return lambda x: apply(xp, x if clip is None else xp.clip(x, -clip, clip), alpha, beta)


class _Cell:
    """One direction of an RNN. `bias` is what can be added to x @ w.T for all steps at once."""

    def __init__(
        self, xp: ArrayModule, op: Any, direction: int, r: Array, bias: Array, peepholes: Array | None
    ) -> None:
        self.op, self.r, self.size = op, r[direction].T, r.shape[2]
        self.activations = [_function(xp, activation, op.clip) for activation in op.activations_of(direction)]
        self.w_bias, self.r_bias = xp.split(bias[direction], 2)
        self.peepholes = None if peepholes is None else xp.split(peepholes[direction], 3)

    @property
    def bias(self) -> Array:
        return self.w_bias + self.r_bias

    def step(self, projected: Array, states: _States) -> _States:
        return (self.activations[0](projected + states[0] @ self.r),)


class _GRUCell(_Cell):
    @property
    def bias(self) -> Array:
        return self.w_bias if self.op.linear_before_reset else super().bias

    def step(self, projected: Array, states: _States) -> _States:
        (h,), (gate, squash), n = states, self.activations, self.size
        recurrent = h @ self.r + self.r_bias if self.op.linear_before_reset else h @ self.r[:, : 2 * n]
        gates = gate(projected[:, : 2 * n] + recurrent[:, : 2 * n])
        update, reset = gates[:, :n], gates[:, n:]
        recalled = reset * recurrent[:, 2 * n :] if self.op.linear_before_reset else (reset * h) @ self.r[:, 2 * n :]
        return ((1 - update) * squash(projected[:, 2 * n :] + recalled) + update * h,)


class _LSTMCell(_Cell):
    def step(self, projected: Array, states: _States) -> _States:
        (h, c), (gate, squash, emit), n = states, self.activations, self.size
        total = projected + h @ self.r
        if self.peepholes is not None:
            total[:, :n] += self.peepholes[0] * c
            total[:, 2 * n : 3 * n] += self.peepholes[2] * c
        gates = gate(total[:, : 3 * n])
        admit, output, forget = gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]
        c = (1 - admit if self.op.input_forget else forget) * c + admit * squash(total[:, 3 * n :])
        if self.peepholes is not None:  # this gate looks at the new cell
            output = gate(total[:, n : 2 * n] + self.peepholes[1] * c)
        return output * emit(c), c


_CELLS = {"RNN": _Cell, "GRU": _GRUCell, "LSTM": _LSTMCell}


def _scan(
    xp: ArrayModule, cell: _Cell, projected: Array, states: _States, live: Array | None, backward: bool, y: Array
) -> _States:
    """Runs the cell over all steps, fills y, and returns the last states. A sample waits where it is not `live`."""
    for t in range(len(projected))[:: -1 if backward else 1]:
        stepped = cell.step(projected[t], states)
        states = stepped if live is None else [xp.where(live[t], new, old) for new, old in zip(stepped, states)]
        y[t] = states[0]
    if live is not None:
        y[...] = xp.where(live, y, 0)
    return states


@array_kernel(*_CELLS)
@in_float32
def recurrent(
    xp: ArrayModule,
    op: Recurrent,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    stream: Stream,
) -> list[Array]:
    def laid_out(array: Array) -> Array:
        return array.swapaxes(0, 1) if op.layout else array

    x, live = laid_out(x), None
    steps, state_shape = len(x), (op.directions, x.shape[1], r.shape[2])
    if lengths is not None:
        stream.fail_if((lengths < 0) | (lengths > steps), f"lengths must be in [0, {steps}]", lengths)
        live = xp.arange(steps)[:, None, None] < lengths[:, None]
    if bias is None:
        bias = xp.zeros((op.directions, 2 * w.shape[1]), x.dtype)
    initial = [
        xp.zeros(state_shape, x.dtype) if state is None else laid_out(state)
        for state in (initial_h, initial_c)[: op.optional_outputs]
    ]
    y, last = xp.empty((steps, *state_shape), x.dtype), xp.zeros((len(initial), *state_shape), x.dtype)
    for direction in range(op.directions if steps else 0):
        cell = _CELLS[op.op_name](xp, op, direction, r, bias, peepholes)
        projected = product(xp, x, w[direction].T) + cell.bias
        backward = direction == 1 or op.direction == "reverse"
        states = _scan(xp, cell, projected, [state[direction] for state in initial], live, backward, y[:, direction])
        last[:, direction] = xp.stack(states) if live is None else xp.where(live[0], xp.stack(states), 0)
    return [y.transpose(2, 0, 1, 3) if op.layout else y, *(laid_out(last[i]) for i in range(len(initial)))]
