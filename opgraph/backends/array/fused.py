"""A fused chain as the plain kernels of its links, one after another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.array.common import array_kernel
from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import Array, Stream
from opgraph.backends.expressions import value_dtypes
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import DType
from opgraph.ir import Node, Tensor, TensorType
from opgraph.ops.fused import Fused


@array_kernel("_Fused")
class Chain(KernelMod):
    op: Fused

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        built_in = {link.op.op_name: "array" for link in self.op.links}  # whatever has been registered since the fusion
        plain = Settings(self.device.name, kernels=built_in)
        self._dtypes = value_dtypes(self.op, (x.dtype for x in inputs))
        tensors = [Tensor("", TensorType(dtype, None)) for dtype in self._dtypes]
        self._candidates = []
        for link, result in zip(self.op.links, tensors[len(inputs) :]):
            operands = tuple(None if number is None else tensors[number] for number in link.operands)
            self._candidates.append(Candidates(Node(link.name, link.op, operands, (result,)), plain, self.compile))
        self._last_reader = {number: link for link in self.op.links for number in link.operands}

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[TensorType]:
        """Links take turns with the workspace, so a long chain needs no more memory than its nodes would."""
        [y], values = outputs, list(inputs)
        # Where each value is among the inputs, the workspace, the output and a final None.
        places: dict[int | None, int] = {None: -1} | {number: number for number in range(len(inputs))}
        workspace: list[TensorType] = []
        free: dict[tuple[DType, tuple[int, ...]], list[int]] = {}
        self._links: list[tuple[KernelMod, Any, Callable[[Any], tuple[Array, ...]]]] = []
        for link, candidates in zip(self.op.links, self._candidates):
            operands = [None if number is None else values[number] for number in link.operands]
            shapes = {x.shape for x in operands if x}
            shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
            kind = self._dtypes[len(values)], shape[max(len(shape) - len(y.shape), 0) :]
            if link is self.op.links[-1]:
                place = -2
            elif free.get(kind):
                place = free[kind].pop()
            else:
                place = len(inputs) + len(workspace)
                workspace.append(TensorType(*kind))
            places[len(values)] = place
            values.append(TensorInfo(*kind))
            for number in set(link.operands):
                if number is not None and number >= len(inputs) and self._last_reader[number] is link:
                    free.setdefault((values[number].dtype, values[number].shape), []).append(places[number])
            kernel = candidates.resized(operands, values[-1:]).kernel
            ufunc = getattr(self.device.xp, kernel.ufunc) if hasattr(kernel, "ufunc") else None
            self._links.append((kernel, ufunc, operator.itemgetter(*[places[n] for n in link.operands], place)))
        return workspace

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        values = (*inputs, *workspace, *outputs, None)
        for kernel, ufunc, places in self._links:
            arrays = places(values)
            if ufunc is None:
                kernel.launch(arrays[:-1], (), arrays[-1:], stream)
            else:
                ufunc(*arrays)

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        values = (*inputs, *workspace, *outputs, None)
        calls = [kernel.bind(at(values)[:-1], (), at(values)[-1:], stream) for kernel, _, at in self._links]
        return calls[0] if len(calls) == 1 else functools.partial(_call_all, calls)


def _call_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()
