"""How many floating-point operations each operator takes, by its definition and not by any one kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opgraph import dims, ops
from opgraph.dims import Size
from opgraph.dtypes import FLOATS
from opgraph.ir import Node, Shape, Tensor
from opgraph.ops.elementwise import Elementwise


class Uncountable(Exception):
    """The operator's work is not known, or the rank of an operand is not."""


# These only move, choose, convert or make up values.
_FREE = """Cast CastLike Constant ConstantOfShape Dropout EyeLike Identity MaxUnpool NonZero Range Shape Size
    StopGradient Unique UniqueND UniqueWithPad Where _Appended""".split()  # noqa: SIM905
# Operations for each element of the first input.
_PER_ELEMENT = {
    1: """ArgMax ArgMaxWithValue ArgMin ArgMinWithValue CumProd CumSum GlobalAveragePool GlobalMaxPool GlobalPool
        Hardmax ReduceLogSum ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum SumTo TopK PRelu""",
    2: """BatchNormalization DequantizeLinear GeGLU GlobalLpPool QuantizeLinear ReduceL1 ReduceL2 ReduceSumSquare
        SwiGLU""",
    3: "LpNormalization RotaryEmbedding",
    4: "RMSNormalization ReduceLogSumExp",
    5: "LogSoftmax MeanVarianceNormalization Softmax",
    7: "GroupNormalization InstanceNormalization LayerNormalization",
}
_RATES = {name: rate for rate, names in _PER_ELEMENT.items() for name in names.split()}


def flops_of(node: Node) -> Size:
    """A multiply-add is 2, and so a product's bias is free. An elementwise function is 1 for each result."""
    op, name = node.op, node.op.op_name
    for y in node.outputs:
        _shape(y)
    if node.body is not None:
        return sum(map(flops_of, node.body.nodes))
    if name in _PRODUCTS:
        return 2 * _PRODUCTS[name](op, node.outputs[0], *node.inputs)
    if (
        op.moves
        or name in _FREE
        or not any(x is not None and x.type.dtype in FLOATS for x in (*node.inputs, *node.outputs))
    ):
        return 0
    if name in _RATES:
        return _RATES[name] * elements(node.inputs[0])
    if isinstance(op, Elementwise):
        return elements(node.outputs[0]) * (max(len(node.inputs) - 1, 1) if op.signature.inputs[-1].variadic else 1)
    if isinstance(
        op, ops.MaxPool | ops.MaxPoolND | ops.MaxPoolWithArgmaxV2 | ops.AvgPool | ops.AveragePool | ops.LpPool
    ):
        return elements(node.outputs[0]) * dims.product(w.kernel for w in op.windows(_shape(node.inputs[0])[2:]))
    if isinstance(op, ops.Resize):
        taps = {"nearest": 0, "linear": 2, "cubic": 4}[op.mode]
        resized = sum(not dims.same(a, b) for a, b in zip(_shape(node.inputs[0]), _shape(node.outputs[0])))
        return 2 * taps * resized * elements(node.outputs[0])
    raise Uncountable


def elements(tensor: Tensor | None) -> Size:
    return dims.product(_shape(tensor))


def _shape(tensor: Tensor | None) -> Shape:
    if tensor is None or tensor.type.shape is None:
        raise Uncountable
    return tensor.type.shape


def _matrix(op: Any, y: Tensor, a: Tensor, *_: Any) -> Size:
    return elements(y) * _shape(a)[-2 if getattr(op, "transA", False) and len(_shape(a)) > 1 else -1]


def _windows(cells: Tensor, w: Tensor) -> Size:
    """Each element on the side of a convolution that has the channels of w's first axis meets one whole filter."""
    return elements(cells) * dims.product(_shape(w)[1:])


def _einsum(op: Any, y: Tensor, *inputs: Tensor) -> Size:
    """As if the inputs were multiplied from left to right, and each label summed as soon as none needs it."""
    labels, result = op.labels([len(_shape(x)) for x in inputs])
    sizes: dict[str, Size] = {}
    for term, x in zip(labels, inputs):
        sizes |= {label: dims.broadcast(sizes.get(label, 1), size) for label, size in zip(term, _shape(x))}
    held, total = set(labels[0]), list[Size]()
    for index, term in enumerate(labels[1:], 2):
        total.append(dims.product(sizes[label] for label in held.union(term)))
        held = held.union(term) & set(result).union(*labels[index:])
    return sum(total)


def _attention(op: Any, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, past: Tensor | None, *_: Any) -> Size:
    return (elements(q) + elements(y)) * (_shape(k)[-2] + (0 if past is None else _shape(past)[2]))


def _recurrent(op: Any, y: Tensor, x: Tensor, w: Tensor, r: Tensor, *_: Any) -> Size:
    return dims.product(_shape(x)[:2]) * (elements(w) + elements(r))


# The multiply-adds, from the operator, its first output and its inputs.
_PRODUCTS: dict[str, Callable[..., Size]] = {
    **dict.fromkeys(("MatMul", "Gemm", "MatMulInteger", "QLinearMatMul"), _matrix),
    **dict.fromkeys(("Conv", "ConvInteger", "DeformConv"), lambda op, y, x, w, *_: _windows(y, w)),
    **dict.fromkeys(
        ("ConvGradInput", "ConvGradFilter"), lambda op, y, x, w, dy: _windows(x if op.transposed else dy, w)
    ),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    "QLinearConv": lambda op, y, x, scale, zero, w, *_: _windows(y, w),
    "ConvTranspose": lambda op, y, x, w, *_: _windows(x, w),
    "Einsum": _einsum,
    "Attention": _attention,
}
