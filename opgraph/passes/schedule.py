"""The records of a schedule: all that the executor can know of a program before it sees concrete sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal

import attrs

from opgraph.backends.choice import Candidates
from opgraph.backends.copying import Copy
from opgraph.backends.device import Array, Device
from opgraph.ir import Node, Program, Tensor


@attrs.define(eq=False)
class Block:
    """A stretch of a device's arena. Buffers that are never alive together take turns in it."""

    device: Device


@attrs.define(eq=False, slots=False)
class Buffer:
    """A tensor on one device. Its storage says where its array comes from:

    - "constant": the tensor's own data, uploaded once;
    - "sizes": values that infer computes, uploaded at resize;
    - "arena": a block of the arena;
    - "run": an array of each run's own, for a feed, a result, or what a later segment reads.
    """

    tensor: Tensor
    device: Device
    storage: Literal["constant", "sizes", "arena", "run"]
    base: Buffer | None = None  # for a view: the buffer whose memory it sees in another shape
    block: Block | None = None

    @functools.cached_property
    def uploaded(self) -> Array:
        """A constant's array on the device, which all runs share."""
        assert self.tensor.data is not None
        return self.device.upload(self.tensor.data)


@attrs.define(eq=False)
class Step:
    """A node or a copy, placed on a device.

    Only the action "launch" runs a kernel. A "view" reshapes its input in place. Infer gives the outputs of the other
    two: from the "formulas" of their elements, or from the operator's "rule" where no exact formula exists.
    """

    action: Literal["launch", "view", "formulas", "rule"]
    node: Node | None  # None for a copy
    kernels: Candidates | Copy | None = None
    inputs: Sequence[Buffer | None] = ()
    outputs: Sequence[Buffer] = ()
    twin: Step | None = None  # the first step that is the same as this one but for its constants' values

    @property
    def is_unsettled(self) -> bool:
        """Whether formulas do not give its outputs' shapes, so that its rule must run again on concrete ones."""
        return self.node is not None and not self.node.is_settled

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for buffer in (*self.inputs, *self.outputs) if buffer]


@attrs.frozen(eq=False)
class Launch:
    """A step that runs a kernel, with what resize needs to find its operands quickly."""

    step: Step
    kernels: Candidates | Copy
    arity: int  # the number of inputs
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # its inputs and outputs, from one item for each of the buffers
    pick_varying: Callable[[Sequence[Any]], Sequence[Any]]  # the same, less the constants
    kind: Step  # the same for steps that differ only in their constants, as those of repeated layers do
    has_constants: bool
    late: Sequence[tuple[int, Buffer]]  # the operands that are each run's own, with their positions
    scratch: Block  # for its workspace


@attrs.frozen(eq=False)
class Segment:
    """Steps whose shapes are all known before the first is launched. A step whose own may depend on data is alone."""

    steps: Sequence[Step]
    launches: Sequence[Launch]
    # Of buffers that always have the same array, only one is listed. The last is None, for omitted optional inputs.
    buffers: Sequence[Buffer | None]
    users: Sequence[Sequence[int]]  # for each buffer, the numbers of the launches that read or write it
    blocks: Sequence[Block]
    made: Sequence[tuple[int, Buffer]]  # the "run" buffers that it makes, with their numbers
    expired: Sequence[Buffer]  # the "run" buffers that the segment before was the last to read
    no_longer_read: Container[Tensor]  # the tensors likewise
    by_rule: Sequence[Step]  # its steps whose action is "rule"
    unsettled: Node | None  # its last node, if that one's rule must run again on concrete shapes
    without_formula: Sequence[Tensor]  # those of its tensors whose shapes or values come from such rules


@attrs.frozen(eq=False)
class Schedule:
    program: Program
    device: Device
    feeds: Sequence[Buffer]
    results: Sequence[Buffer]
    segments: Sequence[Segment]


def picker(numbers: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """A function that takes these items of a sequence, as a sequence however few they are."""
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return operator.itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))
