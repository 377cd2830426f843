"""The operator of a node that was loaded from a file and that opgraph cannot run."""

from __future__ import annotations

from typing import Any

from opgraph.dtypes import DType
from opgraph.infer.context import Context
from opgraph.infer.operand import Operand
from opgraph.infer.primitive import Primitive
from opgraph.infer.signature import Signature


class Foreign(Primitive):
    """Lets inference go on past a node, and keeps what is needed to name it and to write it back.

    It is not registered, and `compile` refuses a graph whose outputs need one.
    """

    domain: str
    op_type: str
    version: int  # of the domain
    why: str  # it cannot run, and what the user can do about that
    attributes: Any = ()  # as the file had them
    slots: tuple[bool, ...] = ()  # which of the node's inputs were given; any further operands are read by subgraphs
    output_dtypes: Any = ()
    shape: Any = None  # of a constant
    keeps_shape: bool = False  # its one output has the shape of its first input

    def __attrs_post_init__(self) -> None:
        vars(self)["op_name"] = f"{self.domain}::{self.op_type}" if self.domain else self.op_type

    def infer_shape(self, ctx: Context, *inputs: Operand) -> list[Any]:
        return [inputs[0].shape if self.keeps_shape else self.shape] * len(self.output_dtypes)

    def infer_type(self, ctx: Context, *inputs: Operand) -> tuple[DType, ...]:
        return tuple(self.output_dtypes)

    def format_attributes(self) -> list[str]:
        return [f"{attribute.name}=..." for attribute in self.attributes]

    foldable = False
    signature = Signature.read(infer_shape, {})
