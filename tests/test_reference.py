"""`opgraph ops`, and the reference page that it writes."""

import subprocess
import sys
from pathlib import Path
from typing import Literal

import attrs
import pytest

import opgraph as og
from opgraph.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


def test_the_committed_page_is_current():
    # In a process of its own, since other tests register operators.
    page = subprocess.check_output([sys.executable, "-m", "opgraph", "ops", "--markdown"], text=True)
    assert page == PAGE.read_text(), "run: opgraph ops --markdown > docs/reference.md"
    assert all(f"- **`{name}(" in page for name in dir(og.ops) if og.registry.find(name))


@pytest.fixture
def ops_command(registry_scope, capsys):
    @og.register_op("Plain")
    class Plain(og.Primitive):
        """<b> a*b*c, `x*y` and __init__.

        More.
        """

        mode: Literal["up", "down"] = "up"
        sizes: tuple[int, ...] = attrs.field(factory=tuple)
        axis: int
        dtypes = {"x": og.dtypes.FLOATS, "bias": "x", "index": ["int64"]}

        def infer_shape(self, ctx, x, index, bias=None):
            return x.shape

    @og.register_kernel("Plain", dtypes=["float32"], name="quick")
    def plain(xp, op, x, index, bias):
        return x

    @og.register_op("Twice")
    class Twice(og.Primitive):
        def expand(self, g, x):
            return x + x

    @og.register_op("Ruled")
    class Ruled(Twice):
        def grad(self, g, dy, y, x):
            return dy + dy

    def call(*arguments):
        assert main(["ops", *arguments]) == 0
        return capsys.readouterr().out

    return call


def test_a_users_operator_gets_an_entry(ops_command):
    entry = [
        "- **`Plain(axis, mode='up', sizes=...)(x, index, bias=None)`**\\",
        r"  \<b> a\*b\*c, `x*y` and \_\_init\_\_. More." + "\\",
        "  *Inputs:* `x, bias` floats; `index` int64. *Choices:* `mode` up, down."
        " *Kernels:* cpu quick (float32). *Gradient:* no",
    ]
    assert ops_command("Plain", "--markdown").splitlines()[-3:] == entry
    assert "\n".join(entry) in ops_command("--markdown").rpartition("\n## ")[2]


def test_gradients_are_shown(ops_command):
    table = {line.split()[0]: line.split()[-1] for line in ops_command().splitlines()}
    assert [table[name] for name in ("operator", "Plain", "Twice", "Ruled")] == ["gradient", "no", "formula", "yes"]
    assert [ops_command(name).splitlines()[-1] for name in ("Plain", "Twice", "Ruled")] == [
        "Gradient: none",
        "Gradient: that of its expansion",
        "Gradient: its own rule",
    ]
