"""Small graphs with the layers of real models. They reach the internal operators, which no spec does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph import ops
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dtypes import DType
from opgraph.ops import tuned
from opgraph.tracing import control

_HEADS, _HEAD_SIZE, _TOKENS = 2, 16, 8
_WIDTH = _HEADS * _HEAD_SIZE


class Network:
    """A graph in one float dtype, with feeds for it."""

    def __init__(self, layers: Callable[[Network], Any], dtype: DType) -> None:
        self.name, self.graph, self.dtype = f"the {layers.__name__} in {dtype}", Graph(), dtype
        self.feeds: dict[str, HostArray] = {}
        self._rng = np.random.default_rng(0)
        self.graph.output(y=layers(self))

    def draw(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """Values from -1 to 1. In a dtype that is no float, they are 0 and 1."""
        values = self._rng.uniform(-1, 1, shape)
        return np.asarray(values > 0 if dtype.kind in "biu" else values).astype(dtype)

    def fed(self, *shape: int) -> Any:
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.draw(shape, self.dtype)
        return self.graph.input(name, self.dtype, shape)

    def weights(self, *shape: int) -> Any:
        return self.graph.constant(self.draw(shape, self.dtype) / self.dtype.type(4))

    def linear(self, x: Any, width: int) -> Any:
        return x @ self.weights(x.shape[-1], width) + self.weights(width)

    def heads(self, x: Any) -> Any:
        return _as_heads(self.linear(x, _WIDTH))


def encoder(net: Network) -> Any:
    x = net.fed(2, _TOKENS, _WIDTH)
    x = x + _attend(net.heads(x), net.heads(x), net.heads(x), net.fed(2, 1, 1, _TOKENS))
    x = ops.LayerNormalization()(x, net.weights(_WIDTH), net.weights(_WIDTH))
    x = x + _attend(*map(_as_heads, ops.Split(axis=-1, num_outputs=3)(net.linear(x, 3 * _WIDTH))))
    hidden = net.linear(x, 2 * _WIDTH)
    return net.linear(hidden * 0.5 * (1.0 + ops.Erf()(hidden / 2**0.5)), _WIDTH) + x


def decoder(net: Network) -> Any:
    """One token, after a cache of keys and values."""
    x, cos, sin = net.fed(2, 1, _WIDTH), net.fed(1, _HEAD_SIZE), net.fed(1, _HEAD_SIZE)

    def rotated(y: Any) -> Any:
        return y * cos + ops.Concat(axis=-1)(-y[..., _HEAD_SIZE // 2 :], y[..., : _HEAD_SIZE // 2]) * sin

    def cached(y: Any) -> Any:
        return ops.Concat(axis=2)(net.fed(2, _HEADS, 5 * _TOKENS, _HEAD_SIZE), y)

    y = ops.RMSNormalization()(x, net.weights(_WIDTH))
    x = x + _attend(rotated(net.heads(y)), cached(rotated(net.heads(y))), cached(net.heads(y)))
    return x * ops.Sigmoid()(x)


def quantised_decoder(net: Network) -> Any:
    """A prompt and then a token, in onnxruntime's operators, with weights of 4 bits."""

    def product(x: Any, width: int) -> Any:
        codes = (np.arange(width * _WIDTH // 2) * 37).astype(np.uint8).reshape(width, 1, -1)
        op = ops.microsoft.MatMulNBits(K=_WIDTH, N=width, bits=4, block_size=_WIDTH)
        return op(x, codes, net.draw((width, 1), net.dtype) / net.dtype.type(32))

    attention, cache, total = ops.microsoft.GroupQueryAttention(num_heads=_HEADS, kv_num_heads=1), [None, None], 0
    for length in (3 * _TOKENS, 1):
        qkv, total = product(net.fed(1, length, _WIDTH), _WIDTH + 2 * _HEAD_SIZE), total + length
        y, *cache = attention(qkv, None, None, *cache, np.full(1, total - 1, np.int32), np.int32(total), outputs=3)
    return y


def convolutions(net: Network) -> Any:
    x = ops.Relu()(ops.Conv(pads=[1] * 4, strides=[2, 2])(net.fed(2, 3, 32, 32), net.weights(8, 3, 3, 3)))
    x = ops.MaxPoolND(kernel_shape=[3, 3], pads=[1] * 4)(x)
    x = ops.AveragePool(kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=True)(x)
    y = ops.Conv(pads=[1] * 4, group=8)(x, net.weights(8, 1, 3, 3), net.weights(8))
    x = ops.Relu()(ops.Conv()(y, net.weights(8, 8, 1, 1), net.weights(8)) + x)
    return net.linear(ops.GlobalAveragePool()(x).reshape(2, 8), 8)


def formulas(net: Network) -> Any:
    x, y, z = (net.fed(_TOKENS, _WIDTH) for _ in range(3))
    gated = tuned.SpelledGelu()(x), tuned.SpelledSwish()(y), tuned.SpelledHardSwish()(z)
    return ops.Concat(axis=0)(*gated, ops.Where()(x > 0, ops.Tanh()(y), z * z))


def loops(net: Network) -> Any:
    x = control.fori_loop(0, 2, lambda _, y: y * y, net.fed(_TOKENS, _WIDTH))
    total, _ = control.scan(lambda total, row: (total + row, row), net.fed(_WIDTH), x)
    return control.cond(total[0] > 0, ops.Abs(), ops.Neg(), total)


def _as_heads(x: Any) -> Any:
    return x.reshape(2, -1, _HEADS, _HEAD_SIZE).transpose(0, 2, 1, 3)


def _attend(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    scores = q @ k.transpose(0, 1, 3, 2) / _HEAD_SIZE**0.5
    return (ops.Softmax()(scores if mask is None else scores + mask) @ v).transpose(0, 2, 1, 3).reshape(2, -1, _WIDTH)


NETWORKS = (encoder, decoder, quantised_decoder, convolutions, formulas, loops)
