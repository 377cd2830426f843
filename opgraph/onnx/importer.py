"""Adds ONNX's nodes to a graph: as registered operators, as inlined functions, or as foreign nodes."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import attrs
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from opgraph import dtypes, registry
from opgraph.builder import Graph
from opgraph.builder.draft import Draft
from opgraph.dtypes import DType
from opgraph.errors import InferenceError, ModelError, UnsupportedError
from opgraph.infer.foreign import Foreign
from opgraph.ir import Tensor, TensorType
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.ir.types import MAX_RANK
from opgraph.onnx.attributes import attribute_value, constant_value
from opgraph.onnx.call import Call, Operators
from opgraph.onnx.carrying import Passage
from opgraph.onnx.functions import ModelFunctions, changed_by_oldest_opset, read_opsets, schema_of, standard_body
from opgraph.onnx.inputs import declared_dtype
from opgraph.onnx.limits import MAX_PREFIX
from opgraph.onnx.naming import MICROSOFT, OLDEST_OPSET, is_onnxruntimes, registered_name
from opgraph.onnx.notes import OWN_GRADIENT_KEY, Notes
from opgraph.onnx.opsets import SUCCESSORS, Adapter, adapters_for
from opgraph.onnx.repeats import by_name
from opgraph.onnx.sequences import Sequences
from opgraph.onnx.steps import Step, check_body_names, check_nesting, in_order, own_names, read_steps
from opgraph.onnx.tensors import HostArray, TensorReader

# How much of the weights a graph gets. Only "read" gives one that may be kept, and run. With "mapped", external data
# stays in its files. With "typed", the large float initializers of the model itself have only their types as well.
Weights = Literal["read", "mapped", "typed"]

_KEEP_SHAPE = ("Cast", "CastLike", "DequantizeLinear", "QuantizeLinear")  # whatever the dtypes


class Shared:
    """What all scopes of one model have in common."""

    def __init__(self, model: onnx.ModelProto, path: Path | None, weights: Weights = "read") -> None:
        self.weights, self.tensors = weights, TensorReader(path, maps_files=weights != "read")
        self.functions, self.operators = ModelFunctions(model), Operators()
        self.node_names: set[str] = set()
        self.constants: set[Tensor] = set()  # that the file stores, as against those that inference has folded
        self.sequences = Sequences()
        self._routes: dict[tuple[str, str, int], tuple[str | None, Sequence[Adapter]]] = {}

    def route(self, domain: str, op_type: str, version: int) -> tuple[str | None, Sequence[Adapter]]:
        """The registered operator for a node, if there is one, and the adapters that lead to it."""
        key = domain, op_type, version
        if key not in self._routes:
            if not domain and changed_by_oldest_opset(op_type, version):
                raise UnsupportedError(f"its form in opset {version} is not supported; convert to opset {OLDEST_OPSET}")
            name = registered_name(domain, op_type if domain else SUCCESSORS.get(op_type, op_type))
            self._routes[key] = name if registry.find(name) else None, () if domain else adapters_for(op_type, version)
        return self._routes[key]


@attrs.define(eq=False)
class Scope:
    """The names of one graph, or of one call of a function."""

    shared: Shared
    draft: Draft
    opsets: Mapping[str, int]
    source: GraphProto | FunctionProto
    values: dict[str, Tensor] = attrs.Factory(dict)
    arguments: Mapping[str, AttributeProto] | None = None  # the attributes of the enclosing function's call
    absent: Sequence[str] = ()  # the inputs that this call left out
    prefix: str = ""
    depth: int = 0
    is_vague: bool = False  # captured values are declared with no rank
    notes: Notes | None = None  # of a graph that opgraph saved
    _declared: dict[str, int] | None = None

    def add_initializers(self, graph: GraphProto) -> None:
        for name, tensor in initializers(graph).items():
            if name in self.values:
                continue
            if self.shared.weights == "typed" and (type := _weight_type(tensor)):
                self.values[name] = self.draft.adopt(Tensor(name, type))
                continue
            try:
                self.values[name] = self._constant(self.shared.tensors.read(tensor, name), name)
            except UnsupportedError:
                key = "value" if isinstance(tensor, TensorProto) else "sparse_value"
                self._add(*read_steps([onnx.helper.make_node("Constant", [], [name], **{key: tensor})]))

    def add_nodes(self, nodes: Iterable[NodeProto]) -> None:
        check_nesting(self.depth)
        steps = read_steps(nodes, self.depth)
        if not self.prefix:
            self.draft.reserved.update([name for step in steps for name in step.outputs])
        for step in in_order(steps, [*self.values, *self.absent]):
            if self.notes:
                self.notes.state_due(self.draft, self.values)
            self._add(step)

    def add_contents(self, graph: GraphProto) -> None:
        """All of a graph but its inputs."""
        draft = self.draft
        self.add_initializers(graph)
        self.add_nodes(graph.node)
        for value in graph.output:
            is_repeated = self.depth and value.name in draft.outputs  # a subgraph's outputs go by position
            draft.outputs[draft.unused_name(value.name) if is_repeated else value.name] = self.result(value.name)
        if self.notes:
            self.notes.finish(draft, self.values)
        self.shared.sequences.drop_unread(draft)

    def result(self, name: str) -> Tensor:
        if name not in self.values:
            raise ModelError(f"nothing in {self.source.name!r} defines its output {name!r}")
        return self.values[name]

    def _add(self, step: Step) -> None:
        if not step.outputs:
            raise ModelError(f"{step.label} has no outputs")
        inputs = list(map(self.values.get, step.inputs))
        while inputs and inputs[-1] is None:
            inputs.pop()
        if self.notes and any(inputs[:1]) and self.notes.unwraps(step):
            self.values[step.outputs[0]] = self.values[step.inputs[0]]
            return
        names = [name and self._unused(self.prefix + name) for name in step.outputs] if self.prefix else step.outputs
        attributes = self._attributes(step) if step.attributes else {}
        node = ""
        try:
            if step.op_type == "Constant" and not step.domain and not self.notes:  # in a saved graph it was a node
                value = constant_value(attributes, self.shared.tensors, names[0])
                results: Sequence[Tensor] = [self._constant(value, names[0] or None)]
            else:
                node = self._node_name(step)
                results = self._translate(step, node, inputs, attributes, names)
        except UnsupportedError as error:
            results = self._foreign(step, node or self._node_name(step), inputs, attributes, names, str(error))
        except InferenceError as error:
            is_typed = all(tensor is None or tensor.type.dtype is not dtypes.UNKNOWN for tensor in inputs)
            if isinstance(error.__cause__, UnsupportedError):  # the rule refused a valid form of its operator
                why = str(error.__cause__)
            elif is_typed or self.shared.sequences.is_read_by(step, inputs):
                raise
            else:
                why = f"the dtype of an input is unknown ({error})"
            results = self._foreign(step, node, inputs, attributes, names, why)
        self.values.update(zip(step.outputs, results))
        self.values.pop("", None)

    def _constant(self, data: HostArray, name: str | None) -> Tensor:
        tensor = self.draft.add_constant(data, name)
        self.shared.constants.add(tensor)
        return tensor

    def _attributes(self, step: Step) -> dict[str, AttributeProto]:
        """Return them by name. A reference is replaced by the call's attribute, or left out if the call has none."""
        given = {attribute.name: attribute for attribute in step.attributes}
        if len(given) < len(step.attributes):
            by_name([(attribute.name, attribute) for attribute in step.attributes], step.label, "attributes")
        attributes = {}
        for name, attribute in given.items():
            if not (reference := attribute.ref_attr_name):
                attributes[name] = attribute
            elif self.arguments is None:
                raise ModelError(f"{step.label}: its attribute {name!r} refers to {reference!r}, but is in no function")
            elif reference in self.arguments:
                attributes[name] = self.arguments[reference]
        return attributes

    def _translate(
        self,
        step: Step,
        node: str,
        inputs: list[Tensor | None],
        attributes: Mapping[str, AttributeProto],
        names: Sequence[str],
    ) -> Sequence[Tensor]:
        version = self.opsets.get(step.domain, 1)
        if not step.domain and "" not in self.opsets:
            raise ModelError(f"{step.label} is one of ONNX's own operators, but the model names no opset for those")
        op, adapters = self.shared.route(step.domain, step.op_type, version)
        # An operator that a user registered replaces the model's function, but a built-in does not.
        is_borrowed = op is not None and step.domain == MICROSOFT and is_onnxruntimes(registry.lookup(op).inferer)
        function = None if op and step.domain and not is_borrowed else self.shared.functions.called_by(step)
        if function is None and op is None:
            if self.shared.sequences.is_read_by(step, inputs):
                numbers = {key: attribute.i for key, attribute in attributes.items()}
                return self.shared.sequences.read(
                    Call(self.draft, self.shared.operators, node, step.op_type, inputs, numbers, names)
                )
            function = standard_body(step, self.opsets, attributes, inputs)
        if function is not None:
            made = self.inline(function, node, inputs, attributes, step.outputs)
            if any(entry.key == OWN_GRADIENT_KEY for entry in function.metadata_props):
                call = Call(self.draft, self.shared.operators, node, step.op_type, inputs, {}, names)
                made = _without_gradient(call, registered_name(step.domain, step.op_type), made)
            return self._named(made, names, inputs)
        if op is None:
            raise UnsupportedError(_advice(step, version))
        values, graphs = {}, {}
        for key, attribute in attributes.items():
            value = values[key] = attribute_value(attribute, self.shared.tensors, node)
            if type(value) is GraphProto:
                graphs[key] = value
        call = Call(self.draft, self.shared.operators, node, op, list(inputs), values, names)
        if graphs:
            call.inputs += [None] * (len(step.inputs) - len(inputs))
            if not self._restore_bodies(call, graphs, step.captures):
                outer = {name: self.values[name] for name in step.captures if name in self.values}
                passage = Passage(self.shared.sequences, call, outer, self.source.node, step.outputs)
                self._add_bodies(call, graphs, outer, passage)
                if (with_lists := passage.finish()) is not None:
                    return with_lists
        for adapter in adapters:
            try:
                results = adapter(call)
            except (TypeError, ValueError, IndexError) as error:
                raise ModelError(f"{step.label} is malformed for opset {version}: {error}") from error
            if results is not None:
                return self._named(results, names, inputs)
        return call.add()

    def inline(
        self,
        function: FunctionProto,
        node: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, AttributeProto],
        outputs: Sequence[str],
    ) -> list[Tensor | None]:
        if len(inputs) > len(function.input) or any(outputs[len(function.output) :]):
            counts = f"{len(function.input)} inputs and {len(function.output)} outputs"
            raise ModelError(f"{function.name} {node!r}: the function has only {counts}")
        values = {name: tensor for name, tensor in zip(function.input, inputs) if tensor is not None}
        scope = Scope(
            self.shared,
            self.draft,
            {**self.opsets, **read_opsets(function.opset_import)},
            function,
            values,
            arguments={**{default.name: default for default in function.attribute_proto}, **attributes},
            absent=[name for name in function.input if name not in values],
            prefix=f"{node if len(node) < MAX_PREFIX else self.draft.unused_name('call')}/",
            depth=self.depth + 1,
            is_vague=self.is_vague,
        )
        scope.add_nodes(function.node)
        return [scope.result(name) if wanted else None for name, wanted in zip(function.output, outputs)]

    def _named(
        self, results: Sequence[Tensor | None], names: Sequence[str], inputs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Give a node's output names to the tensors that took its place. One that has a name gets a second."""
        named, tensors = set(inputs), self.draft.tensors
        for tensor, name in zip(results, names):
            if tensor is not None and name:
                if tensor not in named:
                    del tensors[tensor.name]
                    tensor.name = name
                tensors[name] = tensor
                named.add(tensor)
        return results  # type: ignore[return-value]  # only an output with no name is None

    def _foreign(
        self,
        step: Step,
        node: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, AttributeProto],
        names: Sequence[str],
        why: str,
    ) -> Sequence[Tensor]:
        kept = [AttributeProto.FromString(attribute.SerializeToString()) for attribute in attributes.values()]
        for attribute, key in zip(kept, attributes):
            attribute.name = key
        is_constant = step.op_type == "Constant" and not step.domain and "value" in attributes
        op = Foreign(
            domain=step.domain,
            op_type=step.op_type,
            version=self.opsets.get(step.domain, 1),
            why=why,
            attributes=kept,
            slots=tuple(tensor is not None for tensor in inputs),
            output_dtypes=[self._declared_dtype(name) for name in step.outputs],
            shape=attributes["value"].t.dims[:] if is_constant else None,
            keeps_shape=not step.domain and step.op_type in _KEEP_SHAPE and any(inputs[:1]),
        )
        operands = [tensor for tensor in (*inputs, *map(self.values.get, step.captures)) if tensor is not None]
        added = self.draft.add_node(op, operands, node, names)
        if not self.notes:  # a saved graph comes back as it was
            self.shared.sequences.remember(added)
        return added.outputs

    def _declared_dtype(self, name: str) -> DType:
        """The only use of value_info: its shapes are too often stale."""
        if self._declared is None:
            outputs = self.source.output if isinstance(self.source, GraphProto) else ()
            self._declared = {v.name: v.type.tensor_type.elem_type for v in (*self.source.value_info, *outputs)}
        return dtypes.ONNX_CODES.get(self._declared.get(name, 0), dtypes.UNKNOWN)

    def _add_bodies(
        self, call: Call, graphs: Mapping[str, GraphProto], outer: Mapping[str, Tensor], passage: Passage
    ) -> None:
        """Make each graph attribute a Graph, whose last inputs are the outer values that the node passes on."""
        # What a node computes is no constant of the body's: a run that breaks an assumption may change it.
        constants = self.shared.constants
        for is_vague in (True,) if self.is_vague else (False, True):
            captured = {name: tensor for name, tensor in outer.items() if is_vague or tensor not in constants}
            try:
                bodies = {key: self._body(g, call, outer, captured, is_vague, passage) for key, g in graphs.items()}
                break
            except InferenceError:  # it may be a branch that never runs for these types; the operator's rule decides
                if is_vague:
                    raise
        call.attributes |= bodies | ({"captured": len(captured)} if captured else {})
        call.inputs += captured.values()

    def _body(
        self,
        graph: GraphProto,
        call: Call,
        outer: Mapping[str, Tensor],
        captured: Container[str],
        is_vague: bool,
        passage: Passage,
    ) -> Graph:
        check_body_names(graph, self.values)
        body, own = Graph(), own_names(graph)
        draft = body.draft
        draft.reserved.update(own, outer)
        scope = attrs.evolve(self, draft=draft, source=graph, values={}, prefix="", depth=self.depth + 1, declared=None)
        scope.notes = None
        scope.is_vague, scope.absent = is_vague, [name for name in self.absent if name not in own]
        for value, type in zip(graph.input, _formal_types(graph, call)):
            scope.values[value.name] = draft.add_input(value.name, type.dtype, type.shape)
        inner = {}
        for name, tensor in outer.items():
            local = draft.unused_name(name) if name in own else name  # only another branch reads the outer one
            if name in captured:
                scope.values[local] = draft.add_input(local, tensor.type.dtype, None if is_vague else tensor.type.shape)
            elif tensor.data is not None:
                scope.values[local] = scope._constant(tensor.data, local)
            inner[tensor] = scope.values[local]
        passage.enter(draft, inner)
        scope.add_contents(graph)
        return body

    def _restore_bodies(self, call: Call, graphs: Mapping[str, GraphProto], captures: Sequence[str]) -> bool:
        """As they were saved, with the same inputs. False if they were not saved so, or have been changed since."""
        saved = {key: notes for key, graph in graphs.items() if self.notes and (notes := Notes.read(graph))}
        captured = next((notes.captured for notes in saved.values()), [])
        if len(saved) != len(graphs) or not set(captures) <= set(captured) <= self.values.keys():
            return False
        if any(
            n.captured != captured or len(n.types) != len(graphs[k].input) + len(captured) for k, n in saved.items()
        ):
            return False
        for key, graph in graphs.items():
            check_body_names(graph, self.values)
            body, shared = Graph(), copy.copy(self.shared)
            shared.node_names = set()
            values = dict(zip([*(value.name for value in graph.input), *captured], saved[key].add_inputs(body.draft)))
            scope = Scope(shared, body.draft, self.opsets, graph, values, depth=self.depth + 1, notes=saved[key])
            scope.add_contents(graph)
            call.attributes[key] = body
        call.attributes["captured"] = len(captured)
        call.inputs += [self.values[name] for name in captured]
        return True

    def _node_name(self, step: Step) -> str:
        """Return a name that no other node of the model has."""
        taken, given = self.shared.node_names, step.proto.name
        name = stem = self.prefix + (given or step.op_type)
        if not given or name in taken:
            name = self.draft.unused_name(stem)
        while name in taken:  # each subgraph counts from 0 again
            name = self.draft.unused_name(f"{stem}_{len(taken)}")
        taken.add(name)
        return name

    def _unused(self, name: str) -> str:
        return self.draft.unused_name(name) if name in self.draft.tensors or name in self.draft.reserved else name


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    """Return a graph's initializers, dense and sparse, by name."""
    stored: list[tuple[str, TensorProto | SparseTensorProto]] = [(t.name, t) for t in graph.initializer]
    stored += [(t.values.name, t) for t in graph.sparse_initializer]
    return by_name(stored, f"the graph {graph.name!r}", "initializers")


