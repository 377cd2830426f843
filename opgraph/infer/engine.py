"""Runs an operator's rules on its inputs, and makes the node."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.dims import Expr, Real, Size
from opgraph.dims.expr import is_too_long
from opgraph.dtypes import DType
from opgraph.errors import GraphError, InferenceError, OpGraphError, TooLongError, UndecidedError
from opgraph.infer import hooks
from opgraph.infer.context import Context
from opgraph.infer.folding import fill_in_values, small_shape
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.operand import Operand, RankUnknown
from opgraph.infer.primitive import Primitive, defines, signature_of
from opgraph.ir import Node, Shape, Tensor, TensorType
from opgraph.ir.types import MAX_RANK

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

TOO_LONG = "its formula is too long"


def infer_node(
    knowledge: Knowledge,
    op: Primitive,
    inputs: Sequence[Tensor | None],
    name: str,
    outputs: int | None = None,
    origin: str = "",
) -> Node:
    """The node `op(*inputs)`, with its outputs typed. If it is refused, `knowledge` is left as it was."""
    question = knowledge.memo.question(op, inputs, outputs)
    if earlier := knowledge.memo.recall(question, inputs):
        return _repeated(earlier, inputs, name, origin)
    signature, mark = signature_of(op), knowledge.mark()
    operands: Sequence[Operand | None] = ()
    try:
        operands = signature.bind(inputs)
        signature.check_dtypes(operands)
        node = Node(name, op, (*inputs, *[None] * (len(operands) - len(inputs))), (), origin)
        _infer_outputs(Context(knowledge, name, outputs), node, operands)
    except Exception as error:
        knowledge.rewind(mark)
        raise _located(error, f"{op.op_name} {name!r}", operands, origin) from _cause(error)
    if node.is_settled and node.body is None and not op.infers_tensors:
        is_small = all(small_shape(output.type) is not None for output in node.outputs)
        knowledge.memo.keep(question, inputs, node, is_small or any(x and x.was_opened for x in operands))
    return node


def _repeated(node: Node, inputs: Sequence[Tensor | None], name: str, origin: str) -> Node:
    outputs = []
    for index, t in enumerate(node.outputs):
        own = name if len(node.outputs) == 1 else f"{name}.{index}"
        outputs.append(Tensor(own, t.type, t.data, t.elements, t.is_known, t.fill))
    return Node(name, node.op, (*inputs, *node.inputs[len(inputs) :]), tuple(outputs), origin)


def _located(error: Exception, label: str, operands: Sequence[Operand | None], origin: str) -> InferenceError:
    what = str(error) if isinstance(error, OpGraphError) else f"its rule raised {type(error).__name__}: {error}"
    types = ", ".join(repr(operand) for operand in operands[:8] if operand)
    kind = UndecidedError if isinstance(error, UndecidedError) else InferenceError
    places = [_line_in_rule(error) if _cause(error) else "", origin]
    return kind(f"{label}: {what}" + f" ({types})" * bool(types) + "".join(f"\n  at {at}" for at in places if at))


def _line_in_rule(error: Exception) -> str:
    """The innermost line of the user's code that the error passed through, if there is one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(PACKAGE):
            return f"{frame.filename}:{frame.lineno}, in {frame.name}" + f": {frame.line}" * bool(frame.line)
    return ""


def _cause(error: Exception) -> Exception | None:
    """A fault in a rule keeps its traceback; a plain refusal needs none."""
    return None if type(error) is InferenceError else error


def _infer_outputs(ctx: Context, node: Node, operands: Sequence[Operand | None]) -> None:
    op = node.op
    complete = all(operand is None or operand.has_rank for operand in operands)
    if op.infers_tensors:
        _take_outputs(ctx, node, op.infer_shape(ctx, *operands))
    elif defines(op, "infer_shape"):
        node.outputs = _by_rule(ctx, op, operands)
        fill_in_values(ctx, node, operands)
    else:
        _by_expansion(ctx, node, operands)
    if ctx.unknowns or ctx.wanted or not complete or any(tensor.type.shape is None for tensor in node.outputs):
        node.is_settled, node.is_past_limit = False, ctx.is_past_limit
        node.unknowns = tuple(ctx.unknowns)
        node.wanted = tuple(index for index, tensor in enumerate(node.inputs) if tensor in ctx.wanted)


