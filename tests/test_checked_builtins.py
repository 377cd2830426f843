"""Every built-in passes the check that a user's operator gets."""

import pytest
from built_in import BUILTINS, spec_of

import opgraph as og
from opgraph.testing import check_op

pytestmark = pytest.mark.slow


def graph(function, *types):
    g = og.Graph()
    results = function(g, *(g.input(f"in{index}", type) for index, type in enumerate(types)))
    g.output(**{f"out{index}": value for index, value in enumerate(results)})
    return g


def if_():
    first = graph(lambda g, x: [x + x], "float32[N, C]")
    second = graph(lambda g, x: [-x], "float32[N, C]")
    return og.ops.If(then_branch=first, else_branch=second, captured=1), "bool[]", "float32[N, C]"


def loop():
    body = graph(lambda g, i, go, x: [go, x + x, -x], "int64[]", "bool[]", "float32[N]")
    return og.ops.Loop(body=body), "int64[] in 0..5", "bool[]", "float32[N]"


def scan():
    body = graph(lambda g, total, row: [total + row, total * row], "float32[C]", "float32[C]")
    return og.ops.Scan(body=body, num_scan_inputs=1), "float32[C]", "float32[T, C]"


# A graph is no TOML value, so these have no passing case in a spec.
TAKE_GRAPHS = {"If": if_, "Loop": loop, "Scan": scan}


@pytest.mark.parametrize("name", BUILTINS)
def test_passes(name):
    if name in TAKE_GRAPHS:
        report = check_op(*TAKE_GRAPHS[name](), examples=60)
    else:
        report = check_op(name, specs=spec_of(name), examples=60)
    assert all(report.kernels.values()), report
