"""A tensor of a graph under construction, which behaves like a NumPy array."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opgraph import dims
from opgraph.dims import Size
from opgraph.dims.condition import SymbolicShape
from opgraph.dims.surroundings import note_graph
from opgraph.dtypes import DType
from opgraph.errors import GraphError, InferenceError
from opgraph.infer.operand import RankUnknown
from opgraph.ir import Shape, Tensor, TensorType

if TYPE_CHECKING:
    from opgraph.builder.graph import Graph

# NumPy's functions by name, such as "sum" and "linalg.norm". The next layer, opgraph.numpy, fills it.
NUMPY: dict[str, Callable[..., Any]] = {}

# The graph that takes an array made from nothing, such as `og.numpy.zeros(3)`: that of a trace, a rule or a function.
building: ContextVar[Graph] = ContextVar("building")


@contextlib.contextmanager
def building_in(g: Graph) -> Iterator[None]:
    token = building.set(g)
    try:
        yield
    finally:
        building.reset(token)


class MissingAttributeError(GraphError, AttributeError):
    """A value lacks an attribute. `hasattr` needs an AttributeError."""


class ScalarError(GraphError, TypeError):
    """A scalar has no length and no items. `np.iterable` needs a TypeError."""


class _Shape(SymbolicShape):
    __slots__ = ()

    def __contains__(self, size: object) -> bool:
        """`None in x.shape` is how array API code asks whether a size is unknown."""
        return size is None or super().__contains__(size)


def numpy_function(name: str) -> Callable[..., Any]:
    """The version of a NumPy function that adds nodes."""
    if name not in NUMPY:
        raise GraphError(f"numpy.{name} is not supported on the values of a graph")
    return NUMPY[name]


def _method(name: str) -> Callable[..., Value]:
    def method(self: Value, *arguments: Any, **keywords: Any) -> Value:
        result: Value = NUMPY[name](self, *arguments, **keywords)
        return result

    method.__doc__ = f"As `numpy.{name}`."
    return method


def _operator(name: str) -> Callable[[Value, Any], Value]:
    return _method(name)


def _operators(name: str) -> tuple[Callable[[Value, Any], Value], ...]:
    """The methods for `a + b`, for the same with the value on the right, and for `a += b`."""

    def reflected(self: Value, other: Any) -> Value:
        result: Value = NUMPY[name](other, self)
        return result

    def augmented(self: Value, other: Any) -> Value:
        result: Value = NUMPY["_augmented"](self, name, other)
        return result

    return _method(name), reflected, augmented


class Value:
    """An input, a constant or a node's output. Operators, indexing, methods and NumPy's functions on it add nodes."""

    __slots__ = ("aliases", "graph", "suspended", "tensor")

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self.graph, self.tensor = graph, tensor
        self.aliases: list[Value] | None = None  # the values that NumPy would keep in one memory, this one among them
        self.suspended: tuple[Tensor, Tensor] | None = None  # after `alias += y`: its own tensor, and that result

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
        """The sizes. None if the rank is unknown; in an operator's expansion, that puts it off until resize."""
        is_unknown = self.tensor.type.shape is None and not self.graph.is_in_rule
        return None if is_unknown else self.known_shape  # type: ignore[return-value]

    @property
    def known_shape(self) -> Shape:
        """The sizes, for code that cannot do without the rank."""
        shape = self.tensor.type.shape
        if shape is None:
            raise InferenceError(f"the rank of {self.name} is unknown") from RankUnknown()
        self.graph.draft.shapes_were_read = True
        note_graph(self.graph)  # so that `ops.Range()(0, x.shape[0], 1)` finds its graph
        return shape if self.tensor.type.is_static else _Shape(shape)

    @property
    def ndim(self) -> int:
        return len(self.known_shape)

    @property
    def size(self) -> Size:
        return dims.product(self.known_shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Size:
        return self.size * self.itemsize

    @property
    def device(self) -> Graph:
        """Where the value lives, in the array API's sense: `xp.zeros(3, device=x.device)` is made in the same graph."""
        return self.graph

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def mT(self) -> Value:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Value:
        return self

    @property
    def imag(self) -> Value:
        return _method("imag")(self)

    @property
    def at(self) -> Part:
        """`x.at[index].set(y)` is a copy of x with y at that index."""
        return Part(self, ())

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __divmod__, __rdivmod__ = _operators("divmod")[:2]
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))
    __getitem__, __round__ = _operator("_getitem"), _method("round")

    all, any, argmax, argmin, argsort = map(_method, ("all", "any", "argmax", "argmin", "argsort"))
    max, min, mean, prod, std, sum, var = map(_method, ("max", "min", "mean", "prod", "std", "sum", "var"))
    astype, clip, conj, conjugate, copy, round = map(_method, ("astype", "clip", "conj", "conj", "copy", "round"))
    cumprod, cumsum, diagonal, dot, trace = map(_method, ("cumprod", "cumsum", "diagonal", "dot", "trace"))
    ravel, repeat, squeeze, swapaxes, take = map(_method, ("ravel", "repeat", "squeeze", "swapaxes", "take"))
    searchsorted, view = _method("searchsorted"), _method("_view")

    def reshape(self, *shape: Any, **keywords: Any) -> Value:
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape, **keywords)

    def transpose(self, *axes: Any) -> Value:
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Value:
        return self.ravel(order).copy()

    def compress(self, condition: Any, axis: int | None = None) -> Value:
        result: Value = NUMPY["compress"](condition, self, axis)
        return result

    def nonzero(self) -> tuple[Value, ...]:
        return tuple(NUMPY["nonzero"](self))

    def sort(self, *arguments: Any, **keywords: Any) -> None:
        self[...] = NUMPY["sort"](self, *arguments, **keywords)

    def fill(self, value: Any) -> None:
        self[...] = value

    def to_device(self, device: Graph, /, *, stream: None = None) -> Value:
        if device is not self.graph:
            raise GraphError("a value cannot leave its graph; og.jit and og.compile choose the device")
        return self

    def item(self) -> Any:
        return self._known_data("a Python number").item()

    def tolist(self) -> Any:
        return self._known_data("a Python list").tolist()

    def __setitem__(self, index: Any, value: Any) -> None:
        NUMPY["_setitem"](self, index, value)

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else _method("equal")(self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else _method("not_equal")(self, other)

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return operator.index(self._length())

    def __iter__(self) -> Iterator[Value]:
        """The length is asked for with the first item, since `np.iterable` only tests for an iterator."""
        return (self[i] for length in [self._length()] for i in range(length))

    def __bool__(self) -> bool:
        if self.tensor.data is None or self.tensor.data.size != 1 or self.graph.assumptions:
            raise GraphError(
                f"{self.name} has no truth value until the graph runs, so Python's if, while, and, or and not cannot "
                "use it; choose with np.where(condition, a, b), branch with og.cond, and loop with og.while_loop"
            )
        return bool(self.tensor.data)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self._known_data("a Python int"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise GraphError(
            f"{self.name} is a value of a graph, and cannot become a NumPy array. For np.asarray, np.array and "
            "np.float32, write og.numpy.asarray, np.stack and x.astype; for w[value], og.numpy.asarray(w)[value]"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return numpy_function(name)(*inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return numpy_function(name)(*arguments, **keywords, like=self)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        namespace: ModuleType = NUMPY["_namespace"](api_version)
        return namespace

    def __repr__(self) -> str:
        return repr(self.tensor)

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name):
            if name == "tensor":  # assigning to a value takes this from its aliases
                raise GraphError(
                    "this value is out of date: in NumPy it would share memory with one that was changed in place; "
                    "write x = x + y or x = x.at[index].set(y), or take the view again afterwards"
                )
            if hasattr(np.ndarray, name):
                raise MissingAttributeError(f"numpy.ndarray.{name} is not supported on the values of a graph")
            raise AttributeError(f"a value has no attribute {name!r}", name=name, obj=self)

    def _length(self) -> Size:
        if not self.known_shape:
            raise ScalarError(f"{self.name} is a scalar, so it has no length and no items")
        return self.known_shape[0]

    def _known_data(self, wanted: str) -> np.ndarray[Any, Any]:
        """The elements, if no run can change them."""
        if self.tensor.data is None or self.graph.assumptions:
            raise GraphError(f"{self.name} is not known until the graph runs, so it cannot be {wanted}")
        return self.tensor.data


def _update(how: str) -> Callable[[Part, Any], Value]:
    def method(self: Part, operand: Any) -> Value:
        result: Value = NUMPY["_update"](self.whole, self.index, how, operand)
        return result

    return method


class Part:
    """`x.at[index]`. Each method returns an updated copy of x; an element that is indexed twice is updated twice."""

    def __init__(self, whole: Value, index: Any) -> None:
        self.whole, self.index = whole, index

    def __getitem__(self, index: Any) -> Part:
        return Part(self.whole, index)

    set, add, multiply, min, max = map(_update, ("set", "add", "multiply", "minimum", "maximum"))
