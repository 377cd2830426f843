"""The examples in the README and the docs run as written."""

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


@pytest.mark.slow
def test_the_wheel_runs_the_first_example_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    check = f"import opgraph; assert opgraph.__file__.startswith({str(tmp_path)!r})\n"
    subprocess.run([sys.executable, "-c", check + blocks(PAGES[0], "python")[0]], cwd=tmp_path / "site", check=True)

    def files(package):
        found = {path.relative_to(package) for path in package.rglob("*") if path.is_file()}
        return {path for path in found if path.suffix != ".pyc"}

    assert files(tmp_path / "site" / "opgraph") == files(ROOT / "opgraph")
