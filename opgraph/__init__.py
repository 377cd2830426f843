"""An operator registry and graph IR with symbolic shape inference, and an executor for NumPy and CuPy."""

from opgraph import _wiring, dims, dtypes, ops, registry  # noqa: F401
from opgraph.backends.kernel import Decline, KernelMod, TensorInfo
from opgraph.backends.registration import register_kernel
from opgraph.builder import Graph, Value
from opgraph.errors import (
    DeviceError,
    FeedError,
    GraphError,
    InferenceError,
    KernelError,
    OpGraphError,
    RegistryError,
    RequirementError,
    SpecError,
    UndecidedError,
)
from opgraph.executor import Executable, compile
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.ir import Requirement, TensorType

__all__ = [
    "Context",
    "Decline",
    "DeviceError",
    "Executable",
    "FeedError",
    "Graph",
    "GraphError",
    "InferenceError",
    "KernelError",
    "KernelMod",
    "OpGraphError",
    "Operand",
    "Primitive",
    "RegistryError",
    "Requirement",
    "RequirementError",
    "SpecError",
    "TensorInfo",
    "TensorType",
    "UndecidedError",
    "Value",
    "compile",
    "dims",
    "dtypes",
    "ops",
    "register_kernel",
    "register_op",
    "registry",
]
