"""MiniLM, ResNet-50 and GPT-2 in plain PyTorch, with random weights, which cost the same to run as trained ones.

They are written out so that the GPU benchmark needs no other package, and so that PyTorch can capture each of them.
The defaults are the real sizes.
"""

import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, mask=None, past=None):
        """The result, and the keys and values so far."""
        batch, length, width = x.shape[0], x.shape[1], self.out.in_features
        parts = self.qkv(x).split(width, -1)
        q, k, v = (part.view(batch, length, self.heads, width // self.heads).transpose(1, 2) for part in parts)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        y = functional.scaled_dot_product_attention(q, k, v, mask)
        return self.out(y.transpose(1, 2).reshape(batch, length, width)), (k, v)


class Layer(nn.Module):
    def __init__(self, width, heads, gelu):
        super().__init__()
        self.attention, self.first, self.second = Attention(width, heads), nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(gelu), nn.Linear(4 * width, width))


class MiniLM(nn.Module):
    def __init__(self, layers=6, width=384, heads=12, words=30522):
        super().__init__()
        self.words, self.positions, self.types = (nn.Embedding(count, width) for count in (words, 512, 2))
        self.norm, self.layers = nn.LayerNorm(width), nn.ModuleList(Layer(width, heads, "none") for _ in range(layers))

    def forward(self, ids, mask, types):
        x = self.norm(self.words(ids) + self.types(types) + self.positions.weight[: ids.shape[1]])
        mask = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer.first(x + layer.attention(x, mask)[0])
            x = layer.second(x + layer.mlp(x))
        return (x,)


class GPT2(nn.Module):
    def __init__(self, layers=12, width=768, heads=12, words=50257):
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.norm, self.layers = nn.LayerNorm(width), nn.ModuleList(Layer(width, heads, "tanh") for _ in range(layers))
        self.cache_shape = heads, width // heads

    def forward(self, token, position, *past):
        """Takes one token, so nothing is masked. `past` has each layer's keys, and then its values."""
        x, present = self.words(token) + self.positions(position), []
        for index, layer in enumerate(self.layers):
            y, cache = layer.attention(layer.first(x), past=past[2 * index : 2 * index + 2])
            x = x + y
            x = x + layer.mlp(layer.second(x))
            present += cache
        return functional.linear(self.norm(x), self.words.weight), *present


def normalised(channels, filters, size, stride=1):
    return nn.Sequential(nn.Conv2d(channels, filters, size, stride, size // 2, bias=False), nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, channels, narrow, stride):
        super().__init__()
        steps = (
            normalised(channels, narrow, 1),
            normalised(narrow, narrow, 3, stride),
            normalised(narrow, 4 * narrow, 1),
        )
        self.path = nn.Sequential(steps[0], nn.ReLU(True), steps[1], nn.ReLU(True), steps[2])
        self.shortcut = nn.Identity() if channels == 4 * narrow else normalised(channels, 4 * narrow, 1, stride)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depths=(3, 4, 6, 3), width=64, classes=1000):
        super().__init__()
        layers, channels = [normalised(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
                nn.init.uniform_(layer.weight, 0.3, 0.7)
        with torch.no_grad():  # the statistics of one batch, so that activations neither vanish nor overflow float16
            self(torch.randn(2, 3, 32 + width * 3, 32 + width * 3))

    def forward(self, pixels):
        return (self.layers(pixels),)
