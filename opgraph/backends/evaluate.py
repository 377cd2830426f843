"""Runs one operator on small host arrays, for inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import HostArray, find_device
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor, TensorType

_PLAIN = Settings(tuned=False)


def evaluate(op: Primitive, arrays: Sequence[HostArray | None], types: Sequence[TensorType]) -> list[HostArray] | None:
    """The outputs, which have these static types; or None if no plain kernel gives them. A run will say why."""
    outputs = [np.empty(type.static_shape, type.dtype) for type in types]
    if not any(output.size for output in outputs):
        return outputs
    inputs = tuple(None if array is None else Tensor.constant("", array) for array in arrays)
    node = Node("", op, inputs, tuple(Tensor("", type) for type in types))
    infos = [None if array is None else TensorInfo(array.dtype, array.shape, array) for array in arrays]
    try:
        chosen = Candidates(node, _PLAIN, _no_subgraphs).resized(infos, [TensorInfo(y.dtype, y.shape) for y in outputs])
        workspace: list[Any] = [np.empty(type.static_shape, type.dtype) for type in chosen.workspace]
        with np.errstate(all="ignore"):
            chosen.kernel.launch(arrays, workspace, outputs, find_device("cpu").open_stream(1))
    except Exception:
        return None
    return outputs


def _no_subgraphs(program: Program) -> NoReturn:
    raise Decline("subgraphs do not run during inference")
