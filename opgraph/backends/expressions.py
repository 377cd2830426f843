"""The source text that the generated kernels compute each elementwise operator with."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable

import attrs

from opgraph.dtypes import BOOL, FLOAT32, FLOATS, DType
from opgraph.ir import Node, Tensor
from opgraph.ops.fused import Fused

_SWISH = "gated({0}, sigmoid({0} * {alpha}))"
_HARD_GATE = "minimum(maximum({0} / 6 + one / 2, zero), one)"

# Each is both a Python expression on vectors and a CUDA expression on floats. {0} is the first input, and {alpha} an
# attribute. The only literals are integers, since C++ would widen to double for any other.
EXPRESSIONS = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "{0} * -1",
    "Abs": "absolute({0})",
    "Reciprocal": "one / {0}",
    "Sqrt": "sqrt({0})",
    "Exp": "exp({0})",
    "Erf": "erf({0})",
    "Tanh": "tanh({0})",
    "Sigmoid": "sigmoid({0})",
    "Relu": "maximum({0}, zero)",
    "PRelu": "where({0} < zero, {0} * {1}, {0})",
    "HardSigmoid": "minimum(maximum({0} * {alpha} + {beta}, zero), one)",
    "HardSwish": "gated({0}, " + _HARD_GATE + ")",
    "_HardSwish": "{0} * " + _HARD_GATE,
    "_Swish": "{0} * sigmoid({0})",
    # After the name comes what `_variant` says.
    "Sum 2": "{0} + {1}",
    "Max 2": "maximum({0}, {1})",
    "Min 2": "minimum({0}, {1})",
    "Clip low": "maximum({0}, {1})",
    "Clip high": "minimum({0}, {2})",
    "Clip low high": "minimum(maximum({0}, {1}), {2})",
    "Pow 0.5": "pow_half({0})",
    "Pow 2.0": "{0} * {0}",
    "Pow 3.0": "{0} * {0} * {0}",
    "Gelu none": "gelu({0})",
    "Gelu tanh": "gelu_tanh({0})",
    "_Gelu none": "gelu(nan_for_minus_inf({0}))",
    "_Gelu tanh": "gelu_tanh(nan_for_minus_inf({0}))",
    "GeGLU none": "gelu({0}) * {1}",
    "GeGLU tanh": "gelu_tanh({0}) * {1}",
    "LeakyRelu positive": "where({0} < zero, {0} * {alpha}, {0})",
    "Swish positive": _SWISH,
    "SwiGLU positive": _SWISH + " * {1}",
    # The bounds are attributes, as in an epilogue.
    "clip": "minimum(maximum({0}, {low}), {high})",
}
_PREDICATES = {
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} != {1}",
    "Not": "{0} == 0",
}
# These take any dtype that their operator does. Each result is converted to its own dtype, which is all of a Cast.
UNTYPED = {**_PREDICATES, "Cast float": "{0}", "Cast other": "{0}", "Where": "where({0}, {1}, {2})"}
# Between float32 and bytes, by one scale and one zero point.
SCALINGS = {
    "QuantizeLinear uint8": "quantized({0}, {1}, {2}, 0, 255)",
    "QuantizeLinear int8": "quantized({0}, {1}, {2}, -128, 127)",
    **dict.fromkeys(["DequantizeLinear uint8", "DequantizeLinear int8"], "({0} - {2}) * {1}"),
}
INTEGER_EXPRESSIONS = {
    "Add integer": "wrapping({0}) + {1}",
    "Sub integer": "wrapping({0}) - {1}",
    "Mul integer": "wrapping({0}) * {1}",
    "Neg integer": "0 - wrapping({0})",
    "Max 2 integer": "maximum({0}, {1})",
    "Min 2 integer": "minimum({0}, {1})",
}
# Beyond `EXPRESSIONS`, a device fuses only what its kernel lists in `forms`.
ALL_EXPRESSIONS = {
    **EXPRESSIONS,
    **UNTYPED,
    **SCALINGS,
    **INTEGER_EXPRESSIONS,
    **{name: name.lower() + "({0})" for name in ("Sin", "Cos", "Log", "Floor", "Ceil")},
}
_NAMES = {form.split()[0] for form in ALL_EXPRESSIONS} - {"clip"}
_RESULT_LIKE = {"Where": 1, "DequantizeLinear": 1, "QuantizeLinear": 2}  # the input whose dtype it has, if not 0
_ATTRIBUTE = re.compile(r"{([a-z]+)}")


def form_of(node: Node, number: Callable[[Tensor | None], float | None]) -> str | None:
    """The node's key in `ALL_EXPRESSIONS`, if it has one. `number` gives the value of a constant of one element."""
    name: str = node.op.op_name
    if name not in _NAMES:
        return None
    form = name if name in ALL_EXPRESSIONS else f"{name} {_variant(node, number)}"
    if form not in UNTYPED and form not in SCALINGS and any(x and x.type.dtype not in FLOATS for x in node.inputs[:1]):
        form += " integer"
    return form if form in ALL_EXPRESSIONS else None


