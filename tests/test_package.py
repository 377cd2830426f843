"""The layers, and what importing costs."""

import ast
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from opgraph.testing.contenders import default_devices

PACKAGE = pathlib.Path(__file__).parents[1] / "opgraph"
LAYERS = """errors files dtypes dims ir plugins registry infer pickling builder numpy ops backends
passes executor editing tracing autodiff drawing onnx torch testing cli""".split()  # noqa: SIM905
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.relative_to(PACKAGE).parts[0].startswith("_")]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from ([*name.split("."), "the package"][1] for name in names if name.split(".")[0] == "opgraph")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_above(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in SOURCES:
        top = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert top in LAYERS
        if top == layer:
            assert set(imported_layers(path)) <= set(allowed), path


def test_importing_and_running_small_graphs_loads_nothing_heavy():
    code = """
import sys, numpy, opgraph
opgraph.ops.ArgMaxWithValue(axis=1)(numpy.eye(3))
opgraph.jit(abs)(numpy.eye(3))
print(sorted({"numba", "llvmlite", "onnx", "rich", "pygraphviz", "cupy", "pytest", "torch"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.skipif(not os.environ.get("OPGRAPH_NEED_EMULATOR"), reason="elsewhere, the GPU checks may be skipped")
def test_the_gpu_checks_run_in_ci():
    assert default_devices() == ["cpu", "gpu-emulated"]
    assert importlib.util.find_spec("cupy") and shutil.which("g++")
