"""The builder that users write graphs with."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dims, dtypes, registry
from opgraph.builder import extraction, picture
from opgraph.builder.copier import Copier
from opgraph.builder.draft import Draft
from opgraph.builder.literals import LITERALS, exactly, literal_array, literal_dtype, plain_array
from opgraph.builder.size_nodes import size_tensor
from opgraph.builder.value import Value, building_in
from opgraph.dims import Condition, Expr, Real, Truth
from opgraph.dims.surroundings import graph_with, note_graph
from opgraph.dtypes import DType, DTypeLike
from opgraph.errors import GraphError, InferenceError, OpGraphError
from opgraph.infer import Primitive, arithmetic
from opgraph.infer.engine import PACKAGE
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.primitive import in_order, signature_of
from opgraph.ir import Body, Node, Requirement, Tensor
from opgraph.ir.program import computed_by
from opgraph.ir.text import format_program
from opgraph.ir.types import ShapeLike, split_type

_SYMBOLIC = (Expr, Real, Condition)


@attrs.frozen(eq=False, repr=False)
class NodeView:
    """A node as `Graph.nodes` lists it. An optional input that was left out is None."""

    name: str
    op: Primitive
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]

    def __repr__(self) -> str:
        inputs = ", ".join("None" if value is None else value.name for value in self.inputs)
        return f"{', '.join(value.name for value in self.outputs)} = {self.op!r}({inputs})"


class Graph:
    """Operators applied to values. Each value has its type as soon as its node is added."""

    def __init__(self) -> None:
        self.draft = Draft()
        self.is_in_rule = False  # an operator's `expand` or `grad` is writing it
        self._views: dict[Node, NodeView] = {}

    @property
    def nodes(self) -> tuple[NodeView, ...]:
        """The nodes in order: each comes after those that it reads."""
        for node in self.draft.nodes:
            if node not in self._views:
                inputs = tuple(tensor and self._value(tensor) for tensor in node.inputs)
                self._views[node] = NodeView(node.name, node.op, inputs, tuple(map(self._value, node.outputs)))
        return tuple(map(self._views.__getitem__, self.draft.nodes))

    @property
    def inputs(self) -> dict[str, Value]:
        return {tensor.name: self._value(tensor) for tensor in self.draft.inputs}

    @property
    def outputs(self) -> dict[str, Value]:
        return {name: self._value(tensor) for name, tensor in self.draft.outputs.items()}

    @property
    def constants(self) -> dict[str, Value]:
        """Weights, and the other values that are neither fed nor computed."""
        made = computed_by(self.draft.nodes).union(self.draft.inputs)
        return {name: self._value(tensor) for name, tensor in self.draft.tensors.items() if tensor not in made}

    @property
    def requirements(self) -> list[Requirement]:
        """What the sizes of a run must meet, each with the node that needs it."""
        return self.draft.knowledge.requirements

    @property
    def assumptions(self) -> list[Requirement]:
        """What some formulas rest on. A run that breaks one is still right, but those formulas may not be."""
        return self.draft.knowledge.assumptions

    def input(self, name: str, dtype: DTypeLike, shape: ShapeLike = None, *, default: Any = None) -> Value:
        """Declare an input, as `("x", "float32", ("N", 3))` or `("x", "float32[N, 3]")`.

        A size is an int, a name, a formula, or None (or -1) for a new symbol. A shape of None, or (-2,), has
        an unknown rank. An input with a `default` need not be fed.
        """
        if isinstance(dtype, str) and "[" in dtype and shape is None:
            dtype, shape = split_type(dtype)
        return self._value(self.draft.add_input(name, dtype, shape, default))

    def constant(self, value: Any, dtype: DTypeLike | None = None, *, name: str | None = None) -> Value:
        """A copy of an array; or Python numbers, as float32 or int64; or sizes, such as `[x.shape[0], -1]`.

        A float of sizes, such as `N ** 0.5`, is computed in float64 and rounded once. A condition gives a bool.
        """
        wanted = None if dtype is None else dtypes.as_dtype(dtype)
        if _holds_sizes(value):
            is_python_float = _holds_floats(value) and getattr(value, "is_weak", True)
            natural = dtypes.FLOAT32 if is_python_float else _natural_dtype(value)
            return self._value(self._computed(value, wanted or natural))
        array = plain_array(value)
        if wanted is None and array.dtype == dtypes.FLOAT64 and isinstance(value, float | list | tuple):
            wanted = dtypes.FLOAT32 if not isinstance(value, np.generic) else None
        return self._value(self.draft.add_constant(array if wanted is None else exactly(array, wanted), name))

    def apply(
        self,
        op: str | Primitive | type[Primitive],
        /,
        *inputs: Any,
        name: str | None = None,
        outputs: int | None = None,
        **keywords: Any,
    ) -> Any:
        """Add a node. Returns its value, or a tuple for several. `outputs=n` asks for optional outputs.

        An input is a value, an array, a number, a size, a list of those, or None to leave it out. The keywords are
        attributes, and inputs by name.
        """
        origin = "" if self.is_in_rule else _user_line()
        try:
            if isinstance(op, str):
                op = registry.lookup(op).inferer
            if isinstance(op, type) and issubclass(op, Primitive):
                names = set(signature_of(op).names).difference(attrs.fields_dict(cast(Any, op))) if keywords else ()
                op = op(**{key: keywords.pop(key) for key in list(keywords) if key not in names})
            elif not isinstance(op, Primitive):
                raise GraphError(f"apply takes an operator, its class or its name; got {op!r}")
            if not isinstance(outputs, int | None):
                raise GraphError(f"outputs is how many are wanted, not {outputs!r}")
            tensors = self._operands(op, in_order(op, inputs, keywords) if keywords else inputs)
        except OpGraphError as error:
            raise type(error)(f"{error}\n  at {origin}" if origin else error) from error.__cause__
        node = self.draft.add_node(op, tensors, name, outputs, origin)
        values = tuple(map(self._value, node.outputs))
        return values if len(values) > 1 or op.variadic_outputs else values[0]

    def output(self, /, *values: Value, **named: Value) -> None:
        """Add outputs, under their own names or under keywords."""
        pairs = [(getattr(value, "name", "?"), value) for value in values] + list(named.items())
        added: dict[str, Tensor] = {}
        for name, value in pairs:
            if name in self.draft.outputs or name in added:
                raise GraphError(f"the graph has an output named {name!r} already")
            added[name] = self._own(value, f"the output {name!r}")
        self.draft.outputs.update(added)

    def require(self, condition: str | Truth, why: str = "") -> None:
        """State a fact of the sizes, such as "H % 32 == 0". It shortens later formulas, and each run checks it."""
        if not isinstance(condition, str | bool | Condition):
            raise GraphError(f"require takes a condition on sizes, such as 'H % 32 == 0', not {condition!r}")
        truth = dims.parse_condition(condition) if isinstance(condition, str) else condition
        self.draft.require(truth, why, str(condition))

    def extract(
        self, inputs: Iterable[str | Value] | None = None, outputs: Iterable[str | Value] | None = None
    ) -> Graph:
        """A new graph that computes these outputs from these inputs, with the requirements on the sizes that it has.

        Any value may be either. By default, the outputs are this graph's, and the inputs those that they need.
        """
        results = self.draft.outputs if outputs is None else self._named(outputs, "an output")
        given = extraction.needed_inputs(self.draft, results) if inputs is None else self._named(inputs, "an input")
        copier = Copier(self)
        extraction.extract(copier, self.draft, given, results)
        return copier.graph

    def draw(
        self, around: str | Value | None = None, *, depth: int = picture.DEPTH, fold: bool = True
    ) -> picture.Picture:
        """A picture of the graph, or of `depth` nodes each way `around` a node or a value.

        With `fold`, a node whose value is known, as in arithmetic on shapes, shows only as that value.
        """
        focus = self._own(around, "around") if isinstance(around, Value) else around
        svg = picture.render(self.draft, around=focus, depth=depth, fold=fold, limit=picture.MOST_NODES)
        return picture.Picture(svg)

    def _repr_svg_(self) -> str:
        return picture.render(self.draft, limit=picture.MOST_NODES_INLINE)

    def __getitem__(self, name: str) -> Value:
        """Any value of the graph, by name."""
        return self._value(self.draft.tensor(name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.draft.tensors or name in self.draft.outputs)

    def __iter__(self) -> Iterator[str]:
        """The names of the values."""
        return iter(self.draft.tensors | self.draft.outputs)

    def __str__(self) -> str:
        return format_program(self.draft.program())

    def __repr__(self) -> str:
        return f"<Graph of {len(self.draft.nodes)} nodes: ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})>"

    def _value(self, tensor: Tensor) -> Value:
        note_graph(self)
        return Value(self, tensor)

    def _named(self, values: Iterable[str | Value], what: str) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for value in [values] if isinstance(values, str | Value) else values:
            name = value if isinstance(value, str) else self._own(value, what).name
            if name in tensors:
                raise GraphError(f"{name!r} is listed twice as {what}")
            tensors[name] = self.draft.tensor(value) if isinstance(value, str) else value.tensor
        return tensors

    def _own(self, value: Any, what: str) -> Tensor:
        if not isinstance(value, Value):
            hint = "; unpack the operator's outputs" * isinstance(value, tuple)
            raise GraphError(f"{what} must be a value of the graph, not {value!r:.80}{hint}")
        if value.graph is not self:
            raise GraphError(f"{what} is {value.name!r}, a value of another graph")
        return value.tensor

    def _operands(self, op: Primitive, inputs: Sequence[Any]) -> list[Tensor | None]:
        if all(isinstance(x, Value) and x.graph is self for x in inputs):
            return [x.tensor for x in inputs]
        try:
            op.signature.check_count(len(inputs))
        except InferenceError as error:
            raise InferenceError(f"{op.op_name}: {error}") from None
        tensors: list[Tensor | None] = []
        for index, x in enumerate(inputs):
            if isinstance(x, Value):
                tensors.append(self._own(x, f"{op.op_name}: input {op.signature.input_at(index).name}"))
            else:
                tensors.append(None if x is None or isinstance(x, LITERALS + _SYMBOLIC) else self.constant(x).tensor)
        given = [tensor and tensor.type.dtype for tensor in tensors]
        for index, x in enumerate(inputs):
            if _holds_sizes(x):
                tensors[index] = self._computed(x, literal_dtype(op, index, given, _natural_dtype(x)))
            elif isinstance(x, LITERALS):
                tensors[index] = self.draft.add_constant(literal_array(op, index, given, x))
        return tensors

    def _computed(self, x: Any, dtype: DType) -> Tensor:
        """The nodes that compute a size, a list of sizes, a float of sizes or a condition."""
        if isinstance(x, Real):
            if dtype not in dtypes.FLOATS:
                raise GraphError(f"{x} is a float, but {dtype} is needed; divide sizes with //")
            result = x.ufunc(*(self.constant(arg, dtypes.FLOAT64) for arg in x.args))
            return self._own(result if dtype == dtypes.FLOAT64 else self.apply("Cast", result, to=dtype), "a float")
        if isinstance(x, Expr | Condition):
            return size_tensor(self.draft, arithmetic.to_size(x), dtype)
        if _holds_floats(x):
            items = (item if isinstance(item, Value) else self.constant(item, dtype) for item in x)
            return self._own(self.apply("Concat", *(self.apply("Reshape", i, [1]) for i in items), axis=0), "a list")
        for item in x:
            if isinstance(item, Value) and (item.dtype != dtypes.INT64 or len(item.type.shape or ()) > 1):
                raise GraphError(f"a list given as one input can hold only int64 scalars, not {item}; unpack it with *")
        sizes = [self._own(item, "an item of the list") if isinstance(item, Value) else item for item in x]
        return size_tensor(self.draft, sizes, dtype)


def graph_of(inputs: Iterable[Any]) -> Graph | None:
    """The graph that an operator's inputs belong to. None if they are all arrays and numbers."""
    symbols: set[str] = set()
    for x in inputs:
        for item in x if isinstance(x, list | tuple) else (x,):
            if isinstance(item, Value):
                return item.graph
            if isinstance(item, _SYMBOLIC):
                symbols |= item.symbols
    return graph_with(symbols) if symbols else None


def _holds_sizes(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(isinstance(item, Expr | Real | Value) for item in x)
    return isinstance(x, _SYMBOLIC)


def _holds_floats(x: Any) -> bool:
    return any(isinstance(item, float | Real) for item in (x if isinstance(x, list | tuple) else [x]))


def _natural_dtype(x: Any) -> DType:
    """The dtype that NumPy would give a size, a float of sizes or a condition."""
    return dtypes.FLOAT64 if _holds_floats(x) else dtypes.BOOL if isinstance(x, Condition) else dtypes.INT64


def _user_line() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def build_expansion(knowledge: Knowledge, op: Primitive, inputs: Sequence[Tensor | None], node: str) -> Body:
    """Build an operator's expansion over these inputs, in a graph of its own that shares what is known."""
    g = Graph()
    g.draft, g.is_in_rule = Draft(knowledge, prefix=f"{node}/"), True
    with building_in(g):
        answer = op.expand(g, *(tensor and g._value(g.draft.adopt(tensor)) for tensor in inputs))
    results = answer if isinstance(answer, tuple | list) else [answer]
    return Body(tuple(g.draft.nodes), tuple(g._own(result, "what expand returns") for result in results))
