"""A tensor of a graph under construction."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from opgraph import dtypes
from opgraph.dtypes import DType
from opgraph.errors import GraphError, InferenceError
from opgraph.infer.operand import RankUnknown
from opgraph.ir import Shape, Tensor, TensorType

if TYPE_CHECKING:
    from opgraph.builder.graph import Graph


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        result: Value = self.graph.apply(op, *((other, self) if reflected else (self, other)))
        return result

    return method


class Value:
    """An input, a constant or a node's output. Python's operators on it add nodes, with ONNX's meaning."""

    __slots__ = ("graph", "tensor")
    __array_ufunc__ = None  # so that `array + value` comes here

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self.graph, self.tensor = graph, tensor

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> TensorType:
        return self.tensor.type

    @property
    def dtype(self) -> DType:
        return self.tensor.type.dtype

    @property
    def shape(self) -> Shape:
        """The sizes. None if the rank is unknown; in an operator's formula, that puts the formula off until resize."""
        shape = self.tensor.type.shape
        if shape is None and self.graph.is_formula:
            raise InferenceError(f"the rank of {self.name} is unknown") from RankUnknown()
        return shape  # type: ignore[return-value]

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")

    def __and__(self, other: Any) -> Value:
        return _binary("And" if self.dtype == dtypes.BOOL else "BitwiseAnd")(self, other)

    def __or__(self, other: Any) -> Value:
        return _binary("Or" if self.dtype == dtypes.BOOL else "BitwiseOr")(self, other)

    __rand__, __ror__ = __and__, __or__

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else _binary("Equal")(self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else ~(self == other)

    __hash__ = object.__hash__

    def __neg__(self) -> Value:
        return self._unary("Neg")

    def __abs__(self) -> Value:
        return self._unary("Abs")

    def __invert__(self) -> Value:
        return self._unary("Not" if self.dtype == dtypes.BOOL else "BitwiseNot")

    def __bool__(self) -> NoReturn:
        raise GraphError(f"{self.name} has no truth value until the graph runs; use Where to choose by it")

    def __repr__(self) -> str:
        return repr(self.tensor)

    def _unary(self, op: str) -> Value:
        result: Value = self.graph.apply(op, self)
        return result
