"""One of our nodes as a standard ONNX node at a given opset, or the reason why none means the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
from onnx import TensorProto, defs, helper

from opgraph import dims, dtypes
from opgraph.infer import Primitive
from opgraph.infer.attributes import identity_of
from opgraph.ir import Node, Tensor
from opgraph.onnx.functions import schema_of
from opgraph.onnx.naming import CODES, NEWEST_OPSET, REDUCTIONS, RENAMED

_ONNX_NAMES = {ours: theirs for theirs, ours in RENAMED.items()}
_TYPE_STRINGS = {
    dtype: f"tensor({TensorProto.DataType.Name(code).lower()})" for code, dtype in dtypes.ONNX_CODES.items()
}
_ALWAYS_WRITTEN = {("MeanVarianceNormalization", "axes")}  # onnx.checker does not find its default


class Inexpressible(Exception):
    """The opset has no node with this meaning."""


@attrs.define(eq=False)
class Downgrade:
    """A node on its way from the newest opset to an older one."""

    op_type: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    outputs: Sequence[Tensor]
    is_converted: bool = False  # it means the same, but will not load as the very same node

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def shape(self, index: int = 0) -> tuple[dims.Size, ...]:
        tensor = self.input(index)
        if tensor is None or tensor.type.shape is None:
            _refuse(f"the rank of input {index} must be known")
        return tensor.type.shape

    def put(self, index: int, value: np.ndarray[Any, Any]) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index], self.is_converted = Tensor.constant("", value), True

    def take(self, index: int, what: str) -> list[Any] | None:
        """Remove an input, and give its elements; None if it was left out."""
        tensor = self.input(index)
        if tensor is None:
            return None
        if tensor.data is None:
            _refuse(f"{what} must be a constant")
        self.inputs[index], self.is_converted = None, True
        return list(tensor.data.ravel().tolist())

    def set(self, name: str, value: Any) -> None:
        """None removes the attribute."""
        self.is_converted |= identity_of(self.attributes.pop(name, None)) != identity_of(value)
        if value is not None:
            self.attributes[name] = value


def onnx_name(op: Primitive) -> str | None:
    """The name of the standard operator that this is, if it is one."""
    if op.op_name in RENAMED or not type(op).__module__.startswith("opgraph.ops."):
        return None
    name = _ONNX_NAMES.get(op.op_name, op.op_name)
    return name if defs.has(name) else None


def express(node: Node, op_type: str, opset: int) -> tuple[Downgrade, defs.OpSchema]:
    """The call has only the attributes that must be written. Raises Inexpressible."""
    schema, newest = schema_of("", op_type, opset), schema_of("", op_type, NEWEST_OPSET)
    if schema is None or newest is None:
        _refuse("it has no such operator")
    fields = {field.name: field.default for field in attrs.fields(type(node.op)) if field.name != "captured"}
    values = {name: value for name in fields if (value := getattr(node.op, name)) is not None}
    own_inputs = node.inputs[: len(node.inputs) - getattr(node.op, "captured", 0)]
    call = Downgrade(op_type, list(own_inputs), values, node.outputs)
    for version, op_types, undo in _CHANGES:
        if opset < version and op_type in op_types:
            undo(call)
    for name, value in list(call.attributes.items()):
        if name in schema.attributes:
            is_ours = identity_of(value) == identity_of(fields.get(name))
            if (
                is_ours
                and (op_type, name) not in _ALWAYS_WRITTEN
                and _is_default(value, schema, name)
                and _is_default(value, newest, name)
            ):
                del call.attributes[name]
        elif _is_default(value, newest, name) or (name not in newest.attributes and value == fields.get(name)):
            del call.attributes[name]
        else:
            _refuse(f"it has no attribute {name}")
    _check(call, schema)
    return call, schema


def can_be_optional(dtype: dtypes.DType, opset: int) -> bool:
    """Return whether the opset can put a tensor of this dtype in an optional."""
    schema = schema_of("", "Optional", opset)
    return schema is not None and _TYPE_STRINGS.get(dtype) in schema.inputs[0].types


def _refuse(why: str) -> NoReturn:
    raise Inexpressible(why)


def _need(condition: object, why: str) -> None:
    if not condition:
        _refuse(why)


def _is_default(value: Any, schema: defs.OpSchema, name: str) -> bool:
    attribute = schema.attributes.get(name)
    if attribute is None or not attribute.default_value.name:
        return False
    default = helper.get_attribute_value(attribute.default_value)
    value = CODES[value] if isinstance(value, np.dtype) else value
    return bool(np.array_equal(default, np.asarray(value, {float: np.float32, bytes: bytes}.get(type(default)))))


def _check(call: Downgrade, schema: defs.OpSchema) -> None:
    """The counts, the required parts and the dtypes are the schema's."""
    while len(call.inputs) > schema.min_input and call.inputs[-1] is None:
        call.inputs.pop()
    _need(schema.min_input <= len(call.inputs) <= schema.max_input, f"it does not take {len(call.inputs)} inputs")
    _need(schema.min_output <= len(call.outputs) <= schema.max_output, f"it does not have {len(call.outputs)} outputs")
    for name, attribute in schema.attributes.items():
        _need(name in call.attributes or not attribute.required, f"it needs the attribute {name}")
    chosen: dict[str, dtypes.DType] = {}
    for formals, tensors in ((schema.inputs, call.inputs), (schema.outputs, call.outputs)):
        for index, tensor in enumerate(tensors):
            formal = formals[min(index, len(formals) - 1)]
            if tensor is None:
                _need(formal.option == schema.FormalParameterOption.Optional, f"it needs the input {formal.name}")
            elif (dtype := tensor.type.dtype) is not dtypes.UNKNOWN:
                agrees = not formal.is_homogeneous or chosen.setdefault(formal.type_str, dtype) == dtype
                _need(agrees and _TYPE_STRINGS[dtype] in formal.types, f"{formal.name} cannot be {dtype}")


