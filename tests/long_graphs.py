"""Graphs whose formulas grow with every round of nodes. Each builder takes a graph and the number of rounds."""

import itertools

import numpy as np

BUILDERS = {}


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def vectors(g, count, stem="x"):
    return [g.input(f"{stem}{index}", "float32[?]") for index in range(count)]


def lengths(g, count):
    return [g.apply("Shape", x) for x in vectors(g, count)]


def chained(op):
    def build(g, rounds):
        y, *others = lengths(g, rounds + 1)
        for other in others:
            y = g.apply(op, y, other)
        return y

    return build


BUILDERS.update({f"chained_{op}": chained(op) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Max")})


@builder
def broadcasts(g, rounds):
    y, *others = vectors(g, rounds + 1)
    for other in others:
        y = g.apply("Add", y, other)
    return y


@builder
def one_wide_broadcast(g, rounds):
    return g.apply("Sum", *vectors(g, rounds))


@builder
def one_wide_concat(g, rounds):
    return g.apply("Concat", *vectors(g, 4 * rounds), axis=0)


@builder
def one_wide_maximum(g, rounds):
    return g.apply("Max", *lengths(g, rounds))


@builder
def slices(g, rounds):
    y = x = g.input("x", "float32[N]")
    for _ in range(rounds):
        y = g.apply("Concat", g.apply("Slice", y, [1], [-1]), x, axis=0)
        y = g.apply("Slice", y, [0], [1000], [0], [2])
    return y


@builder
def slices_between_sizes(g, rounds):
    y, bounds = g.input("y", "float32[N]"), lengths(g, 3)
    for index in range(rounds):
        start = g.apply("Sub", bounds[index % 3], g.apply("Shape", y))
        y = g.apply("Pad", g.apply("Slice", y, start, bounds[(index + 1) % 3]), [1, index % 3])
    return y


@builder
def strided_pools(g, rounds):
    y = g.input("x", "float32[1, 1, N]")
    for index in range(rounds):
        y = g.apply("MaxPoolND", y, kernel_shape=[3], strides=[2 + index % 2], pads=[1, 1], ceil_mode=True)
        y = g.apply("Tile", y, [1, 1, 3 - index % 2])
    return y


@builder
def squared_size(g, rounds):
    y = g.apply("Shape", g.input("x", "float32[N]"))
    for _ in range(rounds):
        y = g.apply("Mul", y, y)
    return y


@builder
def squared_sum(g, rounds):
    y = g.apply("ReduceSum", g.apply("Concat", *lengths(g, 6), axis=0))
    for _ in range(rounds):
        y = g.apply("Pow", g.apply("Add", y, 1), 3)
    return y


@builder
def squared_shape(g, rounds):
    y = g.input("x", "float32[N]")
    for _ in range(rounds):
        y = g.apply("Pad", g.apply("Reshape", g.apply("Mul", g.apply("Unsqueeze", y, [1]), y), [-1]), [0, 1])
    return y


@builder
def product_of_sums(g, rounds):
    x = g.input("x", "float32", [None] * 24)
    for index in range(rounds // 8):
        y = g.apply("Flatten", g.apply("Pad", x, [index + 1] + [1] * 23 + [0] * 24), axis=0)
    return y


@builder
def nested_conditions(g, rounds):
    a, b, c = lengths(g, 3)
    y = g.apply("Less", a, b)
    for index in range(rounds):
        y = g.apply(
            ("Xor", "And", "Or")[index % 3], y, g.apply("Less", g.apply("Mod", c, index + 2), (a, b)[index % 2])
        )
    return y


@builder
def nested_choices(g, rounds):
    y, a, b = lengths(g, 3)
    for index in range(rounds):
        y = g.apply("Where", g.apply("Less", y, a), g.apply("Add", y, b), g.apply("Div", y, index + 2))
    return y


@builder
def nested_remainders(g, rounds):
    y, other = lengths(g, 2)
    for index in range(rounds):
        y = g.apply("Abs", g.apply("Sub", g.apply("Mod", g.apply("Mul", y, 3), 1000 - index), other))
    return y


@builder
def chain_of_equal_sizes(g, rounds):
    matrices = [g.input(f"x{index}", f"float32[n{9999 - index}, n{9999 - index}]") for index in range(4 * rounds)]
    for a, b in itertools.pairwise(matrices):
        g.apply("MatMul", a, b)
    return [g.apply("Neg", matrix) for matrix in matrices][-1]


@builder
def sizes_from_data(g, rounds):
    y = x = g.input("x", "float32[N]")
    for _ in range(rounds):
        y = g.apply("Concat", g.apply("Compress", y, g.apply("Less", y, np.float32(0.5))), x, axis=0)
        y = g.apply("Slice", y, [1], [50])
    return y


@builder
def many_elements(g, rounds):
    a, b = lengths(g, 2)
    y = g.apply("Add", a, np.arange(256))
    for index in range(rounds // 4):
        y = g.apply("Max", g.apply("Div", g.apply("Sub", y, b), index + 2), g.apply("Mod", y, 7))
    return y


@builder
def nested_broadcasts(g, rounds):
    y, other = vectors(g, 2)
    for _ in range(rounds):
        y = g.apply("Pad", g.apply("Add", y, other), [0, 1])
    return y
