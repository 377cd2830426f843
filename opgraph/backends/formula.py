"""The kernel that runs an operator's expansion, where that could not be inlined. Users know it as "formula"."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence

from opgraph.backends.device import Array, Stream
from opgraph.backends.function import store
from opgraph.backends.kernel import Decline, KernelMod, TensorInfo
from opgraph.builder.draft import Draft
from opgraph.builder.graph import build_expansion
from opgraph.errors import InferenceError, UnsupportedError
from opgraph.registry import KernelRecord


class FormulaKernel(KernelMod):
    """Builds the expansion for the concrete shapes, and runs it as a graph of its own."""

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        with contextlib.suppress(InferenceError, Decline):  # some expansions take only concrete shapes
            trial = copy.copy(self)
            trial.resize(inputs, outputs)
            trial._run.warm_up()

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        draft = Draft()
        self._fed = [index for index, x in enumerate(inputs) if x is not None and x.data is None]
        tensors = [
            x and (draft.add_input(f"input {i}", x.dtype, x.shape) if x.data is None else draft.add_constant(x.data))
            for i, x in enumerate(inputs)
        ]
        try:
            body = build_expansion(draft.knowledge, self.op, tensors, self.op.op_name)
        except UnsupportedError as error:
            raise Decline(str(error)) from error
        draft.nodes.extend(body.nodes)
        draft.outputs.update((str(index), tensor) for index, tensor in enumerate(body.outputs[: len(outputs)]))
        self._run = self.compile(draft.program())

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        store(self._run([inputs[index] for index in self._fed]), outputs)


FORMULA = KernelRecord("formula", FormulaKernel, None, 0, __name__)
