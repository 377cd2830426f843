"""Attention as a recurrence over a matrix for each head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.attention import by_head
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    full_like,
    reshape_like,
    size_as_float,
    sum_over,
    sum_to,
    typed_like,
)
from opgraph.ops.building_blocks.control import Stack, scan
from opgraph.ops.linalg import transposed

__all__ = ["LinearAttention"]


@register_op("LinearAttention")
class LinearAttention(Primitive):
    """Each token adds the outer product of k and v to a head's state, and gives scale * q @ state.

    q, k and v are [batch, length, heads * size], and a state is [batch, heads of v, size of k, size of v]. A gated
    rule first multiplies the state by exp(decay). A delta rule adds only `beta` times what the state lacks of v.
    The outputs are the result, the last state, and optionally the state after each token.
    """

    q_num_heads: int
    kv_num_heads: int
    v_num_heads: int = 0  # as many as kv_num_heads
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta"
    scale: float = 0.0  # 1/sqrt(size of k)
    chunk_size: int = 64  # a hint, which is not used

    dtypes = {"q": FLOATS, "k": "q", "v": "q", "past_state": FLOATS, "decay": "q", "beta": "q"}
    optional_outputs = 1

    def __attrs_post_init__(self) -> None:
        more = self.v_num_heads or self.q_num_heads
        if min(more, self.kv_num_heads) < 1 or more % self.kv_num_heads:
            raise ValueError("the numbers of heads must be positive multiples of kv_num_heads")
        if self.v_num_heads and self.q_num_heads != self.kv_num_heads:
            raise ValueError("with v_num_heads, q_num_heads must equal kv_num_heads")

    @property
    def state_heads(self) -> int:
        return self.v_num_heads or self.kv_num_heads

    def infer_shape(
        self,
        ctx: Context,
        q: Operand,
        k: Operand,
        v: Operand,
        past_state: Operand | None = None,
        decay: Operand | None = None,
        beta: Operand | None = None,
    ) -> tuple[Shape, ...]:
        for rule, name, operand in (("gated", "decay", decay), ("delta", "beta", beta)):
            ctx.require((rule in self.update_rule) == (operand is not None), f"{name} goes with a {rule} update_rule")
        require_rank(ctx, q, 3)
        require_rank(ctx, v, 3)
        batch, _, length, size = by_head(ctx, q, self.q_num_heads, "q_num_heads")
        _, heads, _, v_size = by_head(ctx, v, self.state_heads, "kv_num_heads")
        ctx.require((size >= 1) & (v_size >= 1), "a head cannot be empty")
        require_shape(ctx, k, (batch, length, self.kv_num_heads * size))
        require_shape(ctx, v, (batch, length, v.shape[2]))
        state = (batch, heads, size, v_size)
        require_shape(ctx, past_state, state)
        for operand, other in ((decay, heads * size), (beta, 1)):
            if operand is not None and operand.has_rank:
                require_rank(ctx, operand, 3)
                width = operand.shape[2]
                require_shape(ctx, operand, (batch, length, width))
                ctx.require((width == heads) | (width == other), f"{operand.name}[2] must be {heads} or {other}")
        return (batch, length, (self.v_num_heads or self.q_num_heads) * v_size), state, (batch, length, *state[1:])

    def infer_type(
        self, ctx: Context, q: Operand, k: Operand, v: Operand, past_state: Operand | None, *_: Operand | None
    ) -> tuple[DType, ...]:
        state = (past_state or q).dtype
        return q.dtype, state, state

    @at_full_precision
    def grad(self, g: Graph, dy: Sequence[Value], y: Sequence[Value], *inputs: Any) -> list[Value | None]:
        """Everything is a matrix for each [batch, token, head of k, state of that head]."""
        q, k, v, past_state, decay, beta = inputs
        heads, each = self.kv_num_heads, self.state_heads // self.kv_num_heads

        def by_token(x: Value, *sizes: int) -> Value:
            return apply("Reshape", x, [0, 0, heads, *sizes])

        def by_state(x: Value) -> Value:
            shape = apply("Concat", apply("Shape", x, end=2), [heads, each], apply("Shape", x, start=3), axis=0)
            return apply("Reshape", x, shape, allowzero=True)

        queries, keys = by_token(q, 1, self.q_num_heads // heads, -1), by_token(k, 1, 1, -1)
        scale = self.scale or size_as_float(apply("Shape", keys, start=5), q) ** -0.5
        dresult = by_token(dy[0], each, self.q_num_heads // heads, -1) * scale
        retained = None if decay is None else apply("Exp", by_token(decay, each, -1, 1))
        rate = None if beta is None else by_token(apply("Expand", beta, [self.state_heads]), each, 1, 1)

        history = self(*inputs, outputs=3)[2]
        first = apply("Unsqueeze", full_like(dy[1], 0) if past_state is None else past_state, [1])
        before = by_state(apply("Slice", apply("Concat", first, history, axis=1), [0], [-1], [1]))
        faded = before if retained is None else before * retained
        lacking = by_token(v, each, 1, -1) if rate is None else by_token(v, each, 1, -1) - keys @ faded

        dlast = apply("Squeeze", by_state(apply("Unsqueeze", dy[1], [1])), [1])
        direct = sum(map(by_state, dy[2:]), transposed(queries) @ dresult)
        dfirst, dstates = _back_in_time(dlast, direct, keys, rate, retained)
        dadded = keys @ dstates
        dv = dadded if rate is None else rate * dadded
        dk, dfaded, dbeta = (lacking if rate is None else rate * lacking) @ transposed(dstates), dstates, None
        if rate is not None:
            dk, dfaded = dk - dv @ transposed(faded), dstates - transposed(keys) @ dv
            dbeta = apply("Reshape", sum_over(dadded * lacking, [5]), [0, 0, self.state_heads])
        return [
            reshape_like(sum_to(dresult @ transposed(by_state(history)), queries), q),
            reshape_like(sum_to(dk, keys), k),
            reshape_like(dv, v),
            reshape_like(dfirst, dy[1]),
            None if retained is None else reshape_like(sum_to(dfaded * faded, retained), decay),
            dbeta,
        ]


def _back_in_time(dlast: Value, direct: Value, keys: Value, rate: Value | None, retained: Value | None) -> Any:
    """The gradients for the first state and for that after each token. `direct` is what no later state passes on."""

    def step(g: Graph, dlater: Value, *slices: Value) -> list[Value]:
        token = dict(zip(sequences, slices))
        dstate = dbefore = dlater + token["direct"]
        if rate is not None:
            dbefore -= transposed(token["rate"] * token["keys"]) @ (token["keys"] @ dstate)
        return [typed_like(dbefore if retained is None else dbefore * token["retained"], dlater), dstate]

    named = {"direct": direct, "keys": keys, "rate": rate, "retained": retained}
    sequences = {name: Stack(x, axis=1, is_backwards=1) for name, x in named.items() if x is not None}
    stacks = list(sequences.values())
    return scan(dlast.graph, step, [dlast], stacks, [], scan_output_axes=[1], scan_output_directions=[1])
