"""`Graph.extract`: the part of a graph between some of its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opgraph import dims, dtypes
from opgraph.builder.copier import Copier
from opgraph.builder.draft import Draft
from opgraph.builder.size_nodes import size_tensor
from opgraph.dims import Binding, Expr, Size
from opgraph.errors import GraphError
from opgraph.ir import Node, Tensor


def extract(copier: Copier, source: Draft, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    """Write into the copier's graph the nodes that compute the outputs from the inputs."""
    renamed = _declare_inputs(copier, source, inputs)
    known = set(copier.draft.knowledge.symbols)

    def restated(node: Node) -> list[Size] | None:
        """What a Shape node gives, if the new inputs' shapes tell it. It may read a value from before the cut."""
        [output] = node.outputs
        if output.data is not None:
            return list(output.data.tolist())
        sizes = [] if output.elements is None else [renamed.get(size, size) for size in output.elements.tolist()]
        return sizes if sizes and output.is_known and dims.symbols_of(*sizes) <= known else None

    before_cut = _before_cut(source, set(inputs.values()))
    shapes = {
        node: sizes
        for node in source.nodes
        if node.op.op_name == "Shape" and node.outputs[0] in before_cut and (sizes := restated(node))
    }
    needed = _needed_nodes(source, inputs, outputs, list(shapes))
    for node in copier.nodes():
        if node in needed and node in shapes:
            vector = size_tensor(copier.draft, shapes[node], dtypes.INT64)
            copier.now[node.outputs[0]] = vector
        elif node in needed:
            # An output that is now an input leaves its name, and its readers, to that input.
            kept = tuple(Tensor("", t.type) if t in copier.now or t.name in inputs else t for t in node.outputs)
            copy = copier.copy(attrs.evolve(node, outputs=kept))
            for old, new in zip(node.outputs, copy.outputs):
                copier.now.setdefault(old, new)
    if not shapes:  # the nodes that stand for those rest on the formulas
        copier.draft.labels = {(name, axis) for name, axis in source.labels if name in inputs}
    copier.keep_demands(source.knowledge.requirements)
    copier.draft.outputs.update({name: copier[tensor] for name, tensor in outputs.items()})


def needed_inputs(source: Draft, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The graph's own inputs that these outputs are computed from."""
    inputs = {tensor.name: tensor for tensor in source.inputs}
    read = {tensor for node in _needed_nodes(source, inputs, outputs, []) for tensor in node.inputs}
    return {name: tensor for name, tensor in inputs.items() if tensor in read or tensor in outputs.values()}


def _declare_inputs(copier: Copier, source: Draft, inputs: Mapping[str, Tensor]) -> dict[Size, Size]:
    """Returns the new symbol of each size whose own symbols a run could not read from the new inputs' shapes."""
    draft, renamed = copier.draft, dict[Size, Size]()
    readable = Binding()
    readable.solve((size, 1) for tensor in inputs.values() for size in tensor.type.shape or ())
    copier.keep_symbols(readable.values)
    for name, tensor in inputs.items():
        shape = tensor.type.shape
        for axis, size in enumerate(shape or ()):
            if isinstance(size, Expr) and not readable.covers(size) and size not in renamed:
                renamed[size] = draft.symbol_for_axis(name, axis)
        shape = shape and tuple(renamed.get(size, size) for size in shape)
        copier.now[tensor] = draft.add_input(name, tensor.type.dtype, shape, source.defaults.get(tensor.name))
    for size, symbol in renamed.items():
        low, high = source.knowledge.facts.bounds(size)
        if (bounds := (symbol >= low) & (symbol <= high)) is not True:  # type: ignore[operator]
            draft.require(bounds, f"needed by the extraction: it stands for {size}", str(bounds))
    return renamed


def _before_cut(source: Draft, inputs: set[Tensor]) -> set[Tensor]:
    """The values that cannot be computed from the new inputs."""
    lost = set(source.inputs) - inputs
    for node in source.nodes:
        if not lost.isdisjoint(node.inputs):
            lost.update(tensor for tensor in node.outputs if tensor not in inputs)
    return lost


def _needed_nodes(
    source: Draft, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], restated: Sequence[Node]
) -> set[Node]:
    given, leaves = set(inputs.values()), set(restated)
    wanted = {tensor: name for name, tensor in outputs.items() if tensor not in given}  # each with an output needing it
    nodes = set()
    for node in reversed(source.nodes):
        if output := next((wanted[tensor] for tensor in node.outputs if tensor in wanted), None):
            nodes.add(node)
            if node not in leaves:
                wanted.update({tensor: output for tensor in node.inputs if tensor and tensor not in given})
    for tensor in source.inputs:
        if tensor in wanted:
            raise GraphError(
                f"cannot extract {wanted[tensor]!r} from the inputs {list(inputs)}: it needs {tensor.name!r} too"
            )
    return nodes
