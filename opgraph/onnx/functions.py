"""Finds the function that a node calls: one of the model's own, or ONNX's body for a standard operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs

from opgraph.errors import ModelError, UnsupportedError
from opgraph.ir import Tensor
from opgraph.onnx.limits import MAX_INLINED_NODES, MAX_INLINED_PER_NODE
from opgraph.onnx.naming import CODES, NEWEST_OPSET, OLDEST_OPSET, OWN_DOMAIN, OWN_VERSION, plain_domain
from opgraph.onnx.repeats import by_name, check_distinct
from opgraph.onnx.steps import Step, check_nesting, subgraphs

_Key: TypeAlias = tuple[str, str, str]  # domain, name, overload


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the version of each domain."""
    versions = by_name([(plain_domain(i.domain) or "ai.onnx", i.version) for i in imports], "the model", "opsets")
    opsets = {plain_domain(domain): version for domain, version in versions.items()}
    if opsets.get("", 1) < 1:
        raise ModelError(f"the model uses opset {opsets['']} of ONNX, which does not exist")
    for domain, newest in {"": NEWEST_OPSET, OWN_DOMAIN: OWN_VERSION}.items():
        if opsets.get(domain, 0) > newest:
            raise UnsupportedError(
                f"the model uses opset {opsets[domain]} of {domain or 'ONNX'}, and the newest supported is {newest}"
            )
    return opsets


def schema_of(domain: str, op_type: str, version: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, version, domain)
    except (defs.SchemaError, TypeError):
        return None


def changed_by_oldest_opset(op_type: str, version: int) -> bool:
    """Whether a standard operator meant something else in this opset than in the oldest one that is supported."""
    schema = schema_of("", op_type, OLDEST_OPSET) if version < OLDEST_OPSET else None
    return schema is not None and schema.since_version > version


class _Extent(NamedTuple):
    """How much some nodes come to, once inlined."""

    nodes: int = 0
    references: int = 0  # to the attributes of the function around them, each of which repeats what it is given


class ModelFunctions:
    """A model's own functions. Recursion and runaway expansion are refused before anything is inlined."""

    def __init__(self, model: onnx.ModelProto) -> None:
        keyed = [((plain_domain(f.domain), f.name, f.overload), f) for f in model.functions]
        self._functions = by_name(keyed, "the model", "functions")
        for function in self._functions.values():
            owner = f"the function {function.name!r}"
            check_distinct(function.input, owner)
            by_name([(default.name, default) for default in function.attribute_proto], owner, "attributes")
        self._extents: dict[_Key, _Extent] = {}
        self._written = 0  # nodes of the file that have been counted
        if self._functions:
            size = self._count(model.graph.node, [], 0).nodes
            if size > (limit := MAX_INLINED_NODES + MAX_INLINED_PER_NODE * self._written):
                raise ModelError(
                    f"the model's functions expand to {size:,} nodes, past the limit of {limit:,} for this file"
                )

    def called_by(self, step: Step) -> FunctionProto | None:
        return self._functions.get((step.domain, step.op_type, step.proto.overload))

    def _count(self, nodes: Iterable[NodeProto], callers: list[_Key], depth: int) -> _Extent:
        check_nesting(depth)
        total = references = 0
        for node in nodes:
            key = plain_domain(node.domain), node.op_type, node.overload
            callee, attributes = self._callee(key, callers, depth), self._attributes(node.attribute, callers, depth)
            # A large node takes as long to inline as many small ones.
            bulk = node.ByteSize() // 1024 + len(node.input) // 8 if callers or callee.nodes else 0
            self._written += 1 + bulk
            uses = max(callee.references, 1)
            total += 1 + callee.nodes + uses * (bulk + attributes.nodes)
            references += uses * attributes.references
        return _Extent(total, references)

    def _attributes(self, attributes: Sequence[AttributeProto], callers: list[_Key], depth: int) -> _Extent:
        inner = [self._count(graph.node, callers, depth + 1) for a in attributes for graph in subgraphs(a)]
        references = sum(bool(attribute.ref_attr_name) for attribute in attributes)
        return _Extent(sum(part.nodes for part in inner), references + sum(part.references for part in inner))

    def _callee(self, key: _Key, callers: list[_Key], depth: int) -> _Extent:
        if key in callers:
            chain = " calls ".join(repr(name) for _, name, _ in [*callers[callers.index(key) :], key])
            raise ModelError(f"the model's functions are recursive: {chain}")
        if key in self._functions and key not in self._extents:
            function, within = self._functions[key], [*callers, key]
            body = self._count(function.node, within, depth + 1)
            defaults = self._attributes(function.attribute_proto, within, depth).nodes
            defaults += sum(default.ByteSize() for default in function.attribute_proto) // 1024
            interface = (len(function.input) + len(function.attribute_proto) + len(function.opset_import)) // 8
            self._extents[key] = _Extent(body.nodes + body.references * defaults + interface, body.references)
        return self._extents.get(key, _Extent())


def standard_body(
    step: Step, opsets: Mapping[str, int], attributes: Mapping[str, AttributeProto], inputs: Sequence[Tensor | None]
) -> FunctionProto | None:
    """Return ONNX's definition of an operator by others, with the schema's defaults as the function's own."""
    version = opsets.get(step.domain, 1)
    schema = schema_of(step.domain, step.op_type, version)
    if schema is None:
        return None
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        node = NodeProto(op_type=step.op_type, domain=step.domain, input=step.inputs, output=step.outputs)
        for name, attribute in attributes.items():
            node.attribute.append(attribute)
            node.attribute[-1].name = name
        types = [_type_proto(tensor).SerializeToString() for tensor in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                _nearest(versions, version), node.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.checker.ValidationError):
            data = b""
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(_nearest(versions, version))  # type: ignore[attr-defined]
    else:
        return None
    body: FunctionProto = FunctionProto.FromString(data)
    if not body.node:
        raise UnsupportedError(
            "ONNX's definition of it does not cover these attributes and types, or needs fixed sizes"
        )
    for name, declared in schema.attributes.items():
        if declared.default_value.type:
            body.attribute_proto.append(declared.default_value)
            body.attribute_proto[-1].name = name
    return body


def _nearest(versions: Sequence[int], version: int) -> int:
    return max((v for v in versions if v <= version), default=min(versions))


def _type_proto(tensor: Tensor | None) -> TypeProto:
    if tensor is None:
        return TypeProto()
    sizes = tensor.type.shape
    shape = None if sizes is None else [size if isinstance(size, int) else str(size) for size in sizes]
    return onnx.helper.make_tensor_type_proto(CODES.get(tensor.type.dtype, 0), shape)
