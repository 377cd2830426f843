"""`annotate`: the same model, with its types filled in."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from opgraph.dims import Size
from opgraph.dtypes import DType
from opgraph.ir import Shape, TensorType
from opgraph.onnx.checking import nested_graphs, passes_inference, write_numbers_as_text
from opgraph.onnx.files import Source, read_model
from opgraph.onnx.functions import read_opsets
from opgraph.onnx.loading import Imported, import_model
from opgraph.onnx.naming import plain_domain
from opgraph.onnx.types import arithmetic, declare_results, forget_sizes, tensor_type_of, write_type


def annotate(
    model: Source,
    *,
    inputs: Mapping[str, str] | None = None,
    dims: Mapping[str, int | str] | None = None,
    require: str | Sequence[str] = (),
    overridable: bool | None = None,
) -> ModelProto:
    """Return a copy of the model with a type for every tensor, in place of the ones it had. The options are `load`'s.

    Nodes and names are untouched, and external data stays where it is. Sizes are formulas in Python's arithmetic.
    """
    source, path = read_model(model)
    imported = import_model(
        source, path, inputs=inputs, dims=dims, require=require, overridable=overridable, weights="typed"
    )
    if source is model:
        source = ModelProto()
        source.CopyFrom(model)
    fill_in_types(source, imported)
    return source


def fill_in_types(model: ModelProto, imported: Imported) -> None:
    """Write the inferred types into the model that was imported, so that ONNX's checker still accepts it."""
    _write_main_types(model, imported)
    if imported.is_retyped or not passes_inference(model):
        _forget_subgraph_sizes(model, imported)
        if not passes_inference(model):
            write_numbers_as_text(model)


def _forget_subgraph_sizes(model: ModelProto, imported: Imported) -> None:
    """Remove the sizes that subgraphs declare, which were written for other types than the main graph now has."""
    for graph in nested_graphs(model.graph.node):
        for value in (*graph.input, *graph.output):
            forget_sizes(value)
        for tensor in map(tensor_type_of, graph.value_info):
            if tensor.HasField("shape"):
                tensor.ClearField("shape")
    if read_opsets(model.opset_import).get("", 0) > 8:  # until then, a Scan had a batch axis too
        for node in model.graph.node:
            if not plain_domain(node.domain) and node.op_type in ("Loop", "Scan"):
                declare_results(node, [imported.values[name].type if name else None for name in node.output])


def _write_main_types(model: ModelProto, imported: Imported) -> None:
    graph, draft, values = model.graph, imported.graph.draft, imported.values

    @functools.cache
    def as_declared(size: Size) -> int | str:
        return imported.dim_texts.get(str(size)) or arithmetic(size)

    @functools.cache
    def simplified(size: Size) -> int | str:
        return as_declared(draft.knowledge.facts.simplify(size))

    fed = set(draft.inputs)
    for value in graph.input:
        if (tensor := values[value.name]) in fed:
            write_type(value, tensor.type, as_declared)
    for value in graph.output:
        write_type(value, values[value.name].type, simplified)

    old, outputs = {value.name: value for value in graph.value_info}, {value.name for value in graph.output}
    del graph.value_info[:]
    add = graph.value_info.add

    @functools.cache
    def written(dtype: DType, shape: Shape | None) -> bytes:
        write_type(value := ValueInfoProto(), TensorType(dtype, shape), simplified)
        return bytes(value.SerializeToString())

    for name in [name for node in graph.node for name in node.output[:] if name and name not in outputs]:
        type = values[name].type
        if name in old:  # its doc string, metadata and denotations stay
            write_type(old[name], type, simplified)
            if type.shape is None and tensor_type_of(old[name]).HasField("shape"):  # only an input or output needs one
                tensor_type_of(old[name]).ClearField("shape")
            if old[name].HasField("type"):
                graph.value_info.append(old[name])
        elif encoded := written(type.dtype, type.shape):
            value = add()
            value.MergeFromString(encoded)
            value.name = name
