"""The examples in the README and the docs run as written."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from opgraph.testing.spec_file import read_spec
from opgraph.testing.spec_runner import run_case

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    for text in blocks(page, "toml"):
        (tmp_path / "spec.toml").write_text(text)
        for case in read_spec(tmp_path / "spec.toml"):
            run_case(case)
    for target in re.findall(r"\]\((?!http)([^)#\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text())):
        assert (page.parent / target).exists(), target


def test_the_demo():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    for part in ("float32[N, 3, (H + 1)//2, (W + 1)//2]", "wins [1, 3, 171, 256]", "'pool': numba on cpu"):
        assert part in output


def first_operator():
    return blocks(ROOT / "docs" / "custom-ops.md", "python")[0]


def test_a_whole_operator_takes_at_most_30_lines():
    code = first_operator()
    assert len(code.splitlines()) <= 30 and max(map(len, code.splitlines())) <= 100 and ";" not in code
    assert not re.search(r"opgraph\.|\._", code)  # only public names
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(part in output for part in (" passed on ", " on cpu", " on gpu", "gradient   for x"))
    assert "not run" not in output


@pytest.mark.slow
def test_the_wheel_runs_the_first_examples_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    check = f"import opgraph; assert opgraph.__file__.startswith({str(tmp_path)!r})\n"
    subprocess.run([sys.executable, "-c", check + blocks(PAGES[0], "python")[0]], cwd=tmp_path / "site", check=True)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "my_op.py").write_text(check + first_operator())
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for command in (["my_op.py"], ["-m", "opgraph", "check", "-v", "my_op.py"]):
        output = subprocess.check_output([sys.executable, *command], cwd=tmp_path / "mine", env=environment, text=True)
        assert " on gpu" in output and "gradient   for x" in output

    def files(package):
        found = {path.relative_to(package) for path in package.rglob("*") if path.is_file()}
        return {path for path in found if path.suffix != ".pyc"}

    specs = {"specs" / path for path in files(ROOT / "specs")}
    assert files(tmp_path / "site" / "opgraph") == files(ROOT / "opgraph") | specs
    command = [sys.executable, "-m", "opgraph", "check", "--device", "gpu-emulated", "--op", "CumSum"]
    assert "ok   array: 1 kernel" in subprocess.check_output(command, cwd=tmp_path / "mine", env=environment, text=True)