_CHANGES: list[tuple[int, Sequence[str], Callable[[Downgrade], None]]] = []  # the newest first


def _before(version: int, op_types: str) -> Callable[[Callable[[Downgrade], None]], Callable[[Downgrade], None]]:
    """Register how to undo what this version changed, where the schemas alone do not tell."""

    def register(undo: Callable[[Downgrade], None]) -> Callable[[Downgrade], None]:
        _CHANGES.append((version, op_types.split(), undo))
        _CHANGES.sort(key=lambda change: -change[0])
        return undo

    return register


def _lacked(version: int, op_types: str, name: str, *values: str) -> None:
    """This version added some values of an attribute."""
    _before(version, op_types)(
        lambda call: _need(call.attributes.get(name) not in values, f"{name} cannot be {call.attributes.get(name)!r}")
    )


_lacked(29, "ScatterElements ScatterND", "reduction", "mean")
_lacked(19, "Pad", "mode", "wrap")
_lacked(19, "Resize", "coordinate_transformation_mode", "half_pixel_symmetric")
_lacked(18, "ScatterElements ScatterND", "reduction", "max", "min")
_SOFTMAXES = "Softmax LogSoftmax Hardmax"


@_before(NEWEST_OPSET + 1, "Split")
def _count_parts(call: Downgrade) -> None:
    call.attributes.pop("num_outputs", None)
    if call.input(1) is None:
        call.attributes["num_outputs"] = len(call.outputs)


@_before(NEWEST_OPSET + 1, "ConstantOfShape")
def _value_is_a_vector(call: Downgrade) -> None:
    if "value" in call.attributes:
        call.attributes["value"] = np.reshape(call.attributes["value"], 1)


@_before(NEWEST_OPSET + 1, "Resize")
def _empty_is_left_out(call: Downgrade) -> None:
    call.inputs[1:] = [None if x and x.type.shape == (0,) else x for x in call.inputs[1:]]


@_before(NEWEST_OPSET + 1, "GRU LSTM RNN")
def _state_hidden_size(call: Downgrade) -> None:
    """ONNX lets it follow from the weights, but onnxruntime needs the attribute."""
    weights = call.input(2)
    if weights and weights.type.shape and isinstance(size := weights.type.shape[-1], int):
        call.attributes.setdefault("hidden_size", size)


