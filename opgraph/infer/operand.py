"""An input as a rule sees it."""

from __future__ import annotations

from typing import final

from opgraph import dims
from opgraph.dims import Expr, Size
from opgraph.dims.condition import SymbolicShape
from opgraph.ir import Shape, Tensor


class RankUnknown(Exception):
    """A rule read the shape of an operand whose rank is unknown. The engine puts the rule off until resize."""


@final
class Operand:
    """One input of the node being inferred. `name` is the rule's parameter, which errors quote."""

    __slots__ = ("_tensor", "dtype", "name", "type", "was_opened")

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self._tensor, self.type, self.dtype = name, tensor, tensor.type, tensor.type.dtype
        self.was_opened = False  # the rule looked past the type, so its answer may depend on the values

    @property
    def tensor(self) -> Tensor:
        self.was_opened = True
        return self._tensor

    @property
    def has_rank(self) -> bool:
        """Whether the rank is known. A rule that asks first can say something of the outputs even when it is not."""
        return self.type.shape is not None

    @property
    def shape(self) -> Shape:
        shape = self.type.shape
        if shape is None:
            raise RankUnknown(self.name)
        return SymbolicShape(shape) if Expr in map(type, shape) else shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return dims.product(self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"