def _weight_type(tensor: TensorProto | SparseTensorProto) -> TensorType | None:
    """If it is a float tensor in the model itself, too large for inference to follow. Reading one would copy it."""
    if (
        isinstance(tensor, TensorProto)
        and tensor.data_location != TensorProto.EXTERNAL
        and len(tensor.dims) <= MAX_RANK
    ):
        dtype, shape = dtypes.ONNX_CODES.get(tensor.data_type), tuple(tensor.dims[:])
        if dtype is not None and math.prod(shape) > MAX_ELEMENTS and min(shape) > 0 and dtype in dtypes.FLOATS:
            return TensorType(dtype, shape)
    return None


def _without_gradient(call: Call, op: str, results: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Mark what a function made, so that `og.grad` does not take its nodes' gradient for the operator's own."""
    sources = [x for x in call.inputs if x and x.type.dtype in dtypes.FLOATS]
    return [
        call.apply("_LostGradient", y, *sources, of=op) if y and sources and y.type.dtype in dtypes.FLOATS else y
        for y in results
    ]


def _formal_types(graph: GraphProto, call: Call) -> list[TensorType]:
    """The operands' dtypes, since a body need not declare any. Shapes may change from one trip to the next."""
    if call.op == "Loop":
        shapes = [(1,) * bool(value.type.tensor_type.shape.dim) for value in graph.input]  # scalars, or as declared
        types = list(map(TensorType, (dtypes.INT64, dtypes.BOOL), [*shapes, (), ()]))
        types += [TensorType(call.input(index).type.dtype, None) for index in range(2, len(call.inputs))]
    elif call.op == "Scan":
        operands = [tensor for tensor in call.inputs if tensor is not None]
        types = [TensorType(tensor.type.dtype, None) for tensor in operands[-len(graph.input) :]]
    else:
        types = [TensorType(declared_dtype(value), None) for value in graph.input]
    if len(types) != len(graph.input):
        raise ModelError(f"{call.op} {call.node!r}: its body must have {len(types)} inputs, not {len(graph.input)}")
    return types


def _advice(step: Step, version: int) -> str:
    if schema_of(step.domain, step.op_type, version) and ("Sequence" in step.op_type or "Optional" in step.op_type):
        return (
            "sequences and optionals are not supported, but for splits, and lists that are appended to outside any If"
        )
    name = registered_name(step.domain, step.op_type)
    return f"no such operator is registered; define it with @og.register_op({name!r}) and a kernel, then load again"
