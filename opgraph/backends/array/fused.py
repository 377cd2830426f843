"""A fused chain as the plain kernels of its links, one after another: for tensors too small to compile for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.array.common import array_kernel
from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import Array, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import FLOAT32
from opgraph.ir import Node, Tensor, TensorType
from opgraph.ops.fused import Fused


@array_kernel("_Fused")
class Chain(KernelMod):
    op: Fused

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        built_in = {link.op.op_name: "array" for link in self.op.links}  # whatever has been registered since the fusion
        plain, tensor = Settings(self.device.name, kernels=built_in), Tensor("", TensorType(FLOAT32, None))
        self._candidates, self._places = [], []
        for result, link in enumerate(self.op.links, len(inputs)):
            operands = tuple(None if number is None else tensor for number in link.operands)
            self._candidates.append(Candidates(Node(link.name, link.op, operands, (tensor,)), plain, self.compile))
            # From all values and a final None, a link's operands and then its result.
            self._places.append(operator.itemgetter(*[-1 if n is None else n for n in link.operands], result))

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[TensorType]:
        values, rank = list(inputs), len(outputs[0].shape)
        self._links: list[tuple[KernelMod, Any, Callable[[Any], tuple[Array, ...]]]] = []
        for link, candidates, places in zip(self.op.links, self._candidates, self._places):
            operands = [None if number is None else values[number] for number in link.operands]
            shape = np.broadcast_shapes(*[x.shape for x in operands if x])
            values.append(TensorInfo(FLOAT32, shape[len(shape) - rank :] if len(shape) > rank else shape))
            kernel = candidates.resized(operands, values[-1:]).kernel
            ufunc = getattr(self.device.xp, kernel.ufunc) if hasattr(kernel, "ufunc") else None
            self._links.append((kernel, ufunc, places))
        return [TensorType(FLOAT32, x.shape) for x in values[len(inputs) : -1]]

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
