"""Runs one operator on small host arrays, for inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from opgraph.backends.array.common import View
from opgraph.backends.choice import Candidates, Settings, failure, kernels_for
from opgraph.backends.device import HostArray, find_device
from opgraph.backends.function import FunctionKernel
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor, TensorType

_PLAIN = Settings(tuned=False)
_STATELESS = (FunctionKernel, View)
_STREAM = find_device("cpu").open_stream(1)


def evaluate(op: Primitive, arrays: Sequence[HostArray | None], types: Sequence[TensorType]) -> list[HostArray] | None:
    """The outputs, which have these static types; or None if no plain kernel gives them. A run will say why."""
    try:
        return _launch(op, arrays, types)
    except Exception:
        return None


def compute(node: Node) -> list[HostArray]:
    """The outputs of a node whose inputs are constants. If its kernel fails, the error names the node."""
    try:
        return _launch(node.op, [x and x.data for x in node.inputs], [y.type for y in node.outputs])
    except Exception as error:
        raise failure(node, "array", error) from error


def _launch(op: Primitive, arrays: Sequence[HostArray | None], types: Sequence[TensorType]) -> list[HostArray]:
    outputs = [np.empty(type.static_shape, type.dtype) for type in types]
    if any(output.size for output in outputs):
        kernel, workspace = _plain_kernel(op, arrays, outputs)
        _STREAM.run(lambda _: kernel.launch(arrays, workspace, outputs, _STREAM) or [], ())
    return outputs


def _plain_kernel(op: Primitive, arrays: Sequence[Any], outputs: Sequence[HostArray]) -> tuple[Any, list[HostArray]]:
    first = next(iter(kernels_for(op.op_name, "cpu", _PLAIN)), None)
    if first and first.is_builtin and first.dtypes is None and type(kernel := first.factory()) in _STATELESS:
        kernel.op = op  # most shape arithmetic comes this way, where choosing would cost more than computing
        return kernel, []
    inputs = tuple(None if array is None else Tensor.constant("", array) for array in arrays)
    node = Node("", op, inputs, tuple(Tensor("", TensorType(y.dtype, y.shape)) for y in outputs))
    infos = [None if array is None else TensorInfo(array.dtype, array.shape, array) for array in arrays]
    chosen = Candidates(node, _PLAIN, _no_subgraphs).resized(infos, [TensorInfo(y.dtype, y.shape) for y in outputs])
    return chosen.kernel, [np.empty(type.static_shape, type.dtype) for type in chosen.workspace]


def _no_subgraphs(program: Program) -> NoReturn:
    raise Decline("subgraphs do not run during inference")
