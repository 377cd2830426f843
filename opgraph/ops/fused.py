"""A chain of float32 elementwise operators as one internal operator, and the formulas that its code is made of."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Sequence

import attrs

from opgraph.dtypes import FLOAT32
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.engine import infer_node
from opgraph.ir import Node, Tensor

SMALL = 1 << 12  # elements; below this, generated code is not worth compiling

_SWISH = "gated({0}, sigmoid({0} * {alpha}))"

# Each is both a Python expression on vectors and a CUDA expression on floats. {0} is the first input, and {alpha} an
# attribute. The only literals are integers, since C++ would widen to double for any other.
_FORMULAS: dict[object, str] = {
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
    "HardSwish": "gated({0}, minimum(maximum({0} / 6 + one / 2, zero), one))",
    # These also depend on what `_variant` says.
    ("Sum", 2): "{0} + {1}",
    ("Max", 2): "maximum({0}, {1})",
    ("Min", 2): "minimum({0}, {1})",
    ("Clip", (True, False)): "maximum({0}, {1})",
    ("Clip", (False, True)): "minimum({0}, {2})",
    ("Clip", (True, True)): "minimum(maximum({0}, {1}), {2})",
    ("Pow", 0.5): "sqrt({0})",
    ("Pow", 2): "{0} * {0}",
    ("Pow", 3): "{0} * {0} * {0}",
    ("Gelu", "none"): "gelu({0})",
    ("Gelu", "tanh"): "gelu_tanh({0})",
    ("GeGLU", "none"): "gelu({0}) * {1}",
    ("GeGLU", "tanh"): "gelu_tanh({0}) * {1}",
    ("LeakyRelu", True): "where({0} < zero, {0} * {alpha}, {0})",
    ("Swish", True): _SWISH,
    ("SwiGLU", True): _SWISH + " * {1}",
}
_ATTRIBUTE = re.compile(r"{([a-z]+)}")


def formula_of(node: Node, computed: Container[Tensor]) -> str | None:
    """The node's line of the table, if it has one and all its inputs are float32.

    The data of a `computed` tensor is not relied on: a run that breaks an assumption may give it other values.
    """
    if any(tensor is not None and tensor.type.dtype != FLOAT32 for tensor in node.inputs):
        return None
    return _FORMULAS.get(node.op.op_name) or _FORMULAS.get((node.op.op_name, _variant(node, computed)))


def _variant(node: Node, computed: Container[Tensor]) -> object:
    match node.op.op_name, node.inputs:
        case "Clip", (_, low, high):
            return low is not None, high is not None
        case "Pow", (_, Tensor() as exponent) if exponent.data is not None and exponent not in computed:
            return exponent.data.item() if exponent.data.size == 1 else None
        case "Gelu" | "GeGLU", _:
            return node.op.approximate
        case "LeakyRelu" | "Swish" | "SwiGLU", _:
            return node.op.alpha > 0
        case "Sum" | "Max" | "Min", inputs:
            return len(inputs)
    return None


@attrs.frozen
class Link:
    """One node of a chain. Values are numbered: first the chain's inputs, and then each link's result."""

    name: str
    op: Primitive
    operands: tuple[int | None, ...]
    formula: str


@attrs.frozen(cache_hash=True)
class Code:
    """All that generated source depends on. `v3` is a value and `c0` a constant; the last value is the result."""

    inputs: int
    constants: int
    assignments: tuple[str, ...]

    @property
    def result(self) -> str:
        return f"v{self.inputs + len(self.assignments) - 1}"


@register_op("_Fused")
class Fused(Primitive):
    """The result of the last link."""

    arity: int
    links: tuple[Link, ...]

    dtypes = {"first": (FLOAT32,), "others": "first"}
    infers_tensors = True

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Sequence[Tensor]:
        values = [x.tensor for x in (first, *others)]
        for link in self.links:
            operands = [None if number is None else values[number] for number in link.operands]
            values += infer_node(ctx.knowledge, link.op, operands, link.name).outputs
        return values[-1:]

    @functools.cached_property
    def constants(self) -> list[float]:
        """The links' attributes. They are arguments of the code, so that alike chains share it."""
        return [float(getattr(link.op, name)) for link in self.links for name in _ATTRIBUTE.findall(link.formula)]

    @functools.cached_property
    def code(self) -> Code:
        constants = (f"c{number}" for number in range(len(self.constants)))
        assignments = []
        for result, link in enumerate(self.links, self.arity):
            formula = _ATTRIBUTE.sub(lambda _: next(constants), link.formula)
            assignments.append(f"v{result} = " + formula.format(*[f"v{number}" for number in link.operands]))
        return Code(self.arity, len(self.constants), tuple(assignments))
