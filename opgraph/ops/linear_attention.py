"""Attention as a recurrence over a matrix for each head."""

from __future__ import annotations

from typing import Literal

from opgraph.dtypes import FLOATS, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.attention import by_head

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
