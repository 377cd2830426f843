"""Seeded graphs of If, Loop and Scan: each that runs has a gradient, which finite differences confirm."""

import random

import numpy as np
import pytest

import opgraph as og
from opgraph import ops

SIZES = [(3, 2), (1, 1), (0, 2), (2, 0)]  # of N and M


def total(x):
    return ops.ReduceSum(keepdims=False)(ops.Cast(to="float64")(x))


def vector(x):
    return ops.Reshape()(x, [-1])


class Drawing:
    """Builds control flow on values of any shapes. Mostly sums mix two values, so that most of it runs."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def some(self, values, fewest, most):
        return self.random.choices(values, k=self.random.randint(fewest, most))

    def alike(self, x, pool):
        """A value of the dtype and the shape of x."""
        if x.dtype != np.float64:
            return x + 1
        other = total(self.random.choice(pool))
        return self.random.choice([lambda: ops.Sin()(x * other), lambda: x + ops.Tanh()(other), lambda: x])()

    def changed(self, x, pool):
        """A value of the dtype of x, perhaps in another shape."""
        x = self.alike(x, pool)
        changes = [
            lambda: ops.Concat(axis=0)(vector(x), vector(x)),
            lambda: ops.Slice()(vector(x), [1], [100]),
            lambda: ops.Transpose()(x),
            lambda: x * ops.CastLike()(self.random.choice(pool), x),  # grows by broadcasting, or cannot run
            lambda: ops.Transpose(perm=[1, 0])(x),  # cannot run at any other rank
            lambda: ops.Unsqueeze()(x, [0]),
            lambda: ops.Compress()(vector(x), vector(x) > 0),
            lambda: x.graph.constant([1, 2], x.dtype),
            lambda: ops.Reshape()(x, ops.Concat(axis=0)(ops.Shape()(vector(x)), [1])),  # assumes that x is not empty
        ]
        return self.random.choice(changes)() if self.random.random() < 0.35 else x

    def body(self, types, depth):
        """A graph with inputs of these types, and the values in it to build on."""
        g = og.Graph()
        inputs = [g.input(f"x{index}", dtype, shape) for index, (dtype, shape) in enumerate(types)]
        pool = [x for x in inputs if x.dtype != bool]
        return g, inputs, pool + (self.node(g, pool, depth - 1) if depth and self.random.random() < 0.4 else [])

    def node(self, g, pool, depth):
        return list(self.random.choice([self.branch, self.loop, self.scan])(g, pool, depth))

    def branch(self, g, pool, depth):
        captured, count = self.some(pool, 1, 3), self.random.randint(1, 2)
        branches = {}
        for name in ("then_branch", "else_branch"):
            branches[name], _, inner = self.body(map(undeclared, captured), depth)
            results = (ops.Cast(to="float64")(self.changed(x, inner)) for x in self.some(inner, count, count))
            finish(branches[name], results)
        size = ops.Size()(self.random.choice(pool))
        condition = self.random.choice([total(self.random.choice(pool)) > 0.3, size > 2, size >= 0, size < 0, True])
        return g.apply("If", condition, *captured, captured=len(captured), **branches)

    def loop(self, g, pool, depth):
        states, captured = self.some(pool, 0, 2), self.some(pool, 0, 2)
        types = [("int64", ()), ("bool", ()), *map(undeclared, states + captured)]
        body, (number, more, *inputs), inner = self.body(types, depth)
        stacked = [self.changed(x, inner) for x in self.some([number, *inputs[len(states) :]], not states, 2)]
        more = self.random.choice([more, number < 1])
        finish(body, [more, *(self.changed(x, inner) for x in inputs[: len(states)]), *stacked])
        trips = self.random.choice([0, 1, 2, 2, ops.Min()(ops.Size()(self.random.choice(pool)), 3)])
        starts = self.random.choice([None, None, True, False, total(self.random.choice(pool)) > -0.3])
        return g.apply("Loop", trips, starts, *states, *captured, body=body, captured=len(captured))

    def scan(self, g, pool, depth):
        states, captured, x = self.some(pool, 0, 2), self.some(pool, 0, 2), self.random.choice(pool)
        x = x if x.type.shape and self.random.random() < 0.8 else ops.Slice()(vector(x), [0], [3])
        scanned = [x, self.alike(x, pool)][: self.random.randint(1, 2)]
        body, inputs, inner = self.body(map(undeclared, states + scanned + captured), depth)
        stacked = [self.changed(x, inner) for x in self.some(inputs[len(states) :], not states, 2)]
        finish(body, [*(self.changed(x, inner) for x in inputs[: len(states)]), *stacked])
        layout = {
            "scan_input_axes": [self.random.choice([0, -1])] * len(scanned),
            "scan_input_directions": self.random.choices([0, 1], k=len(scanned)),
            "scan_output_axes": self.random.choices([0, -1], k=len(stacked)),
            "scan_output_directions": self.random.choices([0, 1], k=len(stacked)),
        }
        inputs = [*states, *scanned, *captured]
        return g.apply("Scan", *inputs, body=body, num_scan_inputs=len(scanned), captured=len(captured), **layout)

    def graph(self, depth):
        g = og.Graph()
        a = g.input("a", self.random.choice(["float64[N, M]", "float64[N, M]", "float64[...]"]))
        pool = [
            a,
            a,
            g.input("b", "float64[M]"),
            g.input("c", "float64[]"),
            g.constant(1),
            g.constant([0.5], "float64"),
        ]
        results = [ops.Cast(to="float64")(y) for y in self.node(g, pool, depth)]
        # The running sum weighs each element by its place, so that a gradient in the wrong order shows.
        g.output(y=sum(total(ops.Sin()(ops.CumSum()(vector(y), 0))) for y in results))
        return g


def undeclared(x):
    return x.dtype, None


def finish(g, results):
    g.output(**{f"y{index}": y for index, y in enumerate(results)})


def check(seed, depth):
    """How many sets of sizes the drawn graph ran with."""
    try:
        g = Drawing(seed).graph(depth)
    except og.InferenceError:
        return 0
    derived = og.grad(g, of="y", wrt=list(g.inputs))
    assert all(len(derived[f"grad_{name}"].shape) == len(x.shape) for name, x in g.inputs.items() if x.shape)
    forward, backward, draws, runs = og.compile(g).run, og.compile(derived).run, np.random.default_rng(seed), 0
    for n, m in SIZES:
        feeds = {name: draws.normal(size=shape) for name, shape in {"a": (n, m), "b": m, "c": ()}.items()}
        try:
            forward(feeds)
        except og.OpGraphError:
            continue
        results, runs = backward(feeds), runs + 1
        for name, x in feeds.items():
            direction = draws.normal(size=x.shape)
            above, below = (forward(feeds | {name: np.asarray(x + step * direction)})["y"] for step in (1e-7, -1e-7))
            assert results[f"grad_{name}"].shape == x.shape
            assert (results[f"grad_{name}"] * direction).sum() == pytest.approx((above - below) / 2e-7, 1e-4, 1e-5)
    return runs


def test_drawn_control_flow():
    assert sum(check(seed, depth=0) for seed in range(12)) >= 30


@pytest.mark.slow
@pytest.mark.parametrize("first", [100, 110])
def test_drawn_nested_control_flow(first):
    assert sum(check(seed, depth=1) for seed in range(first, first + 10)) >= 20
