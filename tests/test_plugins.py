"""Packages of operators, found through their entry points."""

import ast
import concurrent.futures
import importlib
import os
import pathlib
import pickle
import re
import shutil
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import opgraph as og
from opgraph import registry
from opgraph.backends import gpu
from opgraph.cli import main
from opgraph.plugins import Plugins
from opgraph.testing.contenders import default_devices

EXAMPLE = pathlib.Path(__file__).parents[1] / "examples" / "opgraph-sparsemax"
X = np.array([1.0, -2.0])


def op(name, formula="x + x"):
    return f"""
@og.register_op("{name}")
class {name}(og.Primitive):
    def expand(self, g, x):
        return {formula}
"""


NEG = 'og.register_kernel("Neg", name="theirs")(lambda xp, op, x: 10 - x)\n'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a distribution out as pip would, for a registry that has not looked for any yet."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("OPGRAPH_NO_PLUGINS", raising=False)

    def install(name, target, **modules):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[opgraph.ops]\n{name} = {target}\n" if target else "[opgraph.ops]\n?")
        (tmp_path / name).mkdir()
        for module, text in {"__init__": "", **modules}.items():
            (tmp_path / name / f"{module}.py").write_text(f"import opgraph as og\n{textwrap.dedent(text)}")
        importlib.invalidate_caches()
        monkeypatch.setattr(registry, "plugins", Plugins(registry._drop_half_imported))
        registry.plugins.enable()

    yield install
    for name in [name for name in sys.modules if name.startswith("plug_")]:
        del sys.modules[name]


def run(name):
    g = og.Graph()
    g.output(y=g.apply(name, g.input("x", "float64[N]")))
    return og.compile(g).run({"x": X})["y"].tolist()


def test_an_operator_is_found_by_name(install):
    install("plug_a", "plug_a", __init__=op("Twice"))
    assert "plug_a" not in sys.modules
    assert run("Twice") == [2, -4]


def test_it_is_listed_and_the_command_has_it(install, capsys):
    install("plug_a", "plug_a.ops:Twice", ops=op("Twice"))
    assert main(["ops", "Twice"]) == 0 and "Twice()(x)" in capsys.readouterr().out
    assert "Twice" in og.registry.names()


@pytest.mark.parametrize("form", ["onnx", "pickle"])
def test_a_saved_graph_finds_it(install, tmp_path, form):
    with og.registry.scope():
        install("plug_a", "plug_a", __init__=op("Twice"))
        g = og.Graph()
        g.output(y=g.apply("Twice", g.input("x", "float64[N]")))
        og.save(g, tmp_path / "twice.onnx")
        data = pickle.dumps(g)
    del sys.modules["plug_a"]
    install("plug_b", "plug_b")
    [node] = (og.load(tmp_path / "twice.onnx") if form == "onnx" else pickle.loads(data)).draft.nodes
    assert type(node.op) is sys.modules["plug_a"].Twice


def test_its_kernel_for_a_built_in_is_there_in_time(install):
    install("plug_a", "plug_a", __init__=NEG)
    assert og.ops.Neg()(X).tolist() == [9, 12]


def test_the_users_own_kernel_is_newer(install):
    install("plug_a", "plug_a", __init__=NEG)
    og.register_kernel("Neg", name="mine")(lambda xp, op, x: 20 - x)
    assert run("Neg") == [19, 22]


def test_a_function_is_called_once(install):
    code = f"calls = []\ndef register():\n    calls.append(1)\n    {NEG}"
    install("plug_a", "plug_a:register", __init__=code)
    assert run("Neg") == run("Neg") == [9, 12]
    assert sys.modules["plug_a"].calls == [1]


def test_a_scope_does_not_forget_it(install):
    install("plug_a", "plug_a", __init__=op("Twice"))
    with og.registry.scope():
        importlib.import_module("plug_a")
    assert run("Twice") == [2, -4]


@pytest.mark.parametrize("first", ["plug_a", "plug_a.base", "plug_a.ops", "plug_b", "plug_shared"])
def test_the_user_may_import_any_part_first(install, tmp_path, caplog, first):
    (tmp_path / "plug_shared.py").write_text(f"import opgraph as og\n{op('Shared')}\nLAST = 1")
    base, ops = op("Base") + "LAST = 1", "from plug_a.base import LAST\nfrom plug_shared import LAST\n" + op("Twice")
    install("plug_a", "plug_a.ops", base=base, ops=ops)
    install("plug_b", "plug_b", __init__=op("Other") + 'og.register_kernel("Twice")(lambda xp, op, x: x * 3)')
    importlib.import_module(first)
    assert {"Base", "Other", "Shared", "Twice"} <= set(og.registry.names())
    assert run("Twice") == [3, -6] and not caplog.messages


