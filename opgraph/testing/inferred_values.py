"""Holds the values that inference gives an output, through `infer_values` or `moves`, against the kernel's."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opgraph import dims, dtypes
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.errors import InferenceError
from opgraph.infer import hooks
from opgraph.infer.engine import infer_node
from opgraph.infer.primitive import defines
from opgraph.ir import Element, Node, Ratio, Tensor, TensorType
from opgraph.ir.elements import as_elements, evaluate_elements
from opgraph.testing.comparing import difference
from opgraph.testing.faults import Fault, python_error, without_node

_REACH = 9  # of the whole numbers that stand in for sizes
_HOLD_SIZES = (*dtypes.INDICES, *dtypes.FLOATS, dtypes.BOOL)  # a narrower integer may wrap where a formula does not
_Arrays = Sequence[HostArray | None]


def declares_values(node: Node) -> bool:
    return bool(node.op.moves or node.op.infers_tensors or defines(node.op, "infer_values"))


def check_inferred_values(g: Graph, feeds: Mapping[str, HostArray], binding: Binding, data: Collection[str]) -> bool:
    """Raise a Fault if inference gives the node of `g` a wrong value. Returns whether it gave any to compare.

    Inference is asked once with the graph's own symbolic shapes, and then with the feeds' values as formulas.
    """
    node = g.draft.nodes[-1]
    arrays = [x and feeds[x.name] for x in node.inputs]
    compared = _compare(g, node, arrays, binding)
    names = [node.op.signature.input_at(index).name for index in range(len(arrays))]
    moved = {i for i, x in enumerate(node.inputs) if x and (x.name in data or names[i] in node.op.moves)}
    read = {i for i in node.wanted if names[i] not in node.op.host_inputs}
    for symbolic in {frozenset(moved), frozenset(moved | read)} - {frozenset()}:
        whole = [_whole(x) if x is not None and i in symbolic else x for i, x in enumerate(arrays)]
        if all(x is None or x.dtype in _HOLD_SIZES for i, x in enumerate(whole) if i in symbolic):
            compared |= _compare_as_formulas(node, whole, symbolic)
        takes_any = not any(node.op.signature.input_at(i).allowed for i in symbolic)  # so no variant has int64
        if takes_any and any(
            x is not None and x.dtype not in dtypes.INDICES for i, x in enumerate(whole) if i in symbolic
        ):
            as_sizes = [x.astype(dtypes.INT64) if x is not None and i in symbolic else x for i, x in enumerate(whole)]
            compared |= _compare_as_formulas(node, as_sizes, symbolic)
    return compared


def _whole(array: HostArray) -> HostArray:
    """Small whole numbers in the array's dtype, of both signs if it has them."""
    spread = array.astype(float).clip(-_REACH, _REACH) * (4 if array.dtype in dtypes.FLOATS else 1)
    if array.dtype in dtypes.SIGNED and spread.sum() % 2:
        spread -= 2
    return np.asarray(np.nan_to_num(spread).round().clip(-_REACH, _REACH) + 0.0).astype(array.dtype)


def _compare_as_formulas(node: Node, arrays: _Arrays, symbolic: Collection[int]) -> bool:
    """Once with formulas whose signs a rule can prove, and once with formulas that may have either sign."""
    compared = False
    for knows_signs in (True, False):
        sizes: dict[str, int] = {}
        inputs = [
            None if x is None else _as_formulas(x, knows_signs, sizes) if index in symbolic else Tensor.constant("", x)
            for index, x in enumerate(arrays)
        ]
        g = Graph()
        for name in sizes:
            g.input(f"size {name}", "bool", (name,))
        try:
            asked = len(node.outputs) if node.op.optional_outputs or node.op.variadic_outputs else None
            inferred = infer_node(g.draft.knowledge, node.op, inputs, "node", asked)
        except InferenceError as error:
            has_floats = any(x and x.elements is not None and x.type.dtype not in dtypes.INDICES for x in inputs)
            if python_error(error) and (node.op.moves or not has_floats):  # formulas in floats are not documented
                raise Fault("inferred values", f"given {_text(arrays)} as formulas, {without_node(error)}") from error
        else:
            compared |= _compare(g, inferred, arrays, Binding(sizes))
    return compared


def _as_formulas(array: HostArray, knows_signs: bool, sizes: dict[str, int]) -> Tensor:
    """A tensor whose elements are formulas, but for every third. Their symbols are added to `sizes`."""

    def element(position: int, value: float) -> Element:
        if position % 3 == 2:
            return value
        size = abs(int(value)) if knows_signs else int(value) + _REACH
        sizes[f"S{size}"] = size
        symbol = dims.symbol(f"S{size}")
        formula = symbol - _REACH if not knows_signs else -symbol if value < 0 else symbol
        return Ratio(formula) if array.dtype in dtypes.FLOATS else formula > 0 if isinstance(value, bool) else formula

    elements = as_elements((element(*pair) for pair in enumerate(array.ravel().tolist())), array.shape)
    return Tensor("", TensorType(array.dtype, array.shape), None, elements, True)


def _compare(g: Graph, node: Node, arrays: _Arrays, binding: Binding) -> bool:
    if all(y.data is None and y.elements is None for y in node.outputs):
        return False
    with contextlib.suppress(ZeroDivisionError):  # in a condition, which then does not hold
        conditions = [entry.condition for entry in (*g.requirements, *g.assumptions)]
        if all(binding.covers(condition) and binding.holds(condition) for condition in conditions):
            results = hooks.evaluate(node.op, arrays, [y.type for y in node.outputs]) if _is_static(node) else None
            for index, (y, result) in enumerate(zip(node.outputs, results or ())):
                if wrong := difference(_inferred(y, result, binding), result):
                    how = "infer_values" if defines(node.op, "infer_values") else "moves" if node.op.moves else "rule"
                    what = f"for {_text(arrays)}, inference by its {how} gives output {index} {wrong}"
                    raise Fault("inferred values", f"{what}, which is what the kernel gives")
            return any(result.size for result in results or ())
    return False


def _is_static(node: Node) -> bool:
    return all(y.type.is_static for y in node.outputs)


def _inferred(y: Tensor, result: HostArray, binding: Binding) -> HostArray:
    """The kernel's result, with each element that inference knows in its place."""
    if y.elements is None:
        return result if y.data is None else y.data
    pairs = zip(y.elements.flat, result.ravel().tolist())
    merged = as_elements((computed if said is None else said for said, computed in pairs), result.shape)
    return evaluate_elements(merged, result.dtype, binding)


def _text(arrays: _Arrays) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)} = {x.tolist()}" for x in arrays if x is not None)
