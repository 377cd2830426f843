"""Infer: from the feeds to the sizes, and from the sizes to the shape of each buffer of a segment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from opgraph.backends.device import HostArray
from opgraph.backends.evaluate import compute
from opgraph.backends.kernel import TensorInfo
from opgraph.dims import Binding, Expr
from opgraph.dtypes import DType
from opgraph.errors import InferenceError
from opgraph.executor.formulas import Formulas, info_of, shaped
from opgraph.executor.sizes import Dims, Sizes, verify_shapes, with_shape
from opgraph.infer.engine import infer_node
from opgraph.infer.folding import small_shape
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.requirements import check_requirements
from opgraph.ir import Node, Requirement, Tensor
from opgraph.passes.labels import breaks_a_label
from opgraph.passes.schedule import Buffer, Schedule, Segment


class BrokenAssumption(Exception):
    """The feeds break an assumption that the program's rewrites rest on. No kernel has run yet."""


class BrokenLabel(BrokenAssumption):
    """The feeds contradict a formula that was only the name of a dim."""


@attrs.define(eq=False)
class Shapes:
    """What infer found for one segment."""

    sizes: Sizes
    infos: Sequence[Any] = ()  # a TensorInfo for each of its buffers, with the shape None where that depends on data
    values_needed: Sequence[Buffer] = ()  # if there are any, there are no infos yet: a rule must see these values first
    depend_on_data: tuple[Node, Knowledge] | None = None  # if the last node's shapes do: what its rule says of them


class Inference:
    """Works out the sizes and shapes of a schedule's runs. Its program was rewritten on the `trusted` assumptions."""

    def __init__(self, schedule: Schedule, trusted: Sequence[Requirement]) -> None:
        self._program, self._trusted = schedule.program, trusted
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
            if program.labels and breaks_a_label(program, shapes):
                raise BrokenLabel
            sizes.take_feeds(program.inputs, dtypes, shapes)
            if not sizes.formulas_hold:  # some symbols have no value, so `check` will pass over their requirements
                check_requirements(program, shapes)
        if not all(sizes.holds(assumption.condition) for assumption in self._trusted):
            raise BrokenAssumption
        sizes.check()
        return sizes

    def infer(self, segment: Segment, sizes: Sizes) -> Shapes:
        """The shape of each of the segment's buffers.

        Formulas give them, but for three cases, in which an operator's *rule* (its `infer_shape`) runs again:
        arithmetic on sizes that has no exact formula (`by_rule`); a node that needs real shapes or values to tell its
        own (`unsettled`); and every node, once the run has broken an assumption that the formulas rest on.
        """
        shapes = Shapes(sizes)
        if segment.unsettled or segment.by_rule or not sizes.formulas_hold:
            sizes = shapes.sizes = sizes.copy(segment.no_longer_read)
            _rerun_settled(segment, sizes)
            if segment.unsettled:
                _rerun_unsettled(segment.unsettled, segment.steps[-1].inputs, shapes)
        if shapes.values_needed:
            return shapes
        if sizes.formulas_hold:
            ruled = [info_of(sizes.tensor(tensor)) for tensor in segment.without_formula]
            shapes.infos = self._formulas[segment].evaluate(sizes.binding, ruled)
        else:
            shapes.infos = tuple(buffer and _info_by_rule(buffer, sizes) for buffer in segment.buffers)
        return shapes

    def with_values(self, shapes: Shapes, values: Sequence[HostArray]) -> Sizes:
        """The sizes to infer from again, once the needed values have been read."""
        sizes = shapes.sizes.copy()
        for buffer, value in zip(shapes.values_needed, values):
            sizes.concrete[buffer.tensor] = Tensor.constant(buffer.tensor.name, value.copy())
        return sizes

    def measure(self, segment: Segment, shapes: Shapes, real: Sequence[Dims]) -> Sizes:
        """The sizes after a segment whose last node has made outputs of these shapes."""
        assert segment.unsettled and shapes.depend_on_data
        verify_shapes(*shapes.depend_on_data, real)
        sizes = shapes.sizes.copy()
        sizes.take_outputs(segment.unsettled, list(map(with_shape, segment.unsettled.outputs, real)))
        return sizes


def _rerun_settled(segment: Segment, sizes: Sizes) -> None:
    """Record in `sizes` what the rules give for arithmetic on sizes, or for all nodes if the formulas do not hold."""
    for step in segment.by_rule if sizes.formulas_hold else segment.steps:
        if step.node and not step.is_unsettled:
            again = _infer_again(step.node, sizes, Knowledge())
            outputs: Sequence[Tensor] = again.outputs
            if not all(tensor.type.is_static for tensor in outputs):
                raise InferenceError(f"{again.label}: its rule gives shapes for formulas, but not for this run's sizes")
            if step.action in ("formulas", "rule") and any(tensor.data is None for tensor in outputs):
                outputs = [Tensor.constant(tensor.name, value) for tensor, value in zip(outputs, compute(again))]
            sizes.concrete.update(zip(step.node.outputs, outputs))


def _rerun_unsettled(node: Node, inputs: Sequence[Buffer | None], shapes: Shapes) -> None:
    """Record in `shapes` what the node's rule answers: that it needs values, its shapes, or that data decides them."""
    knowledge = Knowledge()  # takes the fresh sizes that the rule makes, with their bounds
    again = _infer_again(node, shapes.sizes, knowledge)
    asked = [(inputs[index], again.inputs[index]) for index in again.wanted]
    # A rule sees the values only of tensors that are small.
    shapes.values_needed = [buffer for buffer, x in asked if buffer and x and small_shape(x.type) is not None]
    if all(tensor.type.is_static for tensor in again.outputs) and not shapes.values_needed:
        shapes.sizes.take_outputs(node, again.outputs)
    else:
        shapes.sizes.concrete.update(zip(node.outputs, again.outputs))
        shapes.depend_on_data = again, knowledge


def _info_by_rule(buffer: Buffer, sizes: Sizes) -> TensorInfo:
    """A buffer in the arena may stand for several tensors, so it has no values even if the rules found some."""
    info = info_of(sizes.tensor(buffer.tensor))
    return shaped(info.dtype, info.shape) if buffer.storage == "arena" else info


def _infer_again(node: Node, sizes: Sizes, knowledge: Knowledge) -> Node:
    inputs = [tensor and sizes.tensor(tensor) for tensor in node.inputs]
    return infer_node(knowledge, node.op, inputs, node.name, len(node.outputs), node.origin)
