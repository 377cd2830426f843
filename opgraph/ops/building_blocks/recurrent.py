"""A recurrent layer as a Scan over its steps, which gives it a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opgraph.builder import Graph, Value
from opgraph.ops.building_blocks.basics import apply, cast_like, sizes_at, where
from opgraph.ops.building_blocks.control import Stack, scan

if TYPE_CHECKING:
    from opgraph.ops.recurrent import Activation, Recurrent

_Squash = Callable[[Value], Value]


def layer(
    op: Recurrent,
    g: Graph,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    """All the outputs of the layer, the optional ones too."""
    x, directions_axis = apply("Transpose", x, perm=[1, 0, 2]) if op.layout else x, int(op.layout)
    steps = sizes_at(x, 0)
    limits = steps if lengths is None else apply("Unsqueeze", cast_like(lengths, steps), [1])
    live = apply("Reshape", apply("Range", 0, steps, 1), [-1, 1, 1]) < limits
    zeros = apply("Expand", g.constant(0, x.dtype), [sizes_at(x, [1]), sizes_at(r, [2])])

    def one_way(direction: int) -> list[Value]:
        def own(x: Value | None, axis: int = 0) -> Any:
            return x if x is None else apply("Gather", x, direction, axis=axis)

        squashes = [_squash(activation, op.clip) for activation in op.activations_of(direction)]

        def step(g: Graph, *inputs: Any) -> list[Value]:
            *states, projected, is_live, r, r_bias, peepholes = inputs
            stepped = _CELLS[op.op_name](op, squashes, projected, r, r_bias, peepholes, *states)
            if lengths is None:
                return [*stepped, stepped[0]]
            return [*(where(is_live, new, old) for new, old in zip(stepped, states)), where(is_live, stepped[0])]

        projected, r_bias = x @ apply("Transpose", own(w), perm=[1, 0]), None
        if bias is not None:
            w_bias, r_bias = _parts(own(bias), 2)
            projected += w_bias
        initial = [zeros if s is None else own(s, directions_axis) for s in (initial_h, initial_c)]
        backwards = int(direction == 1 or op.direction == "reverse")
        stacks = [Stack(projected, 0, backwards), Stack(live, 0, backwards)]
        captured = [apply("Transpose", own(r), perm=[1, 0]), r_bias, own(peepholes)]
        *last, y = scan(g, step, initial[: op.optional_outputs], stacks, captured, scan_output_directions=[backwards])
        return [
            apply("Unsqueeze", y, [1]),
            *(apply("Unsqueeze", where(limits > 0, s), [directions_axis]) for s in last),
        ]

    ys, *lasts = zip(*map(one_way, range(op.directions)))
    y = apply("Concat", *ys, axis=1)
    y = apply("Transpose", y, perm=[2, 0, 1, 3]) if op.layout else y
    return [y, *(apply("Concat", *last, axis=directions_axis) for last in lasts)]


def _squash(activation: Activation, clip: float | None) -> _Squash:
    name, alpha, beta = activation.name, activation.alpha, activation.beta

    def squash(x: Value) -> Value:
        x = x if clip is None else apply("Clip", x, -clip, clip)
        match name:
            case "Affine":
                return alpha * x + beta
            case "ScaledTanh":
                return alpha * apply("Tanh", beta * x)
            case "HardSigmoid":
                return apply(name, x, alpha=alpha, beta=beta)
            case "LeakyRelu" | "ThresholdedRelu" | "Elu":
                return apply(name, x, alpha=alpha)
        return apply(name, x)

    return squash


def _parts(x: Value, count: int) -> Sequence[Value]:
    parts: Sequence[Value] = x.graph.apply("Split", x, axis=-1, num_outputs=count)
    return parts


def _recalled(h: Value, r: Value, r_bias: Value | None) -> Value:
    return h @ r if r_bias is None else h @ r + r_bias


def _rnn(op: Any, squashes: list[_Squash], x: Value, r: Value, r_bias: Any, peepholes: None, h: Value) -> list[Value]:
    return [squashes[0](x + _recalled(h, r, r_bias))]


def _gru(op: Any, squashes: list[_Squash], x: Value, r: Value, r_bias: Any, peepholes: None, h: Value) -> list[Value]:
    (gate, squash), inputs, recalled = squashes, _parts(x, 3), _parts(_recalled(h, r, r_bias), 3)
    update, reset = gate(inputs[0] + recalled[0]), gate(inputs[1] + recalled[1])
    memory = reset * recalled[2] if op.linear_before_reset else _parts(_recalled(reset * h, r, r_bias), 3)[2]
    return [(1 - update) * squash(inputs[2] + memory) + update * h]


def _lstm(
    op: Any, squashes: list[_Squash], x: Value, r: Value, r_bias: Any, peepholes: Value | None, h: Value, c: Value
) -> list[Value]:
    (gate, squash, emit), totals = squashes, _parts(x + _recalled(h, r, r_bias), 4)

    def gated(index: int, cell: Value) -> Value:
        return gate(totals[index] if peepholes is None else totals[index] + _parts(peepholes, 3)[index] * cell)

    admit = gated(0, c)
    c = (1 - admit if op.input_forget else gated(2, c)) * c + admit * squash(totals[3])
    return [gated(1, c) * emit(c), c]


_CELLS: dict[str, Callable[..., list[Value]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
