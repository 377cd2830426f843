"""ONNX, the only file format. Opset history stops here."""

from opgraph.onnx.annotation import annotate
from opgraph.onnx.backend import Backend
from opgraph.onnx.loading import load
from opgraph.onnx.saving import save

__all__ = ["Backend", "annotate", "load", "save"]
