"""PyTorch's fused encoder layer, written in ordinary operators.

TransformerEncoderLayer calls that kernel when no gradient is needed, and PyTorch's ONNX exporter cannot translate it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

_KEY_PADDING = 1  # the mask_type of a mask over (batch, keys); the others broadcast to the scores as they are


def unfuse(module: GraphModule) -> None:
    """Replaces each call of the fused kernel in the module."""
    for node in module.graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd):
        with module.graph.inserting_before(node):
            replacement = module.graph.call_function(_encoder_layer, node.args, node.kwargs)
        node.replace_all_uses_with(replacement, propagate_meta=True)
        module.graph.erase_node(node)
    module.recompile()


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    uses_gelu, norm_first, epsilon = arguments[4:7]
    weights_and_biases = (arguments[start : start + 2] for start in (0, 2, 7, 9, 11, 13))
    qkv, joining, first_norm, second_norm, widening, narrowing = weights_and_biases
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in functional.linear(x, *qkv).chunk(3, 2))
        scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
        if mask is not None:  # the kernel hides a key wherever its mask is not 0, even a mask of floats
            hidden = mask.bool()
            scores = scores.masked_fill(hidden[:, None, None] if mask_type == _KEY_PADDING else hidden, -torch.inf)
        return functional.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), *joining)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *widening)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *narrowing)

    for block, (scale, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, bias, epsilon)
    return x
