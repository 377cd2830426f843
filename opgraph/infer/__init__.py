"""Operators' inferer classes, what their rules may ask, and the engine that runs the rules."""

from opgraph.infer.attributes import DTypeAttribute, Flag
from opgraph.infer.context import Context
from opgraph.infer.operand import Operand
from opgraph.infer.primitive import Primitive, register_op

__all__ = ["Context", "DTypeAttribute", "Flag", "Operand", "Primitive", "register_op"]
