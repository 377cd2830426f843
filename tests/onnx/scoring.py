"""Judge the shapes and dtypes annotated on an ONNX model against real runs.

The original model runs in onnxruntime once per binding in the ``NAME.json`` beside it::

    {"bindings": [{"batch": 2, "seq": 7}, ...],
     "int_inputs": {"ids": [0, 50]},        # low <= value < high; default [0, 2]
     "float_inputs": {"speed": [1.0, 1.0]}} # optional; default [-1, 1]

Every tensor produced by a top-level node gets one verdict:

exact       the dtype is right and every dim is an int, or an expression over the
            graph's input symbols, that equals the truth under all bindings;
wrong       a run contradicts a claim: dtype, rank, an int, an expression, or an
            invented symbol that stands for two different sizes in one run;
unresolved  anything else. A size that depends on tensor values is at best this.

"dynamic" counts only the tensors whose true shape differs between bindings.
The tool under test must start from a model passed through `strip_shapes`.
"""

from __future__ import annotations

import ast
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

Binding = Mapping[str, int]
Dim = int | str | None


class Truth(NamedTuple):
    dtype: int
    shapes: list[tuple[int, ...]]  # one per binding


class Verdict(NamedTuple):
    status: Literal["exact", "wrong", "unresolved"]
    detail: str = ""


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1 or abs(exponent) > 64 or max(map(abs, base.as_integer_ratio())) > 2**64:
        raise ValueError("unsupported power")
    return base**exponent.numerator


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: _power, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min, "Min": min, "max": max, "Max": max,
    "floor": math.floor, "ceiling": math.ceil, "Mod": operator.mod,
}  # fmt: skip


def evaluate(expression: str, symbols: Binding) -> Fraction | None:
    """Evaluate a dim_param exactly; None for unknown symbols or unsupported syntax."""

    def walk(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int(value) | float(value)):
                return Fraction(str(value))
            case ast.Name(name):
                return Fraction(symbols[name])
            case ast.UnaryOp(op, operand):
                return Fraction(_OPERATORS[type(op)](walk(operand)))
            case ast.BinOp(left, op, right):
                return Fraction(_OPERATORS[type(op)](walk(left), walk(right)))
            case ast.Call(ast.Name(name), args, []):
                return Fraction(_FUNCTIONS[name](*map(walk, args)))
        raise ValueError("unsupported syntax")

    if expression in symbols:
        return Fraction(symbols[expression])
    try:
        return walk(ast.parse(expression.strip(), mode="eval").body)
    except (ArithmeticError, KeyError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def strip_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with no value_info and no output shapes, in subgraphs too."""

    def strip(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
        graph.ClearField("value_info")
        for output in graph.output:
            if not isinstance(output, str) and output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        for node in graph.node:
            for attribute in node.attribute:
                for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    strip(body)

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    strip(copy.graph)
    for function in copy.functions:
        strip(function)
    return copy


def _dims(tensor: onnx.TypeProto.Tensor) -> list[Dim]:
    return [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in tensor.shape.dim]


def make_inputs(model: onnx.ModelProto, spec: Mapping[str, Any], binding: Binding) -> dict[str, Any]:
    """Return reproducible random inputs for one binding."""
    rng = np.random.default_rng(0)
    weights = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for info in model.graph.input:
        if info.name in weights:
            continue
        shape = []
        for dim in _dims(info.type.tensor_type):
            size = evaluate(str(dim), binding)
            if size is None or size.denominator != 1:
                raise ValueError(f"{binding} gives no size to dim {dim!r} of input {info.name!r}")
            shape.append(int(size))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        draw, ranges, default = (
            (rng.integers, "int_inputs", (0, 2)) if dtype.kind in "iub" else (rng.uniform, "float_inputs", (-1, 1))
        )
        low, high = spec.get(ranges, {}).get(info.name, default)
        feeds[info.name] = np.asarray(draw(low, high, shape), dtype)
    return feeds


def plain_session(model: onnx.ModelProto) -> ort.InferenceSession:
    """onnxruntime, running the nodes as they are written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def ground_truth(model: onnx.ModelProto, spec: Mapping[str, Any]) -> dict[str, Truth]:
    """Run the model under each binding; return every node output tensor, in graph order."""
    probe = strip_shapes(model)
    names = [name for node in probe.graph.node for name in node.output if name]
    exposed = {output.name for output in probe.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in exposed)
    runtime = plain_session(probe)
    truth: dict[str, Truth] = {}
    for binding in spec["bindings"]:
        for name, value in zip(names, runtime.run(names, make_inputs(model, spec, binding))):
            if isinstance(value, np.ndarray):  # sequences and maps are not scored
                dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                truth.setdefault(name, Truth(dtype, [])).shapes.append(value.shape)
    return truth


def judge(annotated: onnx.ModelProto, truth: Mapping[str, Truth], bindings: Sequence[Binding]) -> dict[str, Verdict]:
    """Give each tensor in `truth` a verdict. An invented symbol is fixed by its first use."""
    graph = annotated.graph
    claims = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims).tensor_type for t in graph.initializer}
    for info in (*graph.value_info, *graph.output):
        if info.name not in claims or info.type.tensor_type.HasField("shape"):
            claims[info.name] = info.type.tensor_type
    runs = [dict(binding) for binding in bindings]  # these also collect the invented symbols

    def verdict(claim: onnx.TypeProto.Tensor, true: Truth) -> Verdict:
        if claim.elem_type and claim.elem_type != true.dtype:
            name = onnx.TensorProto.DataType.Name
            return Verdict("wrong", f"dtype {name(claim.elem_type)}, truly {name(true.dtype)}")
        if not claim.HasField("shape"):
            return Verdict("unresolved", "no rank")
        dims = _dims(claim)
        resolved, contradicted = True, False
        for binding, run, shape in zip(bindings, runs, true.shapes, strict=True):
            if len(dims) != len(shape):
                return Verdict("wrong", f"{dims}, truly {true.shapes}")
            for dim, size in zip(dims, shape):
                value = evaluate(dim, binding) if isinstance(dim, str) else dim
                resolved &= value is not None
                if value is None and isinstance(dim, str):
                    value = evaluate(dim, run)
                    if value is None:
                        run[dim] = size
                contradicted |= value is not None and value != size
        if contradicted:
            return Verdict("wrong", f"{dims}, truly {true.shapes}")
        if not claim.elem_type:
            return Verdict("unresolved", "no dtype")
        return Verdict("exact") if resolved else Verdict("unresolved", str(dims))

    return {name: verdict(claims.get(name, onnx.TypeProto.Tensor()), true) for name, true in truth.items()}


def summarize(verdicts: Mapping[str, Verdict], truth: Mapping[str, Truth]) -> dict[str, int]:
    """Count the verdicts."""
    counts = Counter(verdict.status for verdict in verdicts.values())
    dynamic = [name for name, true in truth.items() if len(set(true.shapes)) > 1]
    return {
        "tensors": len(verdicts),
        "exact": counts["exact"],
        "wrong": counts["wrong"],
        "unresolved": counts["unresolved"],
        "dynamic": len(dynamic),
        "dynamic_exact": sum(verdicts[name].status == "exact" for name in dynamic),
    }
