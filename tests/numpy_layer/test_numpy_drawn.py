"""Drawn expressions and index tuples: each is traced once, and must match NumPy at several sizes."""

import random
import warnings

import numpy as np
import pytest
from test_numpy_functions import Updatable, assert_same, draw

import opgraph as og

SIZES = [{"N": 4, "M": 5}, {"N": 1, "M": 3}, {"N": 0, "M": 1}, {"N": 3, "M": 0}, {"N": 2, "M": 2}]
DTYPES = ("bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64")


def check(text, types, seed):
    """Returns at how many sizes NumPy gave a result. Where NumPy refuses the dtypes, the trace must too."""
    code, rng, compared = compile(text, "drawn", "eval"), np.random.default_rng(seed), 0
    try:
        g = og.trace(lambda **values: eval(code, {"np": np, **values}), **types)
        executable, refusal = og.compile(g, tuned=False), None
    except og.OpGraphError as error:
        g, refusal = og.trace(lambda **values: values, **types), error
    for sizes in SIZES:
        feeds = {name: draw(rng, x.dtype, og.dims.Binding(sizes).shape(x.shape)) for name, x in g.inputs.items()}
        arrays = {name: x.view(Updatable) if ".at[" in text and name == "x" else x for name, x in feeds.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = eval(code, {"np": np, **arrays})
        except (ValueError, IndexError, TypeError, OverflowError):
            continue
        assert refusal is None, f"{text} on {types}"
        try:
            [got] = executable.run(feeds).values()
        except og.RequirementError as error:  # NumPy lets an empty mask stand for an axis of any size
            assert "a mask of size" in str(error) and 0 in sizes.values(), text
            continue
        assert_same(got, expected, f"{text} on {types} at {sizes}", halves="float16" in str(types))
        stated = og.dims.Binding(sizes)
        for size, real in zip(g.outputs["output"].shape, got.shape, strict=True):
            assert not stated.covers(size) or stated.size(size) == real, text
        compared += 1
    return compared


def expression(r, depth):
    if not depth:
        return r.choice("abc")
    x, y, axis = expression(r, depth - 1), expression(r, r.randrange(depth)), r.choice([0, -1, None])
    scalar = r.choice(["2", "3", "0.5", "True", "np.float32(2)", "np.int16(3)", "a.shape[0]"])
    left, right = r.choice([(x, y), (x, y), (x, scalar), (scalar, x)])
    return r.choice(
        [
            *[f"({left} {r.choice(['+', '-', '*', '/', '+', '*', '<', '>=', '==', '&', '|'])} {right})"] * 4,
            f"({r.choice('abc')} {r.choice(['//', '%'])} {r.choice([scalar, 'a', 'b'])})",
            f"np.{r.choice(['maximum', 'minimum', 'logical_or', 'fmax'])}({left}, {right})",
            f"np.{r.choice(['abs', 'negative', 'square', 'tanh', 'sign', 'isnan', 'flip', 'sort'])}({x})",
            f"np.where({y} > 0, {left}, {right})",
            f"{x}.{r.choice(['sum', 'mean', 'max', 'any', 'var'])}({axis}, keepdims=True)",
            f"{x}.cumsum(-1)",
        ]
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_drawn_expressions(seed):
    r, compared = random.Random(seed), 0
    for _ in range(60):
        types = {name: r.choice(DTYPES) + shape for name, shape in zip("abc", ("[N, M]", "[M]", "[N, 1]"))}
        compared += check(expression(r, r.randint(1, 3)), types, seed)
    assert compared > 180


def index(r):
    def bound():
        return r.choice(["", "", *map(str, range(-6, 7)), "x.shape[0] // 2", "x.shape[1] - 3", "-x.shape[0]"])

    def item():
        return r.choice(
            [
                *[f"{bound()}:{bound()}:{r.choice(['', '', '2', '-1', '-2', '-3'])}"] * 6,
                *[":", ":", "None", "...", "0", "-1", "1", "x.shape[0] - 1", "True", "np.False_"],
                *["[0, -1]", "[[0], [1]]", "np.array([1, 0], 'uint8')", "[]", "k % 2", "k.sum() % 2", "[k[0] % 2, 0]"],
                *["x[:, :, 0] > 0", "x[:, 0, 0] > 0", "k > 0", "[True, False, True]"],
            ]
        )

    return ", ".join(item() for _ in range(r.randint(1, 4)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_drawn_indices(seed):
    r, compared = random.Random(seed), 0
    for _ in range(100):
        form = r.choice(["x[{0}]", "x[{0}]", "x[{0}]", "x.at[{0}].set(7)", "x.at[{0}].add(x[{0}])"])
        compared += check(form.format(index(r)), {"x": "int32[N, M, 3]", "k": "int64[M]"}, seed)
    assert compared > 150
