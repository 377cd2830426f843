"""Recognises GELU, SiLU and HardSwish where an exporter has spelled them out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opgraph import ops
from opgraph.builder import Value
from opgraph.infer import Primitive
from opgraph.ops import tuned
from opgraph.passes.patterns import Matched, either
from opgraph.passes.rewriting import Rewriter, Rule, rule

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715  # of GELU's approximation by tanh


def recognise_activations(graph: Rewriter) -> None:
    graph.apply(*[rule for gate, rule in _RULES.items() if gate in graph.kinds])


def _times(a: Any, b: Any) -> Any:
    """a * b. A number a may also be written as a division."""
    return a * b if isinstance(a, Value) else either(a * b, b / (1 / a))


def _product(a: Any, b: Value, c: Value) -> Value:
    """a * b * c, whichever two are multiplied first."""
    return either(_times(a, b * c), _times(a, b) * c, _times(a, c) * b)


def _gelu(x: Value, gate: Value) -> Value:
    """x * (1 + gate) / 2, also multiplied out."""
    half_x, half_gate = _times(0.5, x), _times(0.5, gate)
    return either(
        _product(0.5, x, 1 + gate), x * (0.5 + half_gate), _times(0.5, x + x * gate), half_x + _product(0.5, x, gate)
    )


def _cubic(x: Value) -> Value:
    """The argument of tanh in GELU's approximation."""
    square = either(x * x, ops.Pow()(x, 2.0))

    def squared(factor: float) -> Value:
        return either(factor * square, factor * x * x)

    def cubed(factor: float) -> Value:
        return either(factor * either(ops.Pow()(x, 3.0), square * x), squared(factor) * x, factor * x * square)

    return either(
        _SLOPE * (x + cubed(_CUBIC)),
        _product(_SLOPE, x, 1 + squared(_CUBIC)),
        x * (_SLOPE + squared(_SLOPE * _CUBIC)),
        _SLOPE * x + cubed(_SLOPE * _CUBIC),
    )


def _clipped(x: Value) -> Value:
    return either(
        _product(1 / 6, x, ops.Clip()(x + 3, 0.0, 6.0)),
        x * ops.Clip()(either(_times(1 / 6, x) + 0.5, _times(1 / 6, x + 3)), 0.0, 1.0),
    )


def _becomes(op: Primitive, pattern: Callable[[Value], Value]) -> Rule:
    return rule(pattern, roughly=True)(lambda x: op(x))


@rule(lambda x, gate=ops.HardSigmoid: x * gate(x))
def _hard_swish(x: Value, gate: Matched) -> Any:
    is_standard = math.isclose(gate.op.alpha, 1 / 6, rel_tol=1e-7) and gate.op.beta == 0.5  # ONNX stores a float32
    return tuned.SpelledHardSwish()(x) if is_standard else None


# By their gates, so that a pattern is traced only for a graph that may have it.
_RULES: dict[type, Rule] = {
    ops.Erf: _becomes(tuned.SpelledGelu(), lambda x: _gelu(x, ops.Erf()(_times(math.sqrt(0.5), x)))),
    ops.Tanh: _becomes(tuned.SpelledGelu(approximate="tanh"), lambda x: _gelu(x, ops.Tanh()(_cubic(x)))),
    ops.Sigmoid: _becomes(tuned.SpelledSwish(), lambda x: x * ops.Sigmoid()(x)),
    ops.Clip: _becomes(tuned.SpelledHardSwish(), _clipped),
    ops.HardSigmoid: _hard_swish,
}
