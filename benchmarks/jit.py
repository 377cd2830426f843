"""Functions written as NumPy, under og.jit, against NumPy itself and jax.jit.

XLA takes its threads from the cores that the process may use, as opgraph does, so the two have equally many.
Restrict both with `taskset`. NumPy's elementwise loops and reductions have one thread.
"""

import argparse
import math

import jax
import numpy as np
from timing import geometric_mean, processor, race

import opgraph as og


def softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(xp, x, scale, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale + bias


def distances(xp, a, b):
    return xp.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(-1))


def stencil(xp, u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def problems(side):
    """In each, the largest array that NumPy makes has `side**2` elements."""
    rows, points = 4 * side, side // 8
    return {
        softmax: [(rows, side // 4)],
        layer_norm: [(rows, side // 4), (side // 4,), (side // 4,)],
        distances: [(points, 64), (points, 64)],
        stencil: [(side, side)],
    }


def compare(function, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("float32") for shape in shapes]
    theirs = [jax.numpy.asarray(x) for x in arrays]
    ours, xla = og.jit(lambda *xs: function(np, *xs)), jax.jit(lambda *xs: function(jax.numpy, *xs))
    calls = {
        "og.jit": lambda: ours(*arrays),
        "NumPy": lambda: function(np, *arrays),
        "jax.jit": lambda: xla(*theirs).block_until_ready(),
    }
    for call in calls.values():
        np.testing.assert_allclose(call(), calls["NumPy"](), 1e-4, 1e-5)
    return race(calls), ours.explain(*arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=1 << 22)
    parser.add_argument("--explain", action="store_true", help="also print which kernels ran")
    arguments = parser.parse_args()
    print(processor())
    print("| Function | og.jit, ms | NumPy, ms | jax.jit, ms | x NumPy | x jax.jit |\n" + "| --- " * 6 + "|")
    ratios = []
    for function, shapes in problems(math.isqrt(arguments.elements)).items():
        times, kernels = compare(function, shapes)
        ratios.append([times[peer] / times["og.jit"] for peer in ("NumPy", "jax.jit")])
        cells = [*(f"{seconds * 1e3:.2f}" for seconds in times.values()), *(f"{ratio:.2f}" for ratio in ratios[-1])]
        print(f"| {function.__name__} | {' | '.join(cells)} |" + f"\n{kernels}" * arguments.explain)
    print("Geometric mean: {:.2f}x NumPy, {:.2f}x jax.jit".format(*map(geometric_mean, zip(*ratios))))

    x, ours, xla = np.ones(4, "float32"), og.jit(np.add), jax.jit(jax.numpy.add)
    theirs = jax.numpy.asarray(x)
    times = race({"og.jit": lambda: ours(x, x), "jax.jit": lambda: xla(theirs, theirs).block_until_ready()}, rounds=15)
    print(
        "A warm call on tiny arrays: " + ", ".join(f"{name} {seconds * 1e6:.2f} us" for name, seconds in times.items())
    )


if __name__ == "__main__":
    main()