@_before(29, "Gemm")
def _matrices_only(call: Downgrade) -> None:
    _need(len(call.shape()) == 2, "A must have rank 2")


@_before(29, "HammingWindow")
def _fixed_coefficients(call: Downgrade) -> None:
    given = np.array([call.attributes.pop("alpha"), call.attributes.pop("beta")], np.float32)
    _need(np.array_equal(given, np.array([25 / 46, 21 / 46], np.float32)), "alpha and beta must be 25/46 and 21/46")


@_before(28, "Mod")
def _no_floored_floats(call: Downgrade) -> None:
    _need(call.attributes.get("fmod") or call.outputs[0].type.dtype not in dtypes.FLOATS, "floats need fmod=1")


@_before(24, "Attention")
def _mask_is_not_padded(call: Downgrade) -> None:
    if call.input(3):
        keys = call.shape(1)[-2] + (call.shape(4)[-2] if call.input(4) else 0)
        _need(call.shape(3) and dims.same(call.shape(3)[-1], keys), "attn_mask must be as long as the keys")


@_before(21, "GroupNormalization")
@_before(11, "Resize")
@_before(9, "Scan")
def _another_operator(call: Downgrade) -> None:
    _refuse("its operator of that name has another meaning")


@_before(20, "DFT")
def _dft_axis(call: Downgrade) -> None:
    [axis] = call.take(2, "axis") or [-2]
    call.set("axis", axis % len(call.shape()))


@_before(20, "GridSample")
def _images_only(call: Downgrade) -> None:
    _need(len(call.shape()) == 4, "X must have rank 4")
    mode = call.attributes["mode"]
    call.set("mode", mode if mode == "nearest" else f"bi{mode}")


@_before(19, "AveragePool")
@_before(18, "LpPool")
@_before(10, "MaxPool")
def _no_dilations(call: Downgrade) -> None:
    if set(call.attributes.get("dilations", ())) <= {1}:
        call.set("dilations", None)


@_before(18, REDUCTIONS)
@_before(13, "ReduceSum")
def _reduced_axes(call: Downgrade) -> None:
    if axes := call.take(1, "axes"):
        call.set("axes", tuple(axes))
        call.set("noop_with_empty_axes", None)


@_before(18, "Split")
def _equal_parts(call: Downgrade) -> None:
    if call.attributes.pop("num_outputs", None) is not None:
        call.shape()
        sizes = [(part.type.shape or ())[call.attributes["axis"]] for part in call.outputs]
        if not all(dims.same(size, sizes[0]) for size in sizes):
            _need(all(isinstance(size, int) for size in sizes), "the parts must be equal, or of constant sizes")
            call.put(1, np.array(sizes, dtypes.INT64))


@_before(18, "Pad")
def _pads_for_every_axis(call: Downgrade) -> None:
    if (axes := call.take(3, "axes")) is not None:
        pads = np.zeros((2, len(call.shape())), dtypes.INT64)
        pads[:, axes] = np.reshape(call.take(1, "pads") or [], (2, len(axes)))
        call.put(1, pads.ravel())


@_before(16, "RoiAlign")
def _no_half_pixel_shift(call: Downgrade) -> None:
    name = "coordinate_transformation_mode"
    _need(call.attributes[name] == "output_half_pixel", f"{name} must be 'output_half_pixel'")
    call.set(name, None)


@_before(14, "Reshape")
def _no_literal_zero(call: Downgrade) -> None:
    if (shape := call.input(1)) and shape.data is not None and shape.data.all():
        call.set("allowzero", False)


@_before(13, "Squeeze Unsqueeze Split")
def _second_input_is_an_attribute(call: Downgrade) -> None:
    name = "split" if call.op_type == "Split" else "axes"
    if (values := call.take(1, name)) is not None:
        _need(values, f"{name} cannot be empty")
        call.set(name, tuple(values))


@_before(13, _SOFTMAXES)
def _last_axis_only(call: Downgrade) -> None:
    axis = call.attributes["axis"]
    _need(axis == -1 or axis == len(call.shape()) - 1, "axis must be the last, since the later ones would count too")


