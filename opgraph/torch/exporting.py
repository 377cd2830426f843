"""A graph that Dynamo captured, as an opgraph graph. PyTorch's own ONNX exporter does the translation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import onnxscript
import torch
from onnx.defs import OpSchema
from torch.fx.experimental.symbolic_shapes import free_symbols

from opgraph import registry
from opgraph.builder import Graph, Value
from opgraph.infer import Primitive, register_op
from opgraph.onnx import load
from opgraph.torch.custom_ops import DEFINED, NAMESPACE
from opgraph.torch.functions import spread

_OPSET = 23  # the first with Attention, RMSNormalization and RotaryEmbedding
_DOMAIN = "opgraph.torch"


@attrs.frozen
class Exported:
    """A graph, and the test of whether it is right for other tensors than those that it was exported for."""

    graph: Graph
    fits: Callable[[Sequence[torch.Tensor]], bool]


def export(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Sequence[int]]
) -> Exported | None:
    """The module's graph, which takes the tensors, with sizes that may vary on the `dynamic` axes of each.

    None if the module writes to one of them, which ONNX cannot say.
    """
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic]
    with torch.no_grad():
        program = torch.export.export(module, (list(tensors),), dynamic_shapes=(shapes,), strict=False)
        translations = {getattr(getattr(torch.ops, NAMESPACE), name).default: _translation(name) for name in DEFINED}
        result = torch.onnx.export(program, opset_version=_OPSET, custom_translation_table=translations, verbose=False)
    assert result is not None and result.exported_program is not None
    if result.exported_program.graph_signature.user_inputs_to_mutate:
        return None
    if not registry.find(f"{_DOMAIN}::CustomOp"):
        register_op(f"{_DOMAIN}::CustomOp")(CustomOp)
    return Exported(load(result.model_proto), _guard(program))


def _guard(program: torch.export.ExportedProgram) -> Callable[[Sequence[torch.Tensor]], bool]:
    """The exporter breaks operators into smaller ones, and may decide more about sizes on the way than Dynamo did."""
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    sizes = [size for x in inputs for size in x.shape]
    shape_env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if shape_env is None:
        return lambda tensors: [size for x in tensors for size in x.shape] == sizes
    symbols = free_symbols(sizes)  # the other guards are on strides, which do not reach the graph
    guards = [guard for guard in shape_env.guards if shape_env.replace(guard.expr).free_symbols <= symbols]
    code = shape_env.produce_guards_expression(sizes, guards=guards, ignore_static=False) or "True"

    @functools.lru_cache(maxsize=64)
    def holds(*shapes: torch.Size) -> bool:
        return bool(shape_env.evaluate_guards_expression(code, [size for shape in shapes for size in shape]))

    return lambda tensors: holds(*[x.shape for x in tensors])


class CustomOp(Primitive):
    """Stands in the ONNX model for the operator that `custom_op` gave PyTorch under the name `definition`."""

    definition: str
    present: tuple[int, ...]

    def expand(self, g: Graph, *inputs: Value) -> Any:
        found = DEFINED[self.definition]
        return g.apply(found.op, *spread(inputs, map(bool, self.present)), outputs=found.outputs)


def _translation(name: str) -> Callable[..., Any]:
    """Writes a call of a custom op as a CustomOp node."""
    definition = DEFINED[name]

    def translate(*arguments: Any) -> Any:
        call, inputs = definition.bind(arguments)
        variadic, kinds = OpSchema.FormalParameterOption.Variadic, OpSchema.AttrType
        schema = OpSchema(
            "CustomOp",
            _DOMAIN,
            1,
            inputs=[OpSchema.FormalParameter("inputs", "T", param_option=variadic, is_homogeneous=False, min_arity=0)],
            outputs=[OpSchema.FormalParameter(f"output{index}", "T") for index in range(call.outputs)],
            type_constraints=[("T", ["tensor(float)"], "")],
            attributes=[OpSchema.Attribute("definition", kinds.STRING), OpSchema.Attribute("present", kinds.INTS)],
        )
        op = onnxscript.values.Op(onnxscript.values.Opset(_DOMAIN, 1), "CustomOp", schema)
        return op(*inputs, definition=name, present=list(map(int, call.present)))

    return translate
