"""Infer: from the feeds to the sizes, and from the sizes to the shape of each buffer of a segment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from opgraph.backends.device import HostArray
from opgraph.backends.evaluate import compute
from opgraph.dims import Binding, Expr
from opgraph.dtypes import DType
from opgraph.errors import InferenceError
from opgraph.executor.formulas import Formulas, info_of
from opgraph.executor.sizes import Dims, Sizes, verify_shapes, with_shape
from opgraph.infer.engine import infer_node
from opgraph.infer.folding import small_shape
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Requirement, Tensor
from opgraph.passes.schedule import Buffer, Schedule, Segment


class BrokenPremise(Exception):
    """The feeds break an assumption that the program's rewrites rest on. No kernel has run yet."""


@attrs.define(eq=False)
class Shapes:
    """What infer found for one segment."""

    sizes: Sizes
    infos: Sequence[Any] = ()  # a TensorInfo for each of its buffers, with the shape None where that depends on data
    wanted: Sequence[Buffer] = ()  # if any, there are no infos yet: the last node's rule needs these inputs' values
    awaited: tuple[Node, Knowledge] | None = None  # the last node as its rule saw it, if its shapes depend on data


class Inference:
    """Works out the sizes and shapes of a schedule's runs. The `premises` are assumptions that its program trusts."""

    def __init__(self, schedule: Schedule, premises: Sequence[Requirement]) -> None:
        self._program, self._premises = schedule.program, premises
        self._inputs = Formulas(self._program.inputs)
        self._formulas = {
            s: Formulas([b.tensor if b else None for b in s.buffers], s.without_formula) for s in schedule.segments
        }
        self._axes: dict[Expr, tuple[int, int]] = {}  # the first input and axis at which each formula stands
        for index, tensor in enumerate(self._program.inputs):
            for axis, size in enumerate(tensor.type.shape or ()):
                if isinstance(size, Expr):
                    self._axes.setdefault(size, (index, axis))

    def bind(self, dtypes: Sequence[DType], shapes: Sequence[Dims]) -> Sizes:
        """The sizes that feeds give. Refuses feeds that are not of the inputs' types, or that break a requirement."""
        program = self._program
        sizes = Sizes(Binding(), program.assumptions, program.requirements)
        try:
            sizes.binding.solve([(size, shapes[index][axis]) for size, (index, axis) in self._axes.items()])
            as_declared = [(x.dtype, x.shape) for x in self._inputs.evaluate(sizes.binding)] == [*zip(dtypes, shapes)]
        except (LookupError, ZeroDivisionError):
            as_declared = False
        if not as_declared:  # the slow way, which takes unknown ranks and words the errors
            sizes.take_feeds(program.inputs, dtypes, shapes)
        if not all(sizes.holds(premise.condition) for premise in self._premises):
            raise BrokenPremise
        sizes.check()
        return sizes

    def infer(self, segment: Segment, sizes: Sizes) -> Shapes:
        """The segment's shapes: from its formulas, and from the operators' rules where those do not tell."""
        shapes = Shapes(sizes)
        if segment.unsettled or segment.by_rule or not sizes.formulas_hold:
            sizes = shapes.sizes = sizes.copy(segment.forgotten)
            _run_rules(segment, shapes)
        if shapes.wanted:
            return shapes
        if sizes.formulas_hold:
            ruled = [info_of(sizes.tensor(tensor)) for tensor in segment.without_formula]
            shapes.infos = self._formulas[segment].evaluate(sizes.binding, ruled)
        else:
            shapes.infos = tuple(buffer and info_of(sizes.tensor(buffer.tensor)) for buffer in segment.buffers)
        return shapes

    def with_values(self, shapes: Shapes, values: Sequence[HostArray]) -> Sizes:
        """The sizes to infer from again, once the wanted values have been read."""
        sizes = shapes.sizes.copy()
        for buffer, value in zip(shapes.wanted, values):
            sizes.concrete[buffer.tensor] = Tensor.constant(buffer.tensor.name, value.copy())
        return sizes

    def measure(self, segment: Segment, shapes: Shapes, real: Sequence[Dims]) -> Sizes:
        """The sizes after a segment whose last node has made outputs of these shapes."""
        assert segment.unsettled and shapes.awaited
        verify_shapes(*shapes.awaited, real)
        sizes = shapes.sizes.copy()
        sizes.take_outputs(segment.unsettled, list(map(with_shape, segment.unsettled.outputs, real)))
        return sizes


def _run_rules(segment: Segment, shapes: Shapes) -> None:
    """Add to `shapes` what the operators' rules say on concrete shapes, for the nodes that need it."""
    sizes, last = shapes.sizes, segment.unsettled
    for step in segment.by_rule if sizes.formulas_hold else segment.steps:
        if step.node and step.node is not last:
            again = _infer_again(step.node, sizes, Knowledge())
            outputs: Sequence[Tensor] = again.outputs
            if not all(tensor.type.is_static for tensor in outputs):
                raise InferenceError(f"{again.label}: its rule gives shapes for formulas, but not for this run's sizes")
            if step.action in ("formulas", "rule") and any(tensor.data is None for tensor in outputs):
                outputs = [Tensor.constant(tensor.name, value) for tensor, value in zip(outputs, compute(again))]
            sizes.concrete.update(zip(step.node.outputs, outputs))
    if last is None:
        return
    again = _infer_again(last, sizes, knowledge := Knowledge())
    asked = [(segment.steps[-1].inputs[index], again.inputs[index]) for index in again.wanted]
    shapes.wanted = [buffer for buffer, now in asked if buffer and now and small_shape(now.type) is not None]
    if all(tensor.type.is_static for tensor in again.outputs) and not shapes.wanted:
        sizes.take_outputs(last, again.outputs)
    else:
        sizes.concrete.update(zip(last.outputs, again.outputs))
        shapes.awaited = again, knowledge


def _infer_again(node: Node, sizes: Sizes, knowledge: Knowledge) -> Node:
    inputs = [tensor and sizes.tensor(tensor) for tensor in node.inputs]
    return infer_node(knowledge, node.op, inputs, node.name, len(node.outputs), node.origin)
