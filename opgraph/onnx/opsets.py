"""Brings the nodes of older opsets to the newest one. `_HISTORY`, at the end, lists every change that matters.

A change that only adds an attribute, an optional input or a dtype needs no entry.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from opgraph import dims
from opgraph.builder import Graph
from opgraph.dtypes import FLOAT32, INT64, DType
from opgraph.errors import UnsupportedError
from opgraph.ir import Tensor
from opgraph.onnx.call import Call
from opgraph.onnx.naming import NEWEST_OPSET, REDUCTIONS
from opgraph.onnx.tensors import dtype_of

# Changes the call; or adds nodes in its place, and returns their results.
Adapter: TypeAlias = Callable[[Call], Sequence[Tensor] | None]

# Operators that ONNX has dropped, and the ones that do their work.
SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}


@functools.cache
def adapters_for(op_type: str, version: int) -> list[Adapter]:
    """What to apply, in order, to a standard node of this opset."""
    return [adapter for op_types, until, adapter in _HISTORY if version < until and op_type in op_types.split()]


def _to_inputs(dtype: DType | None = INT64, /, **positions: int) -> Adapter:
    """Attributes that became inputs: of this dtype, or else of the first input's."""

    def adapt(call: Call) -> None:
        for name, index in positions.items():
            if name in call.attributes:
                if any(call.inputs[index : index + 1]):
                    raise ValueError(f"it has {name} both as an attribute and as an input")
                call.set_input(index, call.constant(call.attributes.pop(name), dtype or call.input(0).type.dtype))

    return adapt


def _defaults(**defaults: object) -> Adapter:
    def adapt(call: Call) -> None:
        call.attributes = defaults | call.attributes

    return adapt


def _dtype_attributes(call: Call) -> None:
    """0 stands for no choice."""
    for name in ("to", "dtype", "output_dtype", "output_datatype"):
        code = call.attributes.get(name)
        if code == 0:
            del call.attributes[name]
        elif isinstance(code, int):
            dtype_of(code)


def _no_axes_means_all(call: Call) -> None:
    if call.attributes.get("axes") == ():
        del call.attributes["axes"]


def _valid_has_no_pads(call: Call) -> None:
    if call.attributes.get("auto_pad") == "VALID" and any(call.attributes.get("pads", ())):
        raise ValueError(f"auto_pad is VALID, which means no padding, but pads is {list(call.attributes['pads'])}")


def _k_as_vector(call: Call) -> None:
    if "k" in call.attributes:
        call.attributes["k"] = (call.attributes["k"],)


def _mode_names(call: Call) -> None:
    if call.attributes.get("mode") in ("bilinear", "bicubic"):
        call.attributes["mode"] = call.attributes["mode"].removeprefix("bi")


def _shaped_like(call: Call, tensor: Tensor, model: Tensor) -> Tensor:
    return call.apply("Reshape", tensor, call.apply("Shape", model), allowzero=1)


def _over_trailing_axes(call: Call) -> Sequence[Tensor] | None:
    """The old Softmax takes all axes from `axis` on as one."""
    x, axis = call.input(0), call.attributes.setdefault("axis", 1)
    if axis == -1 or (x.type.shape is not None and axis == len(x.type.shape) - 1):
        return None
    return [_shaped_like(call, call.apply(call.op, call.apply("Flatten", x, axis=axis), axis=1), x)]


def _equal_parts(call: Call) -> None:
    """The old Split has no shorter last part."""
    if any(call.inputs[1:]):
        return
    count = call.attributes["num_outputs"] = len(call.outputs)
    shape, axis = call.input(0).type.shape or (), call.attributes.get("axis", 0)
    if -len(shape) <= axis < len(shape):
        why = f"axis {axis} of x, of size {shape[axis]}, must split into {count} equal parts"
        call.require(shape[axis] % count == 0, why)


def _never_training(call: Call) -> None:
    call.attributes.pop("ratio", None)


def _mask_of_floats(call: Call) -> Sequence[Tensor] | None:
    if not any(call.outputs[1:]):
        return None
    _never_training(call)
    call.outputs = [call.outputs[0], call.draft.unused_name(f"{call.node}/mask")]
    y, mask = call.add()
    return [y, call.apply("CastLike", mask, y)]


def _statistics_per_element(call: Call) -> Sequence[Tensor] | None:
    """With spatial=0, each element of a sample is a channel of its own."""
    if call.attributes.pop("spatial", 1):
        return None
    if any(call.outputs[1:]):
        raise UnsupportedError("training with spatial=0 is not supported")
    x, flat = call.input(0), call.constant([-1])
    parameters = [call.apply("Reshape", call.input(index), flat) for index in range(1, 5)]
    return [_shaped_like(call, call.apply(call.op, call.apply("Flatten", x), *parameters, **call.attributes), x)]


def _training_by_outputs(call: Call) -> None:
    if any(call.outputs[3:]):
        raise UnsupportedError("its outputs saved_mean and saved_var, which opset 14 dropped, are not supported")
    call.attributes["training_mode"] = is_training = any(call.outputs[1:])
    call.outputs = [*call.outputs, ""][:3] if is_training else call.outputs[:1]


