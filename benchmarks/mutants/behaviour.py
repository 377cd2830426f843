"""Decides whether a mutant behaves otherwise than its original, by running both. It shares no code with `check_op`."""

import itertools

import numpy as np

import opgraph as og

# An error counts above this share of the largest element of the original's result.
THRESHOLDS = {"float64": 1e-5, "float32": 1e-3, "float16": 3e-2, "int64": 0}
VALUES = {
    "smooth": lambda random, shape: random.normal(size=shape) * 3,
    "large": lambda random, shape: random.normal(size=shape) * 50,
    "on a grid": lambda random, shape: random.integers(-14, 15, shape) / 2 * (random.random(shape) < 0.8),
    "all zero": lambda random, shape: np.zeros(shape),
    "not finite": lambda random, shape: random.choice([np.nan, np.inf, -np.inf, *random.normal(size=9)], shape),
}
AT_KINKS = ("on a grid", "all zero")


def observations(subject, inferer):
    """Yields what can be seen of the operator, always in one order: its kind, and arrays or an error's class."""
    for setting, shapes, dtype in itertools.product(subject.settings, subject.shapes, THRESHOLDS):
        forward, backward = _compiled(inferer, setting, shapes, dtype)
        for values, draw in VALUES.items():
            random = np.random.default_rng(0)
            drawn = [draw(random, shape) if isinstance(shape, tuple) else shape for shape in shapes]
            with np.errstate(all="ignore"):
                feeds = {
                    f"x{i}": np.asarray(x).astype(dtype) for i, x in enumerate(drawn) if isinstance(shapes[i], tuple)
                }
            yield "value", dtype, _run(forward, feeds)
            if values != "not finite":
                may_hit_kink = values in AT_KINKS or dtype == "float16"  # whose values are a coarse grid
                yield "slope at a kink" if may_hit_kink else "gradient", dtype, _run(backward, feeds)
    for setting in subject.settings:
        yield "value", "int64", _on_sizes(inferer, setting)


def verdict(original, observed):
    """Whether it is the "same", or "changed", or only takes another finite "slope at a kink"."""
    answer = "same"
    for (kind, dtype, was), (_, _, now) in zip(original, observed):
        if _differ(was, now, THRESHOLDS[dtype]):
            is_finite = isinstance(now, list) and all(np.isfinite(array).all() for array in now)
            if kind != "slope at a kink" or not is_finite or isinstance(was, str):
                return "changed"
            answer = kind
    return answer


def _compiled(inferer, setting, shapes, dtype):
    """The operator and its gradient, each as an executable or as the class of the error that building it raised."""
    g = og.Graph()
    try:
        inputs = [
            g.input(f"x{i}", dtype, shape) if isinstance(shape, tuple) else shape for i, shape in enumerate(shapes)
        ]
        results = inferer(**setting)(
            *inputs, outputs=1 + inferer.optional_outputs if inferer.optional_outputs else None
        )
        g.output(**{f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])})
        forward = og.compile(g, tuned=False)
    except og.OpGraphError as error:
        return type(error).__name__, "none"
    try:
        y = g.outputs["y0"]
        weights = np.random.default_rng(1).uniform(0.5, 1.5, y.shape).astype(y.dtype)
        derived = og.grad(g, of=y * weights, wrt=list(g.inputs))
        return forward, og.compile(derived, tuned=False, outputs=[f"grad_{name}" for name in g.inputs])
    except (og.OpGraphError, TypeError):  # the latter if a size depends on data
        return forward, "none"


def _on_sizes(inferer, setting):
    """Its result for a tensor of sizes, which inference may compute in place of the kernel."""
    g = og.Graph()
    try:
        result = inferer(**setting)(og.ops.Shape()(g.input("x", "bool[A, B, C, D]")))
        g.output(y=result[0] if isinstance(result, tuple) else result)
        return _run(og.compile(g, tuned=False), {"x": np.ones((1, 4, 6, 3), bool)})
    except og.OpGraphError as error:
        return type(error).__name__


def _run(executable, feeds):
    try:
        return executable if isinstance(executable, str) else list(executable.run(feeds).values())
    except og.OpGraphError as error:
        return type(error).__name__


def _differ(was, now, threshold):
    if isinstance(was, str) or isinstance(now, str):
        return not (isinstance(was, str) and isinstance(now, str) and was == now)
    if [(x.dtype, x.shape) for x in was] != [(x.dtype, x.shape) for x in now]:
        return True
    pairs = ((old.astype(float), new.astype(float)) for old, new in zip(was, now))
    return not all(
        np.allclose(new, old, 0, threshold * np.abs(old[np.isfinite(old)]).max(initial=0), equal_nan=True)
        for old, new in pairs
    )
