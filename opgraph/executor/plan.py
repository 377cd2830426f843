"""The records of a plan: what to launch, and on which memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs

from opgraph.backends.choice import Chosen
from opgraph.backends.device import Array, Device, HostArray
from opgraph.dtypes import DType
from opgraph.ir import Node, Tensor

if TYPE_CHECKING:
    from opgraph.executor.planner import Planner


@attrs.define(eq=False)
class Memory:
    """It is a constant if it has `data`; a run's own array if it is `loose`; and otherwise part of the arena."""

    device: Device
    size: int  # in bytes
    data: Array | None = None
    loose: bool = False  # a feed, a result, an output that depends on data, or what a later stage reads
    offset: int = 0

    @property
    def is_in_arena(self) -> bool:
        return self.data is None and not self.loose


@attrs.define(eq=False)
class Buffer:
    """Memory seen as an array."""

    memory: Memory
    dtype: DType
    shape: Any  # a tuple of ints; None while it depends on data
    tensor: Any = None  # the Tensor that it holds; None for workspace
    is_view: bool = False  # of another shape than the memory's own array
    value: HostArray | None = None  # if it is known before the run

    @classmethod
    def new(cls, device: Device, dtype: DType, shape: Any, tensor: Tensor | None = None) -> Buffer:
        if shape is None:
            return cls(Memory(device, 0, loose=True), dtype, None, tensor)
        return cls(Memory(device, math.prod(shape) * dtype.itemsize), dtype, shape, tensor)

    @property
    def size(self) -> int:
        """In bytes."""
        size: int = math.prod(self.shape) * self.dtype.itemsize
        return size

    def view(self, shape: tuple[int, ...], tensor: Tensor) -> Buffer:
        return Buffer(self.memory, self.dtype, shape, tensor, is_view=True)


@attrs.define(eq=False)
class Step:
    node: Node | None  # None for a copy
    chosen: Chosen
    inputs: Sequence[Buffer | None]
    workspace: Sequence[Buffer]
    outputs: Sequence[Buffer]


@attrs.define(eq=False)
class Stage:
    """The steps up to the end of the graph, or up to where resize needs something that only a run can tell."""

    steps: list[Step] = attrs.Factory(list)
    notes: dict[Node, str] = attrs.Factory(dict)  # for nodes that need no launch
    arenas: dict[Device, int] = attrs.Factory(dict)  # in bytes
    results: Sequence[Buffer] = ()
    is_regular: bool = True  # the formulas gave every shape and value, none empty, so other shapes take the same steps

    # Unless it is the last: the next stage depends on the shapes of some buffers and the contents of others.
    measured: Sequence[Buffer] = ()
    read: Sequence[Buffer] = ()
    planner: Planner | None = None
    token: object = attrs.Factory(object)  # stands for the stage in the keys of the next ones