def _by_rule(ctx: Context, op: Primitive, operands: Sequence[Operand | None]) -> tuple[Tensor, ...]:
    types, several = _infer_types(ctx, op, operands)
    try:
        answer = op.infer_shape(ctx, *operands)
    except (RankUnknown, TooLongError) as error:  # resize runs the rule again, on plain ints
        answer, ctx.is_past_limit = None, isinstance(error, TooLongError)
    if answer is not None and several and not (isinstance(answer, tuple | list) and len(answer) == len(types)):
        ctx.fail(f"infer_type gave {len(types)} dtypes, so infer_shape must give as many shapes, not {answer!r}")
    shapes = [None] * len(types) if answer is None else answer if several else [answer]
    count = _count_outputs(ctx, op, len(types))
    return _name_outputs(
        ctx.node, [TensorType(dtype, _checked(ctx, shape)) for dtype, shape in zip(types[:count], shapes)]
    )


def _by_expansion(ctx: Context, node: Node, operands: Sequence[Operand | None]) -> None:
    op, mark = node.op, ctx.knowledge.mark()
    try:
        body = hooks.expand(ctx.knowledge, op, node.inputs, node.name)
    except InferenceError as error:
        if not isinstance(error, TooLongError) and not isinstance(error.__cause__, RankUnknown):
            raise
        ctx.knowledge.rewind(mark)
        ctx.is_past_limit = isinstance(error, TooLongError)
        types, _ = _infer_types(ctx, op, operands)
        node.outputs = _name_outputs(
            node.name, [TensorType(t, None) for t in types[: _count_outputs(ctx, op, len(types))]]
        )
        return
    node.body = body
    _take_outputs(ctx, node, body.outputs)
    for inner in body.nodes:
        ctx.unknowns.extend(inner.unknowns)
        ctx.is_past_limit |= inner.is_past_limit
        ctx.wanted.extend(tensor for index in inner.wanted if (tensor := inner.inputs[index]))


def _take_outputs(ctx: Context, node: Node, results: Sequence[Tensor]) -> None:
    """Give the node outputs of its own, with all that is known of the results."""
    results = results[: _count_outputs(ctx, node.op, len(results))]
    node.outputs = _name_outputs(node.name, [result.type for result in results])
    for output, result in zip(node.outputs, results):
        output.data, output.elements, output.is_known = result.data, result.elements, result.is_known
        output.fill = result.fill


def _infer_types(ctx: Context, op: Primitive, operands: Sequence[Operand | None]) -> tuple[list[DType], bool]:
    try:
        answer = op.infer_type(ctx, *operands)
    except RankUnknown as error:
        ctx.fail(f"its outputs cannot be counted or typed while the rank of {error} is unknown")
    several = isinstance(answer, tuple | list)
    try:
        return [dtypes.as_dtype(dtype) for dtype in (answer if several else [answer])], several
    except GraphError as error:
        ctx.fail(f"infer_type must give a dtype, or a tuple of them: {error}")


def _count_outputs(ctx: Context, op: Primitive, most: int) -> int:
    fewest = max(most - op.optional_outputs, 1)
    count = fewest if ctx.outputs is None else ctx.outputs
    if not isinstance(count, int) or not fewest <= count <= most:
        ctx.fail(f"has {most if fewest == most else f'{fewest} to {most}'} outputs, but {count!r} were asked for")
    return count


def _name_outputs(node: str, types: list[TensorType]) -> tuple[Tensor, ...]:
    if len(types) == 1:
        return (Tensor(node, types[0]),)
    return tuple(Tensor(f"{node}.{index}", type) for index, type in enumerate(types))


def _checked(ctx: Context, shape: Any) -> Shape | None:
    if shape is None:
        return None
    if not isinstance(shape, tuple | list) or len(shape) > MAX_RANK:
        ctx.fail(f"infer_shape must give a tuple of at most {MAX_RANK} sizes, not {shape!r}")
    return tuple(
        [size if type(size) is int and 0 <= size < 2**63 else _checked_size(ctx, size, shape) for size in shape]
    )


def _checked_size(ctx: Context, size: Any, shape: Any) -> Size:
    if isinstance(size, Expr):
        if is_too_long(size):
            return ctx.fresh_size(why=TOO_LONG)
        size = ctx.simplify(size)
    elif isinstance(size, int | np.integer) and not isinstance(size, bool):
        size = int(size)
    else:
        hint = "; for several outputs, infer_type must give a tuple too" * isinstance(size, tuple | list)
        hint += "; divide sizes with //, or with og.dims.ceil_div" * isinstance(size, Real | float)
        ctx.fail(f"infer_shape gave {shape!r}, in which {size!r} is not a size{hint}")
    if isinstance(size, int) and size >= 2**63:
        ctx.fail("an output would have a size that int64 cannot hold")
    if not ctx.knowledge.facts.proves_size(size):
        ctx.require(size >= 0, f"the output's size {size} cannot be negative")
    checked: Size = size
    return checked
