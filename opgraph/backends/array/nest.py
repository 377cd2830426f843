"""A nest as the plain kernel of its chain, on views of the inputs, followed by the sum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.array.common import array_kernel, widened
from opgraph.backends.array.fused import Chain
from opgraph.backends.device import Array, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.ir import TensorType
from opgraph.ops import ReduceMean
from opgraph.ops.nest import Nest


@array_kernel("_Nest")
class Steps(Chain):
    op: Nest

    bind = KernelMod.bind  # the chain's own would skip the views and the sum

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[TensorType]:
        boxes = [self.op.ranges(number, x.shape) for number, x in enumerate(inputs)]
        self._indices = [(*(slice(kept.start, kept.stop) for kept in box), ...) for box in boxes]
        parts = [
            TensorInfo(x.dtype, tuple(map(len, box))) if cuts else x
            for x, box, cuts in zip(inputs, boxes, self.op.boxes)
        ]
        if self.op.total is None:
            return super().resize(parts, outputs)
        terms = TensorInfo(outputs[0].dtype, np.broadcast_shapes(*(x.shape for x in parts)))
        return [*super().resize(parts, [terms]), TensorType(terms.dtype, terms.shape)]

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        parts = [x[index] for x, index in zip(inputs, self._indices)]
        if self.op.total is None:
            super().launch(parts, workspace, outputs, stream)
            return
        super().launch(parts, workspace[:-1], workspace[-1:], stream)
        sums = widened(workspace[-1]).sum(axis=-1, keepdims=True).reshape(outputs[0].shape)
        outputs[0][...] = sums / workspace[-1].shape[-1] if isinstance(self.op.total, ReduceMean) else sums