def test_one_may_need_a_later_one_by_name(install):
    install("plug_a", "plug_a", __init__='og.register_kernel("Twice")(lambda xp, op, x: x * 3)')
    install("plug_b", "plug_b", __init__=op("Twice"))
    assert run("Twice") == [3, -6]


def test_every_thread_waits_for_the_whole_of_it(install):
    slow = op("Twice") + "import time\ntime.sleep(0.1)\n" + 'og.register_kernel("Twice")(lambda xp, op, x: x * 3)'
    install("plug_a", "plug_a.ops", __init__="from plug_a import ops", ops=slow)
    start = threading.Barrier(6)

    def work(number):
        start.wait()
        if number % 3 == 0:
            importlib.import_module("plug_a")
        return run("Twice")

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6), timeout=60)) == [[3, -6]] * 6


@pytest.mark.parametrize(
    ("target", "ending", "words"),
    [
        ("plug_a", "import absent_library", "ModuleNotFoundError.*absent_library"),
        ("plug_a", "raise SystemExit(3)", "SystemExit"),
        ("plug_a", "def (", "SyntaxError"),
        ("plug_a", op("Relu"), "registered already"),
        ("not a module!", "", ""),
        (None, "", ""),
    ],
    ids=["import", "exit", "syntax", "clash", "bad target", "bad list"],
)
def test_a_broken_one_is_reported_once_and_leaves_nothing(install, caplog, target, ending, words):
    install("plug_a", target, __init__=op("Half") + NEG + ending)
    install("plug_b", "plug_b", __init__=op("Twice"))
    assert run("Twice") == [2, -4] and run("Neg") == [-1, 2]
    with pytest.raises(og.RegistryError, match=f"unknown operator 'Half'.*\n.*plug_a.*{words}"):
        run("Half")
    [message] = caplog.messages
    assert re.search(f"plug_a failed to load.*{words}", message)


def test_they_can_be_turned_off(install, monkeypatch):
    monkeypatch.setenv("OPGRAPH_NO_PLUGINS", "1")
    install("plug_a", "plug_a", __init__=op("Twice"))
    assert "Twice" not in og.registry.names()


def test_importing_opgraph_loads_none(install, tmp_path):
    install("plug_a", "plug_a", __init__=op("Twice"))
    code = "import sys, opgraph as og; print('plug_a' in sys.modules, 'Twice' in og.registry.names())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split() == ["False", "True"]


def test_the_example_uses_only_public_names():
    used = set()
    for path in EXAMPLE.glob("opgraph_sparsemax/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                used.update(f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") and node.attr not in ("draft", "tensor")
                used.add(re.sub(r"^og\.", "opgraph.", ast.unparse(node)))
    public = {"opgraph": og.__all__, "opgraph.backends.gpu": gpu.__all__, "opgraph.dtypes": vars(og.dtypes)}
    ours = [name.rpartition(".") for name in used if name.startswith("opgraph.")]
    assert len(ours) >= 6
    for module, _, name in ours:
        assert name in public.get(module, ()), (module, name)


USE_BY_NAME = """
import sys, numpy as np, opgraph as og
assert "opgraph_sparsemax" not in sys.modules
g = og.Graph()
g.output(p=g.apply("Sparsemax", g.input("x", "float64[N, C]")))
assert "numba" not in sys.modules

x = np.random.default_rng(0).normal(size=(60, 70)) * np.geomspace(0.01, 10, 60)[:, None]
low, high = x.min(axis=1, keepdims=True) - 1, x.max(axis=1, keepdims=True)
for _ in range(80):  # bisect for the threshold
    middle = (low + high) / 2
    above = np.maximum(x - middle, 0).sum(axis=1, keepdims=True) > 1
    low, high = np.where(above, middle, low), np.where(above, high, middle)
for device in sys.argv[1:]:
    for tuned, kernel in ((False, "array"), (True, "numba" if device == "cpu" else "cuda")):
        executable = og.compile(g, device, tuned=tuned)
        np.testing.assert_allclose(executable.run({"x": x})["p"], np.maximum(x - low, 0), atol=1e-12)
        assert f"{kernel} on " in executable.explain()
og.save(g, "sparsemax.onnx")
"""


@pytest.mark.slow
def test_the_example_works_once_it_is_installed(tmp_path):
    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "OPGRAPH_NO_PLUGINS": ""}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", source)
    python("-c", USE_BY_NAME, *default_devices())
    assert "float64[N, C]" in python("-m", "opgraph", "infer", "sparsemax.onnx")
    assert "10 passed, 0 failed" in python("-m", "opgraph", "spec", "site/opgraph_sparsemax/specs")
    report = python("-m", "opgraph", "check", "opgraph_sparsemax", "--examples", "30", "--verbose")
    assert "1 passed, 0 failed" in report and "numba on cpu" in report and re.search("gradient +for x", report)
    if importlib.util.find_spec("cupy"):
        python("-c", "from opgraph_sparsemax.kernels import on_gpu; assert len(on_gpu.check()) == 8")
