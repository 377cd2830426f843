"""`load`: an ONNX model as a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import onnx

from opgraph import dtypes
from opgraph.builder import Graph
from opgraph.errors import GraphError, ModelError
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.onnx.files import Source, read_model
from opgraph.onnx.functions import read_opsets
from opgraph.onnx.importer import Scope, Shared, initializers
from opgraph.onnx.inputs import InputTypes

_FIRST_IR_WITH_DEFAULTS = 4  # until then, every initializer had to be listed as an input


@attrs.frozen(eq=False)
class Imported:
    graph: Graph
    dim_texts: Mapping[str, str]  # for each symbol that was renamed, what the model calls it


def load(
    model: Source,
    *,
    inputs: Mapping[str, str] | None = None,
    dims: Mapping[str, int | str] | None = None,
    require: str | Sequence[str] = (),
    overridable: bool | None = None,
) -> Graph:
    """Read an ONNX model: a path, bytes, ONNX's text syntax, or a ModelProto. Every tensor keeps its name.

    `inputs` replaces declared types, as in `{"x": "float32[1, 3, H, W]"}`. `dims` fixes named sizes, as in
    `{"batch": 1}`. `require` states facts that shorten the formulas, as in `["H % 32 == 0"]`.

    An initializer that is also an input is a default that a run may replace. But where a model lists all its
    initializers as inputs, weights included, the small ones that can decide shapes are constants.
    `overridable=True` makes defaults of them all, and `overridable=False` constants.
    """
    return import_model(*read_model(model), inputs=inputs, dims=dims, require=require, overridable=overridable).graph


def import_model(
    model: onnx.ModelProto,
    path: Path | None,
    *,
    inputs: Mapping[str, str] | None = None,
    dims: Mapping[str, int | str] | None = None,
    require: str | Sequence[str] = (),
    overridable: bool | None = None,
) -> Imported:
    graph, source, given = Graph(), model.graph, inputs or {}
    scope = Scope(Shared(model, path), graph.draft, read_opsets(model.opset_import), source)
    stored = initializers(source)
    fixed = _fixed_initializers(model, overridable) - given.keys()
    declared = InputTypes([value for value in source.input if value.name not in fixed], given, dims or {})
    for name, type in declared.types.items():
        default = scope.shared.tensors.read(stored[name], name) if name in stored else None
        shape = default.shape if type.shape is None and default is not None else type.shape
        try:
            scope.values[name] = graph.draft.add_input(name, type.dtype, shape, default)
        except GraphError as error:
            raise ModelError(str(error)) from None
    for condition in [require] if isinstance(require, str) else require:
        graph.require(condition)
    scope.add_initializers(source)
    scope.add_nodes(source.node)
    graph.draft.outputs = {value.name: scope.result(value.name) for value in source.output}
    return Imported(graph, declared.texts)


def _fixed_initializers(model: onnx.ModelProto, overridable: bool | None) -> set[str]:
    """The inputs that have an initializer and are to be constants."""
    listed = {value.name for value in model.graph.input}
    stored = initializers(model.graph)
    both = listed & stored.keys()
    if overridable is False or (overridable is None and model.ir_version < _FIRST_IR_WITH_DEFAULTS):
        return both
    dense = {name: tensor for name in both if isinstance(tensor := stored[name], onnx.TensorProto)}
    unsupported = {name for name, tensor in dense.items() if tensor.data_type not in dtypes.ONNX_CODES}
    floats = {name for name in dense.keys() - unsupported if dtypes.ONNX_CODES[dense[name].data_type] in dtypes.FLOATS}
    is_habit = len(both) == len(stored) and any(len(dense[name].dims) >= 2 for name in floats)
    if overridable or not is_habit:
        return unsupported
    scales = {name for node in model.graph.node if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
    return unsupported | {
        name
        for name, tensor in dense.items()
        if math.prod(tensor.dims) <= MAX_ELEMENTS and (name not in floats or name in scales or not tensor.dims)
    }
