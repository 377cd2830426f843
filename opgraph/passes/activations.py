"""Recognises GELU, SiLU and HardSwish where an exporter has spelled them out.

Each is a polynomial in x and a gate, and the gate is a function of a polynomial in x. Comparing the polynomials
multiplied out covers every order and association.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import attrs

from opgraph import ops
from opgraph.dtypes import FLOAT32
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor
from opgraph.passes.rewriting import Answer, MayTouch, Rewriter, inputs_of, new_node, rank_of, rewrite

Polynomial: TypeAlias = Mapping[tuple[int, int], float]  # (power of x, power of the gate) -> coefficient

_ONE, _X, _GATE, _CUBE, _GATED = (0, 0), (1, 0), (0, 1), (3, 0), (1, 1)
_ARITHMETIC = (ops.Add, ops.Mul, ops.Div, ops.Pow)
_REACH = 16  # the most tensors that one search looks at
_TOLERANCE = 1e-5  # exporters round their constants
_SLOPE = math.sqrt(2 / math.pi)


@attrs.frozen
class _Form:
    op: Primitive
    gate: type[Primitive]
    parameters: tuple[float, ...]
    argument: Polynomial
    result: Polynomial


_FORMS = (
    _Form(ops.Gelu(), ops.Erf, (), {_X: math.sqrt(0.5)}, {_X: 0.5, _GATED: 0.5}),
    _Form(ops.Gelu(approximate="tanh"), ops.Tanh, (), {_X: _SLOPE, _CUBE: 0.044715 * _SLOPE}, {_X: 0.5, _GATED: 0.5}),
    _Form(ops.Swish(), ops.Sigmoid, (), {_X: 1}, {_GATED: 1}),
    _Form(ops.HardSwish(), ops.HardSigmoid, (1 / 6, 0.5), {_X: 1}, {_GATED: 1}),
    _Form(ops.HardSwish(), ops.Clip, (0, 6), {_X: 1, _ONE: 3}, {_GATED: 1 / 6}),
    _Form(ops.HardSwish(), ops.Clip, (0, 1), {_X: 1 / 6, _ONE: 0.5}, {_GATED: 1}),
)
_GATES = tuple({form.gate: None for form in _FORMS})


def recognise_activations(program: Program, may_touch: MayTouch) -> Program:
    if not any(type(node.op) in _GATES for node in program.nodes):
        return program
    return rewrite(program, may_touch, _recognise)


def _recognise(graph: Rewriter, node: Node) -> Answer:
    y = node.outputs[0]
    if type(node.op) not in _ARITHMETIC or y.type.dtype != FLOAT32:
        return None
    terms = _terms(graph, inputs_of(node))
    for gate in filter(None, (graph.producer(tensor, *_GATES) for tensor in terms)):
        argument = inputs_of(gate)[0]
        forms = [form for form in _FORMS if _is_gate_of(graph, gate, form)]
        for x in _terms(graph, [argument]):
            if x not in terms or x.type.dtype != FLOAT32 or rank_of(x) != rank_of(y):
                continue
            inner = _expand(graph, argument, {x: {_X: 1}})
            for form in forms:
                if _close(inner, form.argument):
                    atoms: dict[Tensor, Polynomial] = {x: {_X: 1}, gate.outputs[0]: {_GATE: 1}}
                    operands = [_expand(graph, tensor, atoms) for tensor in inputs_of(node)]
                    if _close(_combine(node.op, *operands), form.result):
                        return [new_node(node, form.op, [x], y)]
    return None


def _is_gate_of(graph: Rewriter, gate: Node, form: _Form) -> bool:
    is_hard = type(gate.op) is ops.HardSigmoid
    given = [gate.op.alpha, gate.op.beta] if is_hard else map(graph.scalar, gate.inputs[1:])
    return type(gate.op) is form.gate and all(
        a is not None and math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(given, form.parameters)
    )


def _terms(graph: Rewriter, roots: list[Tensor]) -> list[Tensor]:
    """The tensors that the roots are computed from by arithmetic, nearest first, without the constants."""
    found = [tensor for tensor in roots if tensor.data is None]
    for tensor in found:
        if len(found) < _REACH and (node := graph.producer(tensor, *_ARITHMETIC)):
            found.extend(x for x in inputs_of(node) if x.data is None and x not in found)
    return found


def _expand(graph: Rewriter, root: Tensor, atoms: Mapping[Tensor, Polynomial]) -> Polynomial | None:
    """None if it is no short polynomial in the atoms."""
    known: dict[Tensor, Polynomial | None] = dict(atoms)
    pending = [root]
    while pending and len(known) + len(pending) < 2 * _REACH:
        tensor = pending.pop()
        if tensor in known:
            continue
        if (number := graph.scalar(tensor)) is not None:
            known[tensor] = {_ONE: number}
        elif (node := graph.producer(tensor, *_ARITHMETIC)) is None:
            return None
        elif missing := [x for x in inputs_of(node) if x not in known]:
            pending += [tensor, *missing]
        else:
            known[tensor] = _combine(node.op, *(known[x] for x in inputs_of(node)))
    return known.get(root)


def _combine(op: Primitive, a: Polynomial | None = None, b: Polynomial | None = None) -> Polynomial | None:
    if a is None or b is None or len(a) * len(b) > _REACH:
        return None
    if type(op) is ops.Add:
        return {term: a.get(term, 0) + b.get(term, 0) for term in {*a, *b}}
    if type(op) is ops.Mul:
        return _product(a, b)
    number = b.get(_ONE) if len(b) == 1 else None
    if type(op) is ops.Div:
        return _product(a, {_ONE: 1 / number}) if number else None
    return _product(a, a) if number == 2 else _product(a, _product(a, a)) if number == 3 else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: dict[tuple[int, int], float] = defaultdict(float)
    for (i, j), left in a.items():
        for (m, n), right in b.items():
            result[i + m, j + n] += left * right
    return result


def _close(a: Polynomial | None, b: Polynomial) -> bool:
    return a is not None and a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=_TOLERANCE) for k in b)
