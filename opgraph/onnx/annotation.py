"""`annotate`: the same model, with its types filled in."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from opgraph.dims import Size
from opgraph.dtypes import DType
from opgraph.ir import Shape, TensorType
from opgraph.onnx.files import Source, read_model
from opgraph.onnx.loading import Imported, import_model
from opgraph.onnx.types import arithmetic, write_type


def annotate(
    model: Source,
    *,
    inputs: Mapping[str, str] | None = None,
    dims: Mapping[str, int | str] | None = None,
    require: str | Sequence[str] = (),
    overridable: bool | None = None,
) -> ModelProto:
    """A copy of the model with a type for every tensor, in place of the ones it had. The options are `load`'s.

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
    """Change the model that was imported."""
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
            if old[name].HasField("type"):
                graph.value_info.append(old[name])
        elif encoded := written(type.dtype, type.shape):
            value = add()
            value.MergeFromString(encoded)
            value.name = name