def _variant(node: Node, number: Callable[[Tensor | None], float | None]) -> object:
    match node.op.op_name:
        case "Clip":
            return " ".join(name for name, bound in zip(("low", "high"), node.inputs[1:]) if bound)
        case "Cast":
            return "float" if node.op.to in FLOATS else "other"
        case "QuantizeLinear" | "DequantizeLinear":
            return _scaled_codes(node)
        case "Pow":
            return number(node.inputs[1])
        case "Gelu" | "_Gelu" | "GeGLU":
            return node.op.approximate
        case "LeakyRelu" | "Swish" | "SwiGLU":
            return "positive" if node.op.alpha > 0 else None
    return len(node.inputs)


def _scaled_codes(node: Node) -> DType | None:
    """The dtype of the codes, if one scale and one zero point turn them into float32, or come from it."""
    (x, scale, zero), [y] = node.inputs, node.outputs
    if x is None or scale is None or zero is None or not x.type.shape:
        return None
    is_single = {scale.type.shape, zero.type.shape} <= {(), (1,)}
    dtypes = {x.type.dtype, y.type.dtype, scale.type.dtype, getattr(node.op, "precision", 0) or FLOAT32}
    return zero.type.dtype if is_single and dtypes == {FLOAT32, zero.type.dtype} else None


@attrs.frozen(cache_hash=True)
class Code:
    """All that generated source depends on. `v3` is a value and `c0` a constant; the last value is the result."""

    inputs: int
    constants: int
    assignments: tuple[str, ...]

    @property
    def result(self) -> str:
        return f"v{self.inputs + len(self.assignments) - 1}"


@functools.lru_cache(maxsize=1024)
def code_of(op: Fused) -> tuple[Code, list[float]]:
    """A chain's code, and its constants: the links' attributes. Those are arguments, so alike chains share the code."""
    constants: list[float] = []
    assignments = []
    for result, link in enumerate(op.links, op.arity):
        names = _ATTRIBUTE.findall(ALL_EXPRESSIONS[link.form])
        arguments = {name: f"c{len(constants) + index}" for index, name in enumerate(names)}
        constants += [float(getattr(link.op, name)) for name in names]
        operands = [f"v{number}" for number in link.operands]
        assignments.append(f"v{result} = " + ALL_EXPRESSIONS[link.form].format(*operands, **arguments))
    return Code(op.arity, len(constants), tuple(assignments)), constants


def value_dtypes(op: Fused, inputs: Iterable[DType]) -> tuple[DType, ...]:
    """The dtype of each of a chain's values, given those of its inputs."""
    found = list(inputs)
    for link in op.links:
        like = found[link.operands[_RESULT_LIKE.get(link.op.op_name, 0)] or 0]
        found.append(BOOL if link.form in _PREDICATES else getattr(link.op, "to", like))
    return tuple(found)
