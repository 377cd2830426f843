"""Keeps quantised weights narrow, on a device that has tuned kernels for them.

Every form of a quantised product is first written as a float product between DequantizeLinear and QuantizeLinear
nodes. The weights' nodes are held back from folding, and count as constants to the passes in between. At the end, each
`_Linear` and `_Conv` takes in those nodes around it.
"""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from opgraph import dims, ops
from opgraph.backends.device import HostArray
from opgraph.builder import Value
from opgraph.dtypes import FLOAT32, FLOAT64, INT8, INT32, NIBBLES, UINT8, limits
from opgraph.ops import narrow, tuned
from opgraph.passes.fold import fold_constants
from opgraph.passes.patterns import CONSTANT, OPTIONAL, Matched, either
from opgraph.passes.rewriting import Rewriter, rule
from opgraph.passes.target import Target

_DQ, _Q = ops.DequantizeLinear, ops.QuantizeLinear
_ON_INTEGERS: dict[type, Any] = {tuned.Linear: narrow.QuantizedLinear, tuned.ChannelsLastConv: narrow.QuantizedConv}
_PRODUCTS, _QUANTIZED = tuple(_ON_INTEGERS), tuple(_ON_INTEGERS.values())
_LONGEST_SUM = 2**31 // 255**2  # any longer could overflow int32, which the floats that it stands for would not
_FEWEST_CHANNELS = 4  # in a group of a convolution. With fewer, floats are faster
_CODES_IN_A_BLOCK = 16  # a block has a multiple of this many


def keeps_packed(target: Target, op: type) -> bool:
    """Whether an operator is better not expanded, since that would unpack weights which the target reads packed."""
    return op is ops.microsoft.MatMulNBits and target.is_tuned(narrow.BlockLinear.op_name, FLOAT32)


def spell_quantized(graph: Rewriter) -> None:
    """Write quantised products in one form, and hold back their weights."""
    graph.apply(_qlinear, _rescaled, _n_bits, _requantized)
    graph.apply(_bare_sums)
    if _DQ in graph.kinds:
        normalised = {node.inputs[0] for node in graph.nodes if type(node.op) is ops.BatchNormalization}
        for node in graph.nodes:  # a BatchNormalization is folded into float weights, which gains more
            if type(node.op) in (ops.MatMul, ops.Gemm, ops.Conv) and node.outputs[0] not in normalised:
                _hold_back(graph, node.inputs[0], node.inputs[1], is_conv=type(node.op) is ops.Conv)


def absorb_quantization(graph: Rewriter) -> None:
    """Give products their held-back weights as codes, and fold those weights that none could take."""
    if graph.held_back:
        graph.apply(_on_integers, _on_blocks)
        graph.apply(_quantized_result)
        graph.held_back.clear()
        fold_constants(graph)


def _hold_back(graph: Rewriter, x: Any, w: Any, is_conv: bool) -> None:
    source = graph.producers.get(w)
    if source and type(source.op) is ops.Transpose and not is_conv:
        source = graph.producers.get(w := source.inputs[0])
    if source is None or type(source.op) is not _DQ or w.type.dtype == FLOAT64:
        return
    if is_conv:
        is_quantized = (before := graph.producers.get(x)) and type(before.op) is _DQ
        may_gain = is_quantized and graph.target.is_tuned(narrow.QuantizedConv.op_name, UINT8)
    else:
        may_gain = len(w.type.shape or ()) == 2 and graph.target.is_tuned(narrow.BlockLinear.op_name, FLOAT32)
    if may_gain and graph.may_touch(source):
        graph.held_back.add(w)


def _is_one(x: Value | None) -> bool:
    """Whether a scale or a zero point is one number."""
    return x is None or all(dims.same(size, 1) for size in x.shape)


def _dequantized_weights(graph: Rewriter, product: Matched, w: Value, scale: Any, zero: Value | None) -> Value | None:
    """The weights of an integer product as floats, if they are constants with a scale for each column or for all."""
    is_conv, scales = isinstance(product.op, ops.ConvInteger | ops.QLinearConv), graph.constant(scale)
    zeros = np.zeros((), w.dtype) if zero is None else graph.constant(zero)
    if graph.constant(w) is None or scales is None or zeros is None or scales.dtype != FLOAT32:
        return None
    axis = 0 if is_conv else 1
    if not (is_conv or len(w.shape) == 2) or not {scales.size, zeros.size} <= {1, w.shape[axis]}:
        return None
    scales, zeros = (np.resize(each, max(scales.size, zeros.size)) for each in (scales, zeros))
    return _DQ(axis=axis)(w, scales, zeros)  # type: ignore[no-any-return]


def _in_floats(product: Matched, *inputs: Any) -> Any:
    is_conv = isinstance(product.op, ops.ConvInteger | ops.QLinearConv)
    return (ops.Conv(**attrs.asdict(product.op, recurse=False)) if is_conv else ops.MatMul())(*inputs)


