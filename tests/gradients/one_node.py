"""Tables of cases, each a graph of one node with feeds for it."""

import numpy as np
import pytest

import opgraph as og

DRAWS = {
    "": lambda random, shape: random.normal(size=shape) * 2,
    "small": lambda random, shape: random.uniform(-1.3, 1.3, shape),
    "positive": lambda random, shape: random.uniform(1.1, 2, shape),
    "unit": lambda random, shape: random.uniform(-0.9, 0.9, shape),
    "ratio": lambda random, shape: random.uniform(0.2, 0.6, shape),
    "holes": lambda random, shape: random.normal(size=shape) * (random.random(shape) < 0.6),
    "bool": lambda random, shape: random.random(shape) < 0.6,
    "int64": lambda random, shape: random.integers(0, 2, shape),
    "labels": lambda random, shape: random.integers(-1, 3, shape),
}
DTYPES = {"bool": "bool", "int64": "int64", "labels": "int32"}


def case(op, *inputs, **attributes):
    """An input is a shape, after a name from DRAWS; or a constant; or None."""
    shown = [x.tolist() if isinstance(x, np.ndarray) else x for x in inputs]
    return pytest.param(op, inputs, attributes, id=f"{op}{shown}{attributes or ''}".replace("'", ""))


def each(names, *inputs, **attributes):
    return [case(op, *inputs, **attributes) for op in names.split()]


def for_cases(cases):
    return pytest.mark.parametrize(("op", "inputs", "attributes"), cases)


def build(op, inputs, attributes, sizes, dtype="float32", *, ranks=True, constants=True, draw=""):
    """The graph, whose outputs are y, y1 and so on, and feeds for the inputs that are given as shapes.

    Without `constants`, each is an input's default; but Python's floats stay, since they take the node's dtype.
    """
    g, feeds, operands, random = og.Graph(), {}, [], np.random.default_rng(0)
    for index, x in enumerate(inputs):
        name = f"x{index}"
        if isinstance(x, str):
            kind = x[: x.index("[")]
            shape = og.Graph().input(name, "float32" + x.removeprefix(kind)).shape
            drawn = DRAWS[kind or draw](random, og.dims.Binding(sizes).shape(shape))
            x = g.input(name, DTYPES.get(kind, dtype), shape if ranks else None)
            feeds[name] = np.asarray(drawn).astype(x.dtype)
        elif x is not None and not constants and (array := np.asarray(x)).dtype != float:
            x = g.input(name, array.dtype, array.shape if ranks else None, default=array)
        operands.append(x)
    results = g.apply(op, *operands, **attributes)
    g.output(**{f"y{index or ''}": y for index, y in enumerate(results if isinstance(results, tuple) else [results])})
    return g, feeds


def assert_exact_and_demands_nothing_new(g, derived, wrt):
    """Save that a plane fits the int32 workspace, which only the gradient of a global maximum has."""
    assert [derived.outputs[f"grad_{name}"].type for name in wrt] == [g[name].type for name in wrt]
    needed = {str(r.condition) for r in g.requirements}
    listed = {str(r.condition): r.why for r in derived.requirements}
    assert needed <= listed.keys()
    assert all("int32 workspace" in listed[condition] for condition in listed.keys() - needed), listed
    assert list(map(str, derived.assumptions)) == list(map(str, g.assumptions))
