"""`load`: an ONNX model as a graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import attrs
import onnx

from opgraph import dtypes
from opgraph.builder import Graph
from opgraph.dims import Condition, Expr, parse_size
from opgraph.errors import GraphError, InferenceError, ModelError
from opgraph.ir import Tensor, TensorType
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.onnx.files import Source, naming_bad_text, read_model
from opgraph.onnx.functions import read_opsets
from opgraph.onnx.importer import Scope, Shared, Weights, initializers
from opgraph.onnx.inputs import InputTypes, as_saved
from opgraph.onnx.naming import FIRST_IR_WITH_DEFAULTS
from opgraph.onnx.notes import Notes
from opgraph.onnx.repeats import by_name


@attrs.frozen(eq=False)
class Imported:
    graph: Graph
    dim_texts: Mapping[str, str]  # for each symbol that was renamed, what the model calls it
    values: Mapping[str, Tensor]  # by their names in the model
    is_retyped: bool  # an input has been given another type than the model's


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
    weights: Weights = "read",
) -> Imported:
    """Return the graph of a model that was read from `path`, with what relates it to the model's own names."""
    require = [require] if isinstance(require, str | Condition) else () if require is None else require
    _check_options(inputs, dims, require, overridable)
    require = list(require)
    given = {name: str(type) for name, type in (inputs or {}).items()}
    with naming_bad_text(model):
        return _import(model, path, given, dims, require, overridable, weights)


def _check_options(inputs: object, dims: object, require: object, overridable: object) -> None:
    def is_table(option: object, kinds: type | tuple[type, ...]) -> bool:
        items = option.items() if isinstance(option, Mapping) else [(None, None)]
        return option is None or all(isinstance(k, str) and isinstance(v, kinds) for k, v in items)

    for name, option, is_valid, example in (
        ("inputs", inputs, is_table(inputs, (str, TensorType)), '{"x": "float32[1, 3, H, W]"}'),
        ("dims", dims, is_table(dims, (numbers.Integral, str, Expr)), '{"batch": 1}'),
        ("require", require, isinstance(require, Iterable) and not isinstance(require, Mapping | bytes), '["H >= 32"]'),
        ("overridable", overridable, overridable in (None, True, False), "True"),
    ):
        if not is_valid:
            raise GraphError(f"{name} must be written as in {name}={example}, not {option!r:.80}")


def _import(
    model: onnx.ModelProto,
    path: Path | None,
    given: Mapping[str, str],
    dims: Mapping[str, int | str] | None,
    require: Iterable[str],
    overridable: bool | None,
    weights: Weights,
    with_formulas: bool = True,
) -> Imported:
    graph, source = Graph(), model.graph
    notes = Notes.read(model)
    scope = Scope(Shared(model, path, weights), graph.draft, read_opsets(model.opset_import), source, notes=notes)
    stored = initializers(source)
    fixed = _fixed_initializers(model, True if notes and overridable is None else overridable) - given.keys()
    listed = by_name([(value.name, value) for value in source.input], f"the graph {source.name!r}", "inputs")
    fed = [as_saved(value) if notes else value for name, value in listed.items() if name not in fixed]
    declared = InputTypes(fed, given, dims or {}, bool(notes), with_formulas)
    graph.draft.labels = (
        {(name, axis) for name, axis in notes.labels if name not in given} if notes else declared.labels
    )
    if notes:
        notes.fixed = {name: parse_size(str(size)) for name, size in (dims or {}).items()}
    for name, type in declared.types.items():
        default = scope.shared.tensors.read(stored[name], name) if name in stored else None
        shape = default.shape if type.shape is None and default is not None and not notes else type.shape
        try:
            scope.values[name] = graph.draft.add_input(name, type.dtype, shape, default)
        except GraphError as error:
            raise ModelError(str(error)) from None
    for condition in require:
        graph.require(condition)
    try:
        scope.add_contents(source)
    except InferenceError:
        if not declared.labels:
            raise
        return _import(model, path, given, dims, require, overridable, weights, with_formulas=False)
    for value in source.output:
        type = scope.values[value.name].type
        if type.dtype is dtypes.UNKNOWN or (type.shape is None and not given):  # other inputs may give another rank
            name = notes.outputs.get(value.name, value.name) if notes else value.name
            graph.draft.declared_types[name] = value.type.SerializeToString()
    return Imported(graph, declared.texts, scope.values, bool(given))


def _fixed_initializers(model: onnx.ModelProto, overridable: bool | None) -> set[str]:
    """Return the inputs that have an initializer and are to be constants."""
    listed = {value.name for value in model.graph.input}
    stored = initializers(model.graph)
    both = listed & stored.keys()
    if not (model.ir_version >= FIRST_IR_WITH_DEFAULTS if overridable is None else overridable):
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