def _parameters_per_group(call: Call) -> None:
    groups = call.constant([call.attributes.get("num_groups", 1)])
    members = call.apply("Div", call.apply("Shape", call.input(0), start=1, end=2), groups)
    grid = call.apply("Concat", groups, members, axis=0)
    for index in (1, 2):
        column = call.apply("Unsqueeze", call.input(index), call.constant([1]))
        call.inputs[index] = call.apply("Reshape", call.apply("Expand", column, grid), call.constant([-1]))


def _resize_from_corner(call: Call) -> None:
    if len(call.inputs) > 2:
        raise ValueError(f"it takes 2 inputs, not {len(call.inputs)}")
    call.inputs = [call.input(0), None, call.input(1)]
    call.attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _shrink_rounds_up(call: Call) -> None:
    """Resize-10 takes the next element on an axis that shrinks, and the previous one on an axis that grows."""
    scales = call.input(2)
    if call.attributes.get("mode", "nearest") != "nearest" or (scales.data is not None and (scales.data >= 1).all()):
        return
    one, rounding_up = call.constant(1, FLOAT32), call.attributes | {"nearest_mode": "ceil"}
    shrunk = call.apply("Resize", call.input(0), None, call.apply("Min", scales, one), **rounding_up)
    call.inputs = [shrunk, None, call.apply("Max", scales, one)]


def _half_pixel_for_nearest(call: Call) -> None:
    """These coordinates are half_pixel's plus a half, which the rounding can take up."""
    if call.attributes.get("coordinate_transformation_mode") != "tf_half_pixel_for_nn":
        return
    shifted = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}
    rounding = shifted.get(call.attributes.get("nearest_mode", "round_prefer_floor"))
    if rounding is None or call.attributes.get("mode", "nearest") != "nearest":
        raise UnsupportedError("tf_half_pixel_for_nn is supported only for nearest, with floor or round_prefer_floor")
    call.attributes |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": rounding}


def _empty_means_absent(call: Call) -> None:
    """Opset 11 could not leave out roi or scales, and exporters have kept the habit."""
    for index, tensor in enumerate(call.inputs):
        if index and tensor and tensor.type.shape and dims.same(tensor.type.shape[0], 0):
            call.inputs[index] = None


def _scan_each_sample(call: Call) -> None:
    """Scan-8 has a batch axis on everything. That is a Scan over the batch, around a Scan over the sequence."""
    if call.inputs.pop(0) is not None:
        raise UnsupportedError("its input sequence_lens, which opset 9 dropped, is not supported")
    if "directions" in call.attributes:
        call.attributes["scan_input_directions"] = call.attributes.pop("directions")
    sample, captured = Graph(), call.attributes.get("captured", 0)
    operands = [sample.draft.add_input(f"x{i}", call.input(i).type.dtype, None) for i in range(len(call.inputs))]
    inner = sample.draft.add_node(call.operators.make("Scan", call.attributes), operands, outputs=len(call.outputs))
    sample.draft.outputs = {tensor.name: tensor for tensor in inner.outputs}
    call.attributes = {"body": sample, "num_scan_inputs": len(operands) - captured, "captured": captured}


_NAME_DTYPES = (
    "Bernoulli BitCast BlackmanWindow Cast DequantizeLinear EyeLike HammingWindow HannWindow MelWeightMatrix "
    "Multinomial QuantizeLinear RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
_STILL = NEWEST_OPSET + 1

# (operators, the first opset that no longer needs the adapter, the adapter)
_HISTORY: list[tuple[str, int, Adapter]] = [
    (_NAME_DTYPES, _STILL, _dtype_attributes),
    (f"{REDUCTIONS} ReduceSum Squeeze", 13, _no_axes_means_all),
    (REDUCTIONS, 18, _to_inputs(axes=1)),
    ("ReduceSum Squeeze Unsqueeze", 13, _to_inputs(axes=1)),
    ("BatchNormalization", 9, _statistics_per_element),
    ("BatchNormalization", 14, _training_by_outputs),
    ("Clip", 11, _to_inputs(None, min=1, max=2)),
    ("Conv ConvInteger ConvTranspose QLinearConv", _STILL, _valid_has_no_pads),
    ("DFT", 20, _defaults(axis=1)),
    ("DFT", 20, _to_inputs(axis=2)),
    ("Dropout", 10, _mask_of_floats),
    ("Dropout", 12, _never_training),
    ("GridSample", 20, _mode_names),
    ("GroupNormalization", 21, _parameters_per_group),
    ("HammingWindow", 29, _defaults(alpha=25 / 46, beta=21 / 46)),
    ("Hardmax LogSoftmax Softmax", 13, _over_trailing_axes),
    ("Pad", 11, _to_inputs(pads=1)),
    ("Pad", 11, _to_inputs(None, value=2)),
    ("Upsample", 9, _to_inputs(FLOAT32, scales=1)),
    ("Upsample", _STILL, _mode_names),
    ("Upsample", _STILL, _resize_from_corner),
    ("Resize", 11, _resize_from_corner),
    ("Resize", 11, _shrink_rounds_up),
    ("Resize", 18, _half_pixel_for_nearest),
    ("Resize", _STILL, _empty_means_absent),
    ("RoiAlign", 16, _defaults(coordinate_transformation_mode="output_half_pixel")),
    ("Scan", 9, _scan_each_sample),
    ("Slice", 10, _to_inputs(starts=1, ends=2, axes=3)),
    ("Split", 13, _to_inputs(split=1)),
    ("Split", 18, _equal_parts),
    ("TopK", 10, _k_as_vector),
    ("TopK", 10, _to_inputs(k=1)),
]
