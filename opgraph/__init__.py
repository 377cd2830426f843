"""An operator registry and graph IR with symbolic shape inference, and an executor for NumPy and CuPy."""

import importlib
from typing import TYPE_CHECKING

from opgraph import _wiring, dims, dtypes, numpy, ops, registry  # noqa: F401
from opgraph.autodiff import grad, value_and_grad
from opgraph.backends.device import Device, Stream, register_device
from opgraph.backends.kernel import Decline, KernelMod, TensorInfo
from opgraph.backends.registration import register_kernel
from opgraph.builder import Graph, Value
from opgraph.editing import cost, rewrite, simplify
from opgraph.errors import (
    DeviceError,
    FeedError,
    GradientError,
    GraphError,
    InferenceError,
    KernelError,
    ModelError,
    NoKernelError,
    OpGraphError,
    RegistryError,
    RequirementError,
    SpecError,
    UndecidedError,
    UnsupportedError,
)
from opgraph.executor import Executable, compile
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.ir import Requirement, TensorType
from opgraph.tracing import cond, fori_loop, jit, scan, trace, while_loop

if TYPE_CHECKING:
    from opgraph import onnx as onnx
    from opgraph import testing as testing
    from opgraph.onnx import load, save
else:

    def __getattr__(name):
        """Importing ONNX is slow, so it waits until it is used."""
        if name == "testing":
            return importlib.import_module("opgraph.testing")
        if name not in ("onnx", "load", "save"):
            hint = "; it is opgraph.testing.check_op" * (name == "check_op")
            raise AttributeError(f"module 'opgraph' has no attribute {name!r}{hint}")
        module = importlib.import_module("opgraph.onnx")
        return module if name == "onnx" else getattr(module, name)


registry.plugins.enable()  # last, since they will import this package

__all__ = [
    "Context",
    "Decline",
    "Device",
    "DeviceError",
    "Executable",
    "FeedError",
    "GradientError",
    "Graph",
    "GraphError",
    "InferenceError",
    "KernelError",
    "KernelMod",
    "ModelError",
    "NoKernelError",
    "OpGraphError",
    "Operand",
    "Primitive",
    "RegistryError",
    "Requirement",
    "RequirementError",
    "SpecError",
    "Stream",
    "TensorInfo",
    "TensorType",
    "UndecidedError",
    "UnsupportedError",
    "Value",
    "compile",
    "cond",
    "cost",
    "dims",
    "dtypes",
    "fori_loop",
    "grad",
    "jit",
    "load",
    "numpy",
    "ops",
    "register_device",
    "register_kernel",
    "register_op",
    "registry",
    "rewrite",
    "save",
    "scan",
    "simplify",
    "trace",
    "value_and_grad",
    "while_loop",
]
