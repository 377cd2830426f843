"""ONNX, the only file format. Opset history stops here."""

from opgraph.onnx.backend import Backend
from opgraph.onnx.loading import load

__all__ = ["Backend", "load"]
