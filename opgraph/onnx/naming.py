"""How ONNX's domains and operator types map to registered names."""

from __future__ import annotations

from opgraph import dtypes
from opgraph.infer import Primitive

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # registered operators have this opset's meaning
FIRST_IR_WITH_DEFAULTS = 4  # until then, every initializer had to be listed as an input

CODES = {dtype: code for code, dtype in dtypes.ONNX_CODES.items()}

OWN_DOMAIN = "ai.opgraph"  # of operators that ONNX lacks, and of those that users register without a domain
OWN_VERSION = 1
MICROSOFT = "com.microsoft"  # of onnxruntime's operators

# ONNX's operators whose plain names belong to founding operators.
RENAMED = {"MaxPool": "MaxPoolND", "Unique": "UniqueND"}

# The reductions whose axes became an input in opset 18. ReduceSum's did in 13.
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"


def plain_domain(domain: str) -> str:
    """The standard domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def is_onnxruntimes(inferer: type[Primitive]) -> bool:
    """Whether an operator is the built-in one for a name in onnxruntime's domain."""
    return inferer.op_name.startswith(f"{MICROSOFT}::") and inferer.__module__.startswith("opgraph.")


def registered_name(domain: str, op_type: str) -> str:
    if not domain:
        return RENAMED.get(op_type, op_type)
    return op_type if domain == OWN_DOMAIN else f"{domain}::{op_type}"
