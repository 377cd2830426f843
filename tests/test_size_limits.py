"""Small graphs that would need huge formulas: they build quickly, and every size that they do state is true."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from long_graphs import BUILDERS

import opgraph as og
from opgraph import dims, ops
from opgraph.dims import Binding, Facts, limits, parse_size, symbol
from opgraph.dims.printer import format_size
from opgraph.errors import TooLongError

CAPPED = """
import resource, sys
import numpy, opgraph
from long_graphs import BUILDERS

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]), int(sys.argv[1])))
"""


def run_capped(code, seconds):
    """In a process that may use 1 GB, and several times the CPU time that it needs. These once took hours."""
    command = [sys.executable, "-u", "-c", CAPPED + code, str(seconds)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-200:] + done.stderr[-2000:]
    return done.stdout


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sets limits as Linux does")


@on_linux
@pytest.mark.parametrize("rounds", [12, pytest.param(120, marks=pytest.mark.slow)])
def test_long_graphs_build_under_a_cap(rounds):
    code = f"for name, build in BUILDERS.items(): print(name); str(build(opgraph.Graph(), {rounds}).type)"
    assert run_capped(code, 30 + rounds // 2).split() == list(BUILDERS)


@on_linux
def test_huge_attributes_are_not_looped_over():
    code = """
g, big = opgraph.Graph(), 10**9
x, cell = g.input("x", "float32[1, 1, N]"), numpy.ones((1, 1, 1), "float32")
print(g.apply("AveragePool", cell, kernel_shape=[big], pads=[big - 1, 0], count_include_pad=True).type)
try:
    g.apply("MaxPoolND", x, kernel_shape=[3], dilations=[big], pads=[big, big])
except opgraph.InferenceError as error:
    print(error)
"""
    pooled, refusal, *_ = run_capped(code, 20).splitlines()
    assert pooled == "float32[1, 1, 1]"
    assert "more than 4096 dilated windows start in the padding of axis 2 of x" in refusal


def calls(action):
    """How many Python functions it calls: a measure of work that no other process disturbs."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rounds"), [("slices", 40), ("chain_of_equal_sizes", 30), ("one_wide_concat", 100)])
def test_work_grows_in_line_with_the_graph(name, rounds):
    short, long = (calls(lambda n=n: BUILDERS[name](og.Graph(), n)) for n in (rounds, 3 * rounds))
    assert long < 4.5 * short


def sliced(n, rounds):
    y = x = np.zeros(n)
    for _ in range(rounds):
        y = np.concatenate([y[1:-1], x])[0:1000:2]
    return len(y)


@pytest.mark.parametrize("rounds", [4, 20])
def test_a_size_nested_too_deeply_becomes_an_unknown_and_runs_right(rounds):
    g = og.Graph()
    g.output(y=BUILDERS["slices"](g, rounds))
    [size] = g["y"].shape
    assert size.depth <= limits.MAX_DEPTH and (size.symbols == {"N"}) == (rounds == 4)
    executable = og.compile(g, tuned=False)
    for n in (0, 3, 37, 700):
        assert executable.run({"x": np.zeros(n, "float32")})["y"].shape == (sliced(n, rounds),)
        assert rounds == 20 or Binding({"N": n}).size(size) == sliced(n, rounds)


def test_a_squared_size_is_computed_by_the_run():
    g = og.Graph()
    g.output(y=BUILDERS["squared_size"](g, 40))
    executable = og.compile(g, tuned=False)
    for n in (0, 1, 3):
        assert executable.run({"x": np.zeros(n, "float32")})["y"].item() % 2**64 == pow(n, 2**40, 2**64)


def test_a_rule_whose_working_is_too_long_is_put_off_until_the_run():
    g = og.Graph()
    padded = ops.Pad()(g.input("x", "float32", [None] * 14), [1] * 14 + [0] * 14)  # a product of 2**14 terms
    g.output(y=ops.Flatten(axis=0)(padded))
    assert g["y"].shape is None
    feed = np.zeros((2,) + (1,) * 13, "float32")
    assert og.compile(g, tuned=False).run({"x": feed})["y"].shape == (1, 3 * 2**13)


def test_many_broadcast_sizes_are_still_checked():
    g = og.Graph()
    g.output(y=BUILDERS["broadcasts"](g, 20))
    executable, feeds = og.compile(g, tuned=False), {name: np.ones(1, "float32") for name in g.inputs}
    assert executable.run(feeds | {"x7": np.ones(3, "float32")})["y"].tolist() == [21] * 3
    with pytest.raises(og.RequirementError, match="must broadcast"):
        executable.run(feeds | {"x7": np.ones(3, "float32"), "x20": np.ones(2, "float32")})


def test_a_static_size_past_int64_is_refused():
    g = og.Graph()
    x = g.input("x", "float32", (2**62, 2**62))
    assert ops.Size()(x).tensor.data is None
    with pytest.raises(og.InferenceError, match="int64 cannot hold"):
        ops.Flatten(axis=0)(x)


def test_an_empty_tensor_may_have_a_huge_size():
    g = og.Graph()
    assert ops.Expand()(g.constant(np.zeros(0, "float32")), [2**62, 0]).shape == (2**62, 0)


def test_nested_broadcasts_stay_short_when_spelled_out():
    g = og.Graph()
    BUILDERS["nested_broadcasts"](g, 16)
    assert max(len(format_size(size, arithmetic=True)) for node in g.nodes for size in node.outputs[0].shape) < 4000


def test_arithmetic_past_the_limits_is_refused():
    with pytest.raises(TooLongError, match="terms"):
        dims.product(symbol(f"n{index}") + 1 for index in range(40))
    with pytest.raises(TooLongError, match="nested"):
        size = symbol("N")
        for _ in range(100):
            size = size // symbol("M") + 1
    with pytest.raises(og.GraphError, match="nested too deeply"):
        parse_size("(" * 30 + "N" + "//M + 1)" * 30)


@pytest.mark.parametrize("text", ["000", "min(N, 1,000)", "010"])
def test_a_number_with_a_leading_zero_is_refused(text):
    with pytest.raises(og.GraphError, match="without separators"):
        parse_size(text)


def test_a_copy_of_the_facts_learns_apart():
    n, m, k = map(symbol, "NMK")
    facts = Facts()
    facts.add(n <= m)
    other = facts.copy()
    other.add((m <= k) & (k <= 4))
    assert other.proves(n <= 4) and other.proves(n <= k)
    assert not facts.proves(n <= 4) and not facts.proves(n <= k) and not facts.proves(k <= 4)
