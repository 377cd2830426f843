"""Attention as a recurrence over a matrix for each head."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import accumulator


@array_kernel("LinearAttention")
def linear_attention(
    xp: ArrayModule,
    op: ops.LinearAttention,
    q: Array,
    k: Array,
    v: Array,
    past_state: Array | None,
    decay: Array | None,
    beta: Array | None,
    *,
    out: tuple[Array, ...],
) -> None:
    y, last_state, *history = out
    (batch, heads, size, v_size), length, dtype = last_state.shape, q.shape[1], accumulator(q.dtype)

    def by_state(x: Array, width: int) -> Array:
        """Returns x as [length, batch, heads, rows, width], with its heads repeated if it has too few."""
        x = x.astype(dtype, copy=False).reshape(batch, length, x.shape[2] // width, width).swapaxes(0, 1)
        x = xp.repeat(x, heads // x.shape[2], axis=2) if x.shape[2] < heads else x
        return x.reshape(length, batch, heads, x.shape[2] // heads, width)

    q, k, v = by_state(q, size) * (op.scale or size**-0.5), by_state(k, size), by_state(v, v_size)
    retained = None if decay is None else xp.exp(by_state(decay, 1))
    rate = None if beta is None else by_state(beta, 1)
    state = xp.zeros(last_state.shape, dtype) if past_state is None else past_state.astype(dtype)
    for t in range(length):
        if retained is not None:
            state *= retained[t]
        state += k[t].swapaxes(2, 3) * (v[t] if rate is None else rate[t] * (v[t] - k[t] @ state))
        y[:, t] = (q[t] @ state).reshape(batch, y.shape[2])
        for states in history:
            states[:, t] = state
    last_state[...] = state
