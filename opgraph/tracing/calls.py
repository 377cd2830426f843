"""The arguments of one call of a jitted function: which are arrays, where they are, and of which library."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opgraph.builder import Graph, Value
from opgraph.dims import Binding, Condition, Expr, Real
from opgraph.dtypes import BFLOAT16, DType, as_dtype
from opgraph.errors import FeedError, GraphError
from opgraph.tracing.trees import flatten

_CUDA = 2  # DLDeviceType


class Call:
    """Tuples, lists and dicts among the arguments are taken apart. Each leaf is an array, or fixed for the trace."""

    def __init__(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.leaves, self.structure = flatten((arguments, keywords))
        self.is_symbolic = any(isinstance(x, Value | Expr | Real | Condition) for x in self.leaves)
        self.arrays = {place: x for place, x in enumerate(self.leaves) if _is_array(x)}

    @property
    def kind(self) -> Hashable:
        """Equal for calls that one trace can serve, unless it branched on a size."""
        described = (
            (dtype_of(x), x.ndim) if place in self.arrays else identity_of(x) for place, x in enumerate(self.leaves)
        )
        return self.structure, *described

    @property
    def device(self) -> str:
        """The GPU, if an array is on one."""
        return next((getattr(x, "__opgraph_device__", "gpu") for x in self.arrays.values() if _is_on_gpu(x)), "cpu")

    def binding(self, g: Graph) -> Binding:
        """This call's value for each size of the inputs of its trace."""
        pairs = (zip(tensor.type.shape or (), x.shape) for tensor, x in zip(g.draft.inputs, self.arrays.values()))
        return Binding({str(symbol): int(size) for pair in pairs for symbol, size in pair})

    def handed_back(self, results: list[Any]) -> list[Any]:
        """The results of a run, as arrays of the arguments' library."""
        model = next((x for x in self.arrays.values() if not isinstance(x, np.ndarray | np.generic)), None)
        torch = sys.modules.get("torch")
        if torch and isinstance(model, torch.Tensor):
            return [
                torch.from_dlpack(x.view(np.int16)).view(torch.bfloat16)
                if x.dtype == BFLOAT16
                else torch.from_dlpack(x)
                for x in results
            ]
        if model is not None and hasattr(model, "__array_namespace__"):
            return [x if type(x) is type(model) else model.__array_namespace__().from_dlpack(x) for x in results]
        return results


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.number | np.bool_ | BFLOAT16.type) or hasattr(type(x), "__dlpack__")


def _is_on_gpu(x: Any) -> bool:
    return not isinstance(x, np.ndarray | np.generic) and x.__dlpack_device__()[0] == _CUDA


def dtype_of(array: Any) -> DType:
    dtype = array.dtype
    try:
        return as_dtype(dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch."))
    except GraphError as error:
        raise FeedError(f"an argument cannot be traced: {error}") from None


def identity_of(x: Any) -> tuple[Any, Any]:
    """Equal only for arguments that act alike: 1 is not True, 0.0 is not -0.0, and NaN is itself."""
    try:
        hash(x)
    except TypeError:
        raise FeedError(f"an argument must be an array, or hashable; got a {type(x).__name__}") from None
    return type(x), x.hex() if isinstance(x, float) else x
