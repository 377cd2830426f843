"""Draws the operands and attributes of random problems, and names them for ONNX."""

import numpy as np


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def floats(self, *shape, low=-1, high=1):
        return self.rng.uniform(low, high, shape).astype("float32")

    def maybe(self, value):
        return self.pick(value, None)

    def geometry(self, rank):
        """A kernel, lengths that hold it, and the attributes of its windows."""
        kernel, dilations = self.ints(1, 3, rank), self.ints(1, 2, rank)
        lengths = [d * (k - 1) + self.int(1, 5) for k, d in zip(kernel, dilations)]
        pads = self.pick(self.ints(0, 2, 2 * rank), [0] * 2 * rank)
        return kernel, lengths, {"dilations": dilations, "strides": self.ints(1, 3, rank), "pads": pads}


def named(inputs):
    names = ["" if x is None else f"input{i}" for i, x in enumerate(inputs)]
    return names, {name: x for name, x in zip(names, inputs) if name}
