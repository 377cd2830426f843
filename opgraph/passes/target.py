"""What the passes may do to a program, given the device and the settings that it is compiled for."""

from __future__ import annotations

import functools

from opgraph.backends.choice import Settings, kernels_for
from opgraph.backends.device import find_device
from opgraph.dtypes import DType
from opgraph.ir import Node
from opgraph.registry import KernelRecord


class Target:
    """No device in particular, as for a graph that is edited and then saved."""

    is_executor = False  # the executor evaluates formulas of the sizes without nodes, and takes no gradients

    def may_touch(self, node: Node) -> bool:
        """Whether a pass may replace a node. The shapes of an unsettled one are only known in a run."""
        return node.is_settled

    def may_make(self, node: Node) -> bool:
        """Whether a pass may add a node."""
        return self.can_run(node.op.op_name, *[x and x.type.dtype for x in node.inputs])

    def can_run(self, op_name: str, *dtypes: DType | None) -> bool:
        """Whether an operator is at hand for inputs of these dtypes. Internal ones cannot be saved."""
        return not op_name.startswith("_")

    def is_tuned(self, op_name: str, dtype: DType) -> bool:
        """Whether an operator has a tuned kernel for this dtype."""
        return self.tuned_kernel(op_name, dtype) is not None

    def tuned_kernel(self, op_name: str, dtype: DType) -> object:
        """The class of the first such kernel, or None."""
        return None


class DeviceTarget(Target):
    """A node is made only if the device has a kernel for it. One whose kernel the user chose or wrote stays."""

    is_executor = True

    def __init__(self, settings: Settings) -> None:
        self._settings, self._kind = settings, find_device(settings.device).kind
        self._is_ours, self.kernels = functools.cache(self._is_ours), functools.cache(self.kernels)  # type: ignore[method-assign]

    def may_touch(self, node: Node) -> bool:
        return node.is_settled and self._is_ours(node.op.op_name)

    def can_run(self, op_name: str, *dtypes: DType | None) -> bool:
        return self._is_ours(op_name) and bool(self.kernels(op_name, dtypes))

    def tuned_kernel(self, op_name: str, dtype: DType) -> object:
        return next((kernel.factory for kernel in self.kernels(op_name, (dtype,)) if kernel.priority > 0), None)

    def kernels(self, op_name: str, dtypes: tuple[DType | None, ...]) -> list[KernelRecord]:
        """The device's kernels that take these dtypes, if the operator does."""
        signature = self._settings.lookup(op_name).inferer.signature
        for index, dtype in enumerate(dtypes):
            if dtype is not None and dtype not in (signature.input_at(index).allowed or [dtype]):
                return []
        return [kernel for kernel in kernels_for(op_name, self._kind, self._settings) if kernel.takes(dtypes)]

    def _is_ours(self, op_name: str) -> bool:
        return op_name not in self._settings.kernels and not self._settings.lookup(op_name).users_kernels
