"""Writes a graph's nodes as ONNX's, at one opset."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, cast

import attrs
import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from opgraph import dtypes, ops
from opgraph.builder import Graph
from opgraph.errors import UnsupportedError
from opgraph.infer.foreign import Foreign
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.primitive import defines
from opgraph.ir import Body, Node, Tensor, TensorType
from opgraph.ir.program import computed_by
from opgraph.onnx.downgrade import Inexpressible, can_be_optional, express, onnx_name
from opgraph.onnx.exact import write_attribute
from opgraph.onnx.expansions import expansion_of, own_expansion
from opgraph.onnx.functions import schema_of
from opgraph.onnx.naming import CODES, FIRST_IR_WITH_DEFAULTS, NEWEST_OPSET, OWN_DOMAIN, OWN_VERSION, is_onnxruntimes
from opgraph.onnx.notes import ANY_RANK, OWN_GRADIENT_KEY, Notes
from opgraph.onnx.requirements import needed_by_nodes, stated_by_user
from opgraph.onnx.steps import read_steps
from opgraph.onnx.tensors import HostArray
from opgraph.onnx.types import declare_results, write_type

_FIRST_IR_WITH_OVERLOADS_AND_NIBBLES = 10
_DEEPEST_EXPANSION = 32  # an operator that has a rule of its own may use itself in its expansion, without end

# What to do with a standard node that the opset cannot hold just as it is. "inline" and "call" both convert it
# where they can; otherwise its expansion takes its place, or becomes a function that it calls. With "inline", the
# opset is settled, so an operator that ONNX lacks goes without its function if the opset cannot hold that.
Fallback = Literal["refuse", "inline", "call"]


class OpsetLacks(UnsupportedError):
    """Another opset may do."""


class Export:
    """A model with its weights left out, since where they go depends on their total size."""

    def __init__(self, graph: Graph, opset: int, fallback: Fallback) -> None:
        self.model = ModelProto(producer_name="opgraph")
        self.opset, self.fallback = opset, fallback
        self.weights: list[tuple[TensorProto, HostArray]] = []
        self.domains = {"": opset}
        self.taken: set[str] = set()  # ONNX lets no subgraph use a name of the graphs around it
        self.depth = 0  # of the expansions being written, one within another
        self.gradient_rules = 0  # how many nodes with one of their own have been written as their expansions
        self.model.graph.name = "main"
        _Writer(self, graph, self.model.graph).main().write(self.model)
        self.model.opset_import.extend(itertools.starmap(helper.make_opsetid, self.domains.items()))
        has_nibbles = any(tensor.type.dtype in dtypes.NIBBLES for tensor in graph.draft.tensors.values())
        needed = _FIRST_IR_WITH_OVERLOADS_AND_NIBBLES if self.model.functions or has_nibbles else FIRST_IR_WITH_DEFAULTS
        self.model.ir_version = max(helper.find_min_ir_version_for(self.model.opset_import[:1]), needed)

    @contextlib.contextmanager
    def within_expansion(self) -> Iterator[None]:
        if self.depth == _DEEPEST_EXPANSION:
            raise UnsupportedError("expansions are nested too deeply to be saved")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextlib.contextmanager
    def optional_function(self) -> Iterator[None]:
        """A function that cannot be written leaves no trace, unless another opset may yet hold it."""
        functions, weights, domains = len(self.model.functions), len(self.weights), dict(self.domains)
        try:
            yield
        except UnsupportedError as error:
            if isinstance(error, OpsetLacks) and self.fallback != "inline":
                raise
            del self.model.functions[functions:], self.weights[weights:]
            self.domains = domains


class _Writer:
    """Writes one graph, subgraph or function."""

    def __init__(self, export: Export, source: Graph, target: GraphProto | FunctionProto) -> None:
        draft = source.draft
        self._export, self._source, self._draft, self._target = export, source, draft, target
        self._expanded: dict[Node, str | None] = {}  # with the operator that each loads as, if that is registered
        self._names: dict[Tensor, str] = {}
        self._node_names: set[str] = set()
        self._computed = computed_by(draft.nodes)
        self._defined = {*draft.inputs, *self._computed}
        self._optionals: dict[str, Tensor] = {}  # the inputs and outputs that are declared so
        self._notes = Notes()

    def main(self) -> Notes:
        """Write the model's own graph, and return its notes."""
        draft = self._draft
        for tensor in draft.inputs:
            self._input(tensor)
        for value, (name, tensor) in zip(self._contents(is_main=True), draft.outputs.items()):
            value.type.ParseFromString(draft.declared_types.get(name, b""))
            if value.name in self._optionals:
                value.type.optional_type.SetInParent()
            elif value.type.HasField("optional_type") and tensor.type.dtype is not dtypes.UNKNOWN:
                value.ClearField("type")
            write_type(value, tensor.type)
        return self._notes

    def _input(self, tensor: Tensor) -> None:
        name, default = self._unused(tensor.name), self._draft.defaults.get(tensor.name)
        value, self._names[tensor] = self._graph.input.add(name=name), name
        if default is not None:
            self._add_weight(name, default)
            if tensor.type.shape is None:
                value.CopyFrom(
                    helper.make_tensor_value_info(name, CODES[default.dtype], [None] * default.ndim, ANY_RANK)
                )
        elif self._needs_optional(tensor) and tensor not in self._pinned:
            value.type.optional_type.SetInParent()
            self._optionals[name] = tensor
            self._notes.aliases.append(self._claim(tensor, f"{name}/tensor"))
            self._graph.node.add(op_type="OptionalGetElement", input=[name], output=[self._names[tensor]])
        write_type(value, tensor.type)

    def _needs_optional(self, tensor: Tensor, declared: bytes = b"") -> bool:
        """Return whether an input or output must go in an optional, the one place where ONNX takes an unknown rank."""
        if tensor.type.shape is not None or onnx.TypeProto.FromString(declared).tensor_type.HasField("shape"):
            return False
        export, dtype = self._export, tensor.type.dtype
        if can_be_optional(dtype, export.opset):
            return True
        if export.fallback != "inline" and can_be_optional(dtype, NEWEST_OPSET):
            raise OpsetLacks(f"{tensor} cannot be saved at opset {export.opset}: it has no optional of that dtype")
        return False

    @functools.cached_property
    def _pinned(self) -> list[Tensor]:
        """The values that the subgraphs of foreign nodes read by name."""
        foreign = [node for node in self._draft.nodes if isinstance(node.op, Foreign)]
        return [x for node in foreign for x in node.inputs[sum(node.op.slots) :] if x]

    def subgraph(self, formal_shapes: Sequence[tuple[int, ...]], captured: Sequence[str]) -> None:
        """Shapes are not declared, but for these first ones, since they may change from one trip to the next."""
        draft, own = self._draft, len(self._draft.inputs) - len(captured)
        for tensor, shape in itertools.zip_longest(draft.inputs[:own], formal_shapes):
            value = self._graph.input.add(name=self._claim(tensor, tensor.name))
            write_type(value, TensorType(tensor.type.dtype, shape))
        self._names.update(zip(draft.inputs[own:], captured))
        for value, tensor in zip(self._contents(is_main=False), draft.outputs.values()):
            write_type(value, TensorType(tensor.type.dtype, None))
        self._notes.types = {tensor.name: str(tensor.type) for tensor in draft.inputs}
        self._notes.captured = list(captured)
        self._notes.write(self._graph)

    @property
    def _graph(self) -> GraphProto:
        assert isinstance(self._target, GraphProto)
        return self._target

    @functools.cached_property
    def _knowledge(self) -> Knowledge:
        return Knowledge.of(self._draft.program())

    def _contents(self, is_main: bool) -> list[onnx.ValueInfoProto]:
        """Write the nodes and the notes. Returns the outputs."""
        draft, notes = self._draft, self._notes
        outputs, aliases = self._name_outputs(is_main)
        for tensor in (*draft.tensors.values(), *(y for node in draft.nodes for y in node.outputs)):
            if tensor not in self._names:
                self._claim(tensor, tensor.name)
        read = {tensor for node in draft.nodes for tensor in node.inputs}
        for tensor in (*(t for t in draft.tensors.values() if t not in read), *draft.outputs.values()):
            self._name(tensor)  # a constant that a node reads waits for it, since it may become an attribute
        for node in draft.nodes:
            self._write(node)
        for alias, tensor in aliases.items():
            self._add("Optional" if alias in self._optionals else "Identity", [tensor], [alias], f"{alias}/alias")
        own = set(draft.tensors.values()).difference(draft.inputs)
        notes.names = {name: t.name for t, name in self._names.items() if t in own and name != t.name}
        notes.outputs = {written: name for written, name in zip(outputs, draft.outputs) if written != name}
        notes.aliases += aliases
        notes.labels = sorted(draft.labels)
        notes.requirements = stated_by_user(draft, self._names)
        notes.needs = needed_by_nodes(self._source, self._names, self._expanded)
        return [self._graph.output.add(name=name) for name in outputs]

    def _name_outputs(self, is_main: bool) -> tuple[list[str], dict[str, Tensor]]:
        """A value takes the name of its output where it can; the other outputs need a node to give them theirs."""
        draft = self._draft
        for tensor in self._pinned:
            if tensor not in self._names:
                self._claim(tensor, tensor.name)
        outputs, aliases = [], {}
        for name, tensor in draft.outputs.items():
            if is_main and self._optionals.get(name) is tensor:
                outputs.append(name)
                continue
            is_optional = is_main and self._needs_optional(tensor, draft.declared_types.get(name, b""))
            may_be_output = (is_main or tensor in self._computed) and not is_optional
            if not is_main and draft.tensors.get(name) in draft.inputs:
                name += "/output"
            if may_be_output and tensor not in self._names:
                outputs.append(self._claim(tensor, name))
            elif may_be_output and self._names[tensor] == name:
                outputs.append(name)
            else:
                outputs.append(self._unused(name))
                aliases[outputs[-1]] = tensor
                if is_optional:
                    self._optionals[outputs[-1]] = tensor
        return outputs, aliases

    def _unused(self, stem: str) -> str:
        """The stem itself if it is free, and otherwise a name that nothing in this graph has or will want."""
        taken, name = self._export.taken, stem
        for number in itertools.count(1):
            if name not in taken and (number == 1 or not (name in self._draft.tensors or name in self._draft.outputs)):
                break
            name = f"{stem}_{number}"
        taken.add(name)
        return name

    def _claim(self, tensor: Tensor, name: str) -> str:
        self._names[tensor] = self._unused(name)
        return self._names[tensor]

    def _name(self, tensor: Tensor | None) -> str:
        """A constant is written when it is first named here."""
        if tensor is None:
            return ""
        name = self._names.get(tensor) or self._claim(tensor, tensor.name or "constant")
        if tensor not in self._defined:
            assert tensor.data is not None
            self._defined.add(tensor)
            self._add_weight(name, tensor.data)
        return name

    def _add_weight(self, name: str, array: HostArray) -> None:
        if isinstance(self._target, FunctionProto):
            self._add("Constant", [], [name], "", [write_attribute("value", array)])
        else:
            proto = self._target.initializer.add(name=name, data_type=CODES[array.dtype], dims=array.shape)
            self._export.weights.append((proto, array))

    def _add(
        self,
        op_type: str,
        inputs: Iterable[Tensor | None],
        outputs: Sequence[str],
        name: str,
        attributes: Iterable[AttributeProto] = (),
    ) -> NodeProto:
        names = list(map(self._name, inputs))
        while name and name in self._node_names:
            name += "_"
        self._node_names.add(name)
        node: NodeProto = self._target.node.add(
            op_type=op_type, input=names, output=outputs, name=name, attribute=attributes
        )
        return node

    def _write(self, node: Node) -> None:
        if isinstance(node.op, Foreign):
            self._foreign(node)
        elif is_onnxruntimes(type(node.op)):  # with no function, so that onnxruntime takes its own kernel
            self._own(node)
        elif (op_type := onnx_name(node.op)) is None:
            self._own_with_expansion(node)
        else:
            try:
                self._standard(node, op_type)
            except Inexpressible as lack:
                self._substitute(node, op_type, lack)

    def _standard(self, node: Node, op_type: str) -> None:
        call, schema = express(node, op_type, self._export.opset)
        if call.is_converted and self._export.fallback == "refuse":
            raise Inexpressible("it would have to be converted")
        captured = list(map(self._name, node.inputs[len(node.inputs) - getattr(node.op, "captured", 0) :]))
        proto = self._add(op_type, call.inputs, self._outputs(node), node.name, _attributes(call.attributes, schema))
        for name, value in call.attributes.items():
            if isinstance(value, Graph):
                body = proto.attribute.add(name=name, type=AttributeProto.GRAPH).g
                body.name = f"{proto.name}/{name}"
                shapes = node.op.declared_shapes if isinstance(node.op, ops.Loop) else ()
                _Writer(self._export, value, body).subgraph(shapes, captured)
        if isinstance(node.op, ops.Loop | ops.Scan):
            declare_results(proto, [tensor.type for tensor in node.outputs])

    def _substitute(self, node: Node, op_type: str, lack: Inexpressible) -> None:
        """For a standard operator that this opset cannot hold."""
        export = self._export
        try:
            call, schema = express(node, op_type, NEWEST_OPSET)
        except Inexpressible:  # it takes more than ONNX's operator ever has
            self._own_with_expansion(node)
            return
        error = OpsetLacks(f"{node.label} cannot be saved at opset {export.opset}: {lack}; choose a later opset")
        newest = NodeProto(op_type=op_type, attribute=_attributes(call.attributes, schema))
        newest.input.extend(f"x{index}" if x else "" for index, x in enumerate(call.inputs))
        newest.output.extend(f"y{index}" for index in range(len(node.outputs)))
        body = export.fallback != "refuse" and expansion_of(node, newest, self._knowledge)
        if not body or any(isinstance(inner.op, Foreign) for inner in body.nodes):
            raise error
        try:
            if export.fallback == "call" and not export.depth:
                self._define(self._own(node), node, body)
            else:
                self._inline(body, self._outputs(node))
                self._expanded[node] = None
        except OpsetLacks:
            raise error from None

    def _inline(self, body: Body, outputs: Sequence[str]) -> None:
        made = {tensor for inner in body.nodes for tensor in inner.outputs}
        self._defined |= made
        for tensor, name in zip(body.outputs, outputs):
            if tensor in made:
                self._names.setdefault(tensor, name)
        with self._export.within_expansion():
            for inner in body.nodes:
                self._write(inner)
        for tensor, name in zip(body.outputs, outputs):
            if self._names.get(tensor) != name:
                self._add("Identity", [tensor], [name], "")

    def _own_with_expansion(self, node: Node) -> None:
        if (body := own_expansion(node, self._knowledge)) is None:
            self._own(node)
        elif self._export.depth:  # onnxruntime cannot find an overload that a function calls
            self._inline(body, self._outputs(node))
            self._expanded[node] = None
            self._export.gradient_rules += defines(node.op, "grad")
        else:
            proto = self._own(node)
            with self._export.optional_function():
                self._define(proto, node, body)

    def _define(self, proto: NodeProto, node: Node, body: Body) -> None:
        """Make the node call a function. opgraph loads it as its operator if that is registered."""
        functions = self._export.model.functions
        function = functions.add(domain=proto.domain, name=proto.op_type, overload=str(len(functions)))
        function.attribute.extend(attribute.name for attribute in proto.attribute)
        writer = _Writer(self._export, Graph(), function)
        writer._knowledge = self._knowledge
        for tensor in node.inputs[: len(proto.input)]:
            function.input.append(self._unused("input"))
            if tensor is not None:
                writer._names[tensor] = function.input[-1]
                writer._defined.add(tensor)
        function.output.extend(self._unused("output") for _ in node.outputs)
        rules = self._export.gradient_rules
        writer._inline(body, function.output)
        if defines(node.op, "grad") or self._export.gradient_rules > rules:
            function.metadata_props.add(key=OWN_GRADIENT_KEY, value="true")
        self._expanded[node] = node.op.op_name
        function.opset_import.extend(itertools.starmap(helper.make_opsetid, self._export.domains.items()))
        proto.overload = function.overload

    def _own(self, node: Node) -> NodeProto:
        """Defaults are written too, so that the file keeps its meaning if they change.

        onnxruntime's do not change, and its older releases refuse the attributes that came later.
        """
        domain, _, op_type = node.op.op_name.rpartition("::")
        attributes = []
        for field in attrs.fields(type(node.op)):
            value = getattr(node.op, field.name)
            goes_unsaid = value == field.default if is_onnxruntimes(type(node.op)) else value is field.default is None
            try:
                if field.init and not goes_unsaid:
                    attributes.append(write_attribute(field.name, value))
            except TypeError as error:
                if value is not field.default:
                    raise UnsupportedError(f"{node.label} cannot be saved: in {field.name}, {error}") from None
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if is_onnxruntimes(type(node.op)) and op_type in ("QLinearLeakyRelu", "QLinearSigmoid"):
            inputs += [None] * (5 - len(inputs))  # onnxruntime reads past the end of a shorter list
        proto = self._add(op_type, inputs, self._outputs(node), node.name, attributes)
        proto.domain = domain or OWN_DOMAIN
        self._export.domains.setdefault(proto.domain, OWN_VERSION)
        self._declare(node)
        return proto

    def _foreign(self, node: Node) -> None:
        op, export, operands = node.op, self._export, iter(node.inputs)
        if op.domain:
            export.domains[op.domain] = max(op.version, export.domains.get(op.domain, 0))
        elif _since(op.op_type, op.version) != _since(op.op_type, export.opset):
            raise OpsetLacks(
                f"{node.label} cannot be saved at opset {export.opset}: it came from opset {op.version}, "
                "and opgraph cannot convert an operator that it does not know"
            )
        inputs = [next(operands) if given else None for given in op.slots]
        proto = self._add(op.op_type, inputs, self._outputs(node), node.name, op.attributes)
        proto.domain = op.domain
        if not set(read_steps([proto])[0].captures) <= set(map(self._name, operands)):
            raise UnsupportedError(f"{node.label} cannot be saved: its subgraph reads a value that has been renamed")
        if any(t.data_location == TensorProto.EXTERNAL for a in proto.attribute for t in (a.t, *a.g.initializer)):
            raise UnsupportedError(f"{node.label} cannot be saved: it holds external data that opgraph cannot read")
        self._declare(node)

    def _outputs(self, node: Node) -> list[str]:
        return list(map(self._name, node.outputs))

    def _declare(self, node: Node) -> None:
        """The dtypes of a node that a reader may not know, so that it can go on past it."""
        for tensor in node.outputs:
            if tensor.type.dtype is not dtypes.UNKNOWN and isinstance(self._target, GraphProto):
                write_type(self._target.value_info.add(name=self._name(tensor)), TensorType(tensor.type.dtype, None))


def _since(op_type: str, opset: int) -> int:
    schema = schema_of("", op_type, opset)
    return schema.since_version if schema else -opset


def _attributes(values: dict[str, Any], schema: onnx.defs.OpSchema) -> list[AttributeProto]:
    """All but the graphs. Only floats need their exact values: the operator converts the rest back."""
    written = []
    for name, value in values.items():
        kind = cast(Any, schema.attributes[name].type).value
        if kind in (AttributeProto.FLOAT, AttributeProto.TENSOR) or (kind == AttributeProto.FLOATS and value):
            written.append(write_attribute(name, value))
        elif kind == AttributeProto.INT and isinstance(value, float):  # the seed of Dropout, unlike the other seeds
            if not value.is_integer() or abs(value) >= 2**63:
                raise UnsupportedError(f"{schema.name} cannot be saved: ONNX needs a whole {name}, not {value}")
            written.append(helper.make_attribute(name, int(value)))
        elif kind != AttributeProto.GRAPH:
            plain = CODES[value] if isinstance(value, np.dtype) else int(value) if isinstance(value, bool) else value
            written.append(helper.make_attribute(name, plain, attr_type=kind))
    return written
