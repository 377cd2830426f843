"""Plain records: types, tensors, nodes, programs, and their text form. Knows no operator."""

from opgraph.ir.elements import Element, Ratio
from opgraph.ir.program import Body, Node, Program, Requirement, Tensor, Unknown
from opgraph.ir.types import Shape, TensorType

__all__ = ["Body", "Element", "Node", "Program", "Ratio", "Requirement", "Shape", "Tensor", "TensorType", "Unknown"]