@rule(lambda product=(ops.QLinearMatMul, ops.QLinearConv): product(...))
def _qlinear(graph: Rewriter, product: Matched) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *biases = product.inputs
    scales = [graph.constant(scale) for scale in (x_scale, w_scale)]
    if not all(map(_is_one, (x_scale, x_zero, y_scale, y_zero))) or scales[0] is None:
        return None
    if (weights := _dequantized_weights(graph, product, w, w_scale, w_zero)) is None:
        return None
    steps = np.ravel(np.multiply(*scales))  # type: ignore[arg-type]
    biases = [_DQ(axis=0)(bias, steps) for bias in biases if bias is not None]
    return _Q()(_in_floats(product, _DQ()(x, x_scale, x_zero), weights, *biases), y_scale, y_zero)


@rule(
    lambda x_scale, w_scale=CONSTANT, product=(ops.MatMulInteger, ops.ConvInteger), both=ops.Mul: ops.Mul()(
        ops.Cast(to=FLOAT32)(product(...)), either(both(x_scale, w_scale), w_scale)
    ),
    shared=(ops.Mul,),
)
def _rescaled(graph: Rewriter, x_scale: Value | None, w_scale: Value, product: Matched, y: Value) -> Any:
    """Dynamic quantisation: the integer sums times both scales."""
    x, w, x_zero, w_zero = product.inputs
    after = len(y.shape) - 2 if type(product.op) is ops.ConvInteger else 0  # axes after that of the columns
    shape = w_scale.type.static_shape
    is_by_column = np.prod(shape) == 1 or (len(shape) > after and np.prod(shape) == shape[-1 - after])
    if not _is_one(x_scale) or not _is_one(x_zero) or not is_by_column or len(y.shape) != len(product.output.shape):
        return None
    if (weights := _dequantized_weights(graph, product, w, w_scale, w_zero)) is None:
        return None
    x_scale = x.graph.constant(np.float32(1)) if x_scale is None else x_scale
    return _in_floats(product, _DQ()(x, x_scale, *[x_zero] * (x_zero is not None)), weights)


@rule(lambda x, w=CONSTANT, x_zero=OPTIONAL, w_zero=OPTIONAL: ops.MatMulInteger()(x, w, x_zero, w_zero))
def _bare_sums(graph: Rewriter, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None) -> Any:
    zeros = np.zeros((), w.dtype) if w_zero is None else graph.constant(w_zero)
    if len(w.shape) != 2 or 0 in w.shape or zeros is None or not _is_one(x_zero):
        return None
    if not graph.target.is_tuned(narrow.QuantizedLinear.op_name, x.dtype):
        return None
    x_zero, ones = np.zeros((), x.dtype) if x_zero is None else x_zero, np.ones(w.type.static_shape[1], FLOAT32)  # type: ignore[assignment]
    return narrow.QuantizedLinear(to=INT32)(x, _centred(graph.constant(w), zeros), np.float32(1), x_zero, ones)


@rule(lambda x, widen=_DQ, narrow=_Q: narrow(widen(x, ...), ...), shared=True)
def _requantized(graph: Rewriter, x: Value, widen: Matched, narrow: Matched, y: Value) -> Value | None:
    """Bytes that are quantised again with the same scale and zero point come out as they were."""
    before, after = (_one_scale(graph, node) for node in (widen, narrow))
    is_exact = x.dtype.itemsize == 1 and x.dtype == y.dtype and widen.output.dtype == FLOAT32
    return x if is_exact and before is not None and before == after and 1e-30 < before[0] < 1e30 else None


def _one_scale(graph: Rewriter, node: Matched) -> tuple[float, int] | None:
    """The scale and the zero point of a QuantizeLinear or a DequantizeLinear in float32, if each is one constant."""
    _, scale, zero = node.inputs
    step, origin = graph.number(scale), 0 if zero is None else graph.number(zero)
    is_single = scale.dtype == FLOAT32 and (getattr(node.op, "precision", 0) or FLOAT32) == FLOAT32
    return None if step is None or origin is None or not is_single else (step, int(origin))


def _centred(codes: Any, zeros: HostArray) -> HostArray:
    """The codes less their zero points, as int8 if that holds them."""
    if codes.dtype == INT8 and not zeros.any():
        return codes  # type: ignore[no-any-return]
    centred: HostArray = codes.astype(np.int16) - zeros.astype(np.int16)
    return centred.astype(INT8) if centred.min() >= -128 and centred.max() <= 127 else centred


def _tables(weights: Matched, columns_axis: int) -> tuple[HostArray, HostArray, HostArray] | None:
    """The codes, scales and zero points of held-back weights. The last two are [columns, blocks of the sum].

    None if the scales vary in any other way.
    """
    codes, scales, zeros = (None if x is None else x.tensor.data for x in weights.inputs)
    assert codes is not None and scales is not None
    zeros = np.zeros(scales.shape, codes.dtype) if zeros is None else zeros
    is_along_columns = weights.op.axis % codes.ndim == columns_axis
    if codes.dtype.itemsize > 1:
        return None
    if scales.size == 1 or (is_along_columns and not weights.op.block_size):
        return codes, *(np.resize(table, (codes.shape[columns_axis], 1)) for table in (scales, zeros))  # type: ignore[return-value]
    if weights.op.block_size and not is_along_columns and codes.ndim == 2:
        return codes, *(table.T if columns_axis else table for table in (scales, zeros))  # type: ignore[return-value]
    return None