@_before(13, "QuantizeLinear DequantizeLinear")
def _one_scale(call: Downgrade) -> None:
    _need(not call.shape(1), "the scale must be a scalar")
    call.set("axis", None)


@_before(13, "Resize")
def _empty_for_left_out(call: Downgrade) -> None:
    for index in (1, 2):
        if call.input(index) is None:
            call.put(index, np.empty(0, dtypes.FLOAT32))


@_before(12, "Dropout")
def _no_training(call: Downgrade) -> None:
    _need(not any(call.take(2, "training_mode") or ()), "it has no training mode")
    call.set("seed", None)
    call.set("ratio", (call.take(1, "ratio") or [None])[0])


def _as_float32(call: Downgrade, index: int, name: str, default: float) -> None:
    [value] = call.take(index, name) or [default]
    with np.errstate(over="ignore"):
        _need(float(np.float32(value)) == value, f"{name} must be exact in float32")
    call.set(name, float(value))


@_before(11, "Clip")
def _bounds_are_attributes(call: Downgrade) -> None:
    _as_float32(call, 1, "min", -np.inf)
    _as_float32(call, 2, "max", np.inf)


@_before(11, "Pad")
def _pads_are_attributes(call: Downgrade) -> None:
    call.set("pads", tuple(call.take(1, "pads") or ()))
    _as_float32(call, 2, "value", 0.0)


@_before(11, "Gemm")
def _c_is_needed(call: Downgrade) -> None:
    if call.input(2) is None:
        call.put(2, np.zeros((), call.outputs[0].type.dtype))


@_before(11, "ConvTranspose")
def _explicit_pads_only(call: Downgrade) -> None:
    derived = "output_shape" in call.attributes or call.attributes["auto_pad"].startswith("SAME")
    _need(not derived, "it divides the padding for auto_pad and output_shape differently")


@_before(11, "If")
def _branches_are_alike(call: Downgrade) -> None:
    _need(all(y.type.is_static for y in call.outputs), "its branches must have the same shapes")


@_before(11, "Scan")
def _scan_axes_from_the_front(call: Downgrade) -> None:
    axes = (*call.attributes.get("scan_input_axes", ()), *call.attributes.get("scan_output_axes", ()))
    _need(min(axes, default=0) >= 0, "an axis cannot be negative")


@_before(11, "OneHot")
def _indices_from_the_front(call: Downgrade) -> None:
    indices = call.inputs[0]
    _need(indices and indices.data is not None and (indices.data >= 0).all(), "indices must be constants of at least 0")


@_before(11, f"{REDUCTIONS} {_SOFTMAXES} ReduceSum ArgMax ArgMin Compress Concat Flatten Split Squeeze Unsqueeze TopK")
def _axes_from_the_front(call: Downgrade) -> None:
    def from_the_front(axis: int) -> int:
        return axis if axis >= 0 else axis + len(call.shape()) + len(axes) * (call.op_type == "Unsqueeze")

    if axes := call.attributes.get("axes", ()):
        call.set("axes", tuple(map(from_the_front, axes)))
    if "axis" in call.attributes:
        call.set("axis", from_the_front(call.attributes["axis"]))


@_before(11, "Slice")
def _sliced_axes_from_the_front(call: Downgrade) -> None:
    if (tensor := call.input(3)) and min(axes := call.take(3, "axes") or [0]) >= 0:
        call.inputs[3] = tensor
    elif tensor:
        call.put(3, np.array(axes, tensor.type.dtype) % len(call.shape()))


@_before(10, "Slice")
def _bounds_of_a_slice_are_attributes(call: Downgrade) -> None:
    _need(set(call.take(4, "steps") or ()) <= {1}, "it has no steps")
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        if (values := call.take(index, name)) is not None:
            _need(values, f"{name} cannot be empty")
            call.set(name, tuple(values))


@_before(10, "TopK")
def _k_is_an_attribute(call: Downgrade) -> None:
    call.set("k", (call.take(1, "k") or [None])[0])


@_before(8, "Max Min Sum Mean")
def _no_broadcasting(call: Downgrade) -> None:
    call.shape()
    _need(all(x and x.type == call.outputs[0].type for x in call.inputs), "its inputs must have the same shape")
