"""An operator as one of PyTorch's, through `torch.library`."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.library import CustomOpDef

from opgraph import registry
from opgraph.builder import Graph
from opgraph.dtypes import FLOAT32
from opgraph.errors import GraphError, OpGraphError
from opgraph.infer import Primitive
from opgraph.infer.primitive import defines
from opgraph.torch.fakes import fake_results
from opgraph.torch.functions import Apply, Gradient, evaluate, higher_gradients, spread

NAMESPACE = "opgraph"
DEFINED: dict[str, Definition] = {}  # by name in that namespace


def custom_op(
    op: Primitive | type[Primitive] | str, /, *, outputs: int | None = None, **attributes: Any
) -> CustomOpDef:
    """The operator as a function of PyTorch tensors, which autograd, `torch.compile` and `torch.export` understand.

    `op` is an operator, or its class or name with the attributes. `outputs=n` asks for optional outputs.
    """
    kind = registry.lookup(op).inferer if isinstance(op, str) else op
    if isinstance(kind, type) and issubclass(kind, Primitive):
        op = kind(**attributes)
    elif not isinstance(op, Primitive) or attributes:
        raise GraphError(f"custom_op takes an operator's name and attributes, or an operator alone; got {op!r:.80}")
    registry.lookup(op.op_name)
    count = outputs or _output_count(op)
    name = _name(op, outputs)
    while name in DEFINED and (DEFINED[name].op, DEFINED[name].outputs) != (op, count):  # as when a class is redefined
        name += "_"
    if name not in DEFINED:
        DEFINED[name] = Definition(name, op, count)
    return DEFINED[name].forward


def _name(op: Primitive, outputs: int | None) -> str:
    """The same in every process, since PyTorch's caches and exported programs know an operator by its name."""
    stem, settings = re.sub(r"\W+|^(?=\d)", "_", op.op_name, flags=re.ASCII), op.format_attributes()
    return (
        f"{stem}_{hashlib.sha256(repr((settings, outputs)).encode()).hexdigest()[:8]}" if settings or outputs else stem
    )


def _output_count(op: Primitive) -> int:
    """PyTorch must know it before any call, so the rules are tried on inputs of a few ranks."""
    if defines(op, "infer_shape") and not defines(op, "infer_type") and not op.infers_tensors:
        return 1
    needed = [input.allowed or [FLOAT32] for input in op.signature.inputs if not input.optional]
    dtypes = [FLOAT32 if FLOAT32 in allowed else allowed[0] for allowed in needed]
    for shape in ([None] * 2, [None], [None] * 3, [None] * 4, None):
        with contextlib.suppress(OpGraphError):
            g = Graph()
            results = g.apply(op, *(g.input(f"input{index}", dtype, shape) for index, dtype in enumerate(dtypes)))
            return len(results) if isinstance(results, tuple) else 1
    raise GraphError(f"custom_op cannot tell how many outputs {op.op_name} has; say so, as in custom_op(op, outputs=2)")


class Definition:
    """The two ops that PyTorch gets for an operator. The gradient is an op too, so that a compiler can trace it."""

    def __init__(self, name: str, op: Primitive, outputs: int) -> None:
        self.op, self.outputs = op, outputs
        parameters = ", ".join(
            f"Tensor[] {x.name}" if x.variadic else f"Tensor? {x.name}=None" if x.optional else f"Tensor {x.name}"
            for x in op.signature.inputs
        )
        results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
        self.forward = _define(name, f"({parameters}) -> {results}", self._run)
        self.forward.register_fake(self._fake)
        self.forward.register_autograd(self._backward, setup_context=self._keep)

        schema = "(Tensor[] tensors, bool[] present, bool[] wanted) -> Tensor[]"
        self._gradient = _define(f"{name}_backward", schema, self._run_gradient)
        self._gradient.register_fake(self._fake_gradient)
        self._gradient.register_autograd(self._second_backward, setup_context=self._keep_for_second)

    def bind(self, arguments: Sequence[Any]) -> tuple[Apply, list[Any]]:
        """The node for a call, and its tensors as one list."""
        inputs = self.op.signature.inputs
        padded: list[Any] = [*arguments, *[None] * (len(inputs) - len(arguments))]
        flat = [item for x, input in zip(padded, inputs) for item in (x if input.variadic else [x])]
        return Apply(self.op, self.outputs, tuple(x is not None for x in flat)), [x for x in flat if x is not None]

    def _run(self, *arguments: Any) -> Any:
        return self._returned(evaluate(*self.bind(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        return self._returned(fake_results(*self.bind(arguments), self.op.op_name))

    def _returned(self, results: Sequence[torch.Tensor]) -> Any:
        return results[0] if self.outputs == 1 else tuple(results)

    def _keep(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call, tensors = self.bind(inputs)
        ctx.present, ctx.wanted = call.present, [x.requires_grad for x in tensors]
        ctx.save_for_backward(*tensors, *([output] if self.outputs == 1 else output))

    def _backward(self, ctx: Any, *dy: torch.Tensor) -> tuple[Any, ...]:
        saved, inputs = ctx.saved_tensors, self.op.signature.inputs
        of_floats = [d for d, y in zip(dy, saved[-self.outputs :]) if y.is_floating_point()]
        parts = spread(spread(self._gradient([*saved, *of_floats], ctx.present, ctx.wanted), ctx.wanted), ctx.present)
        if inputs[-1].variadic:
            return *parts[: len(inputs) - 1], parts[len(inputs) - 1 :]
        return tuple(parts[: len(ctx.needs_input_grad)])  # PyTorch drops trailing inputs that are left out

    def _gradient_function(self, present: Sequence[bool], wanted: Sequence[bool]) -> Gradient:
        return Gradient(Apply(self.op, self.outputs, tuple(present)), self.outputs, tuple(wanted))

    def _run_gradient(self, tensors: list[torch.Tensor], present: list[bool], wanted: list[bool]) -> Any:
        return evaluate(self._gradient_function(present, wanted), tensors)

    def _fake_gradient(self, tensors: list[torch.Tensor], present: list[bool], wanted: list[bool]) -> Any:
        return [x.new_empty(x.shape) for x, is_wanted in zip(tensors, wanted) if is_wanted]

    def _keep_for_second(self, ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
        tensors, present, wanted = inputs
        ctx.function = self._gradient_function(present, wanted)
        ctx.save_for_backward(*tensors, *output)

    def _second_backward(self, ctx: Any, dy: list[torch.Tensor]) -> tuple[Any, ...]:
        return higher_gradients(ctx.function, ctx, ctx.needs_input_grad[0], dy), None, None


def _define(name: str, schema: str, kernel: Any) -> CustomOpDef:
    return torch.library.custom_op(f"{NAMESPACE}::{name}", kernel, mutates_args=(), schema=schema)