def _columns_axis(product: Matched) -> int:
    return int(type(product.op) is tuned.Linear and not product.op.transposed)


@rule(
    lambda x, values=_DQ, weights=_DQ, swap=ops.Transpose, product=_PRODUCTS: product(
        either(values(x, ...), swap(values(x, ...))), weights(...), ...
    ),
    shared=True,
)
def _on_integers(
    graph: Rewriter, x: Value, values: Matched, weights: Matched, swap: Matched | None, product: Matched, y: Value
) -> Any:
    kind, axis, (_, x_scale, x_zero) = _ON_INTEGERS[type(product.op)], _columns_axis(product), values.inputs
    if not graph.is_weight(weights.output) or not graph.target.is_tuned(kind.op_name, x.dtype):
        return None
    if y.dtype != FLOAT32 or not _is_one(x_scale) or (tables := _tables(weights, axis)) is None:
        return None
    codes, scales, zeros = tables
    is_thin = getattr(product.op, "group", 1) > 1 and codes.shape[1] < _FEWEST_CHANNELS
    if is_thin or scales.shape[1] > 1 or codes.size // len(scales) > _LONGEST_SUM:
        return None
    w = _centred(codes, zeros.reshape([-1 if each == axis else 1 for each in range(codes.ndim)]))
    x_zero = np.zeros((), x.dtype) if x_zero is None else x_zero
    op = kind(**attrs.asdict(product.op, recurse=False))
    return op(swap(x) if swap else x, w, x_scale, x_zero, scales.ravel().astype(FLOAT32), *product.inputs[2:])


@rule(lambda product=_QUANTIZED, narrow=_Q: narrow(product(...), ...))
def _quantized_result(graph: Rewriter, product: Matched, narrow: Matched, y: Value) -> Any:
    scaling = _one_scale(graph, narrow)
    if scaling is None or product.op.to != FLOAT32 or y.dtype not in (INT8, UINT8):
        return None
    return product(*product.inputs, to=y.dtype, y_scale=scaling[0], y_zero=scaling[1])


@rule(lambda x, weights=_DQ, product=tuned.Linear: product(x, weights(...), ...), shared=True)
def _on_blocks(graph: Rewriter, x: Value, weights: Matched, product: Matched) -> Any:
    axis = _columns_axis(product)
    if not graph.is_weight(weights.output) or (tables := _tables(weights, axis)) is None:
        return None
    codes, scales, zeros = tables
    depth, lowest = codes.shape[1 - axis], limits(codes.dtype)[0]
    size = weights.op.block_size if scales.shape[1] > 1 else depth + -depth % _CODES_IN_A_BLOCK
    if size % _CODES_IN_A_BLOCK:
        return None
    unsigned = np.zeros((len(scales), scales.shape[1] * size), UINT8)
    unsigned[:, :depth] = _unsigned(codes.T if axis else codes, lowest)
    bits = 4 if codes.dtype in NIBBLES else 8
    w = (_two_in_a_byte(unsigned) if bits == 4 else unsigned).reshape(*scales.shape, -1)
    epilogue = attrs.asdict(product.op, filter=lambda field, _: field.name != "transposed")
    op = narrow.BlockLinear(depth=depth, bits=bits, **epilogue)
    return op(x, w, scales, _unsigned(zeros, lowest), *product.inputs[2:])


@rule(lambda x, w=CONSTANT, scales=CONSTANT, product=ops.microsoft.MatMulNBits: product(x, w, scales, ...))
def _n_bits(graph: Rewriter, x: Value, w: Value, scales: Value, product: Matched) -> Any:
    op, (zero_points, groups, bias) = product.op, product.inputs[3:]
    if groups is not None or any(each is not None and graph.constant(each) is None for each in (zero_points, bias)):
        return None
    zeros = np.full((op.N, op.blocks), 2 ** (op.bits - 1), UINT8)
    if zero_points is not None:
        given = zero_points.tensor.data.reshape(op.N, -1)
        given = _one_in_a_byte(given, op.bits)[:, : op.blocks] if given.dtype == UINT8 else given
        if ((zeros := given.astype(UINT8)) != given).any():  # a float between two codes
            return None
    codes = _two_in_a_byte(_one_in_a_byte(graph.constant(w), 2)) if op.bits == 2 else w
    table = np.reshape(graph.constant(scales), zeros.shape)  # type: ignore[arg-type]
    return narrow.BlockLinear(depth=op.K, bits=max(op.bits, 4))(x, codes, table, zeros, bias)


def _unsigned(codes: HostArray, lowest: int) -> HostArray:
    return codes.astype(INT8).view(UINT8) + np.uint8(-lowest) if lowest else codes.astype(UINT8)


def _one_in_a_byte(packed: Any, bits: int) -> HostArray:
    codes: HostArray = packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (2**bits - 1)
    return codes.reshape(*packed.shape[:-1], -1)


def _two_in_a_byte(codes: HostArray) -> Any:
    return codes[..., ::2] | codes[..., 1::2] << 4
