"""Collects specs as pytest items, one for each case. Installing opgraph turns it on."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from opgraph import registry
from opgraph.errors import SpecError
from opgraph.testing.spec_file import Case, read_spec
from opgraph.testing.spec_runner import run_case

_LOOKS_LIKE_A_SPEC = re.compile(rb"^(\xef\xbb\xbf)?\s*op\s*=", re.MULTILINE)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    """A TOML file is a spec if it names an op, or if it has cases and lies in a folder called `specs`."""
    if file_path.suffix.lower() != ".toml":
        return None
    text = file_path.read_bytes().replace(b"\0", b"").lstrip(b"\xff\xfe")
    names_op, has_cases = _LOOKS_LIKE_A_SPEC.search(text), b"[case" in text
    if (names_op or has_cases) if file_path.parent.name == "specs" else (names_op and has_cases):
        return SpecFile.from_parent(parent, path=file_path)
    return None


@pytest.fixture
def registry_scope() -> Iterator[None]:
    """Forgets the operators and kernels that the test registers."""
    with registry.scope():
        yield


class SpecFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            cases = read_spec(self.path)
        except SpecError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            yield SpecItem.from_parent(self, name=case.name, case=case)


class SpecItem(pytest.Item):
    def __init__(self, *, case: Case, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.case = case

    def runtest(self) -> None:
        for (device, name), why in run_case(self.case).items():
            warnings.warn(f"the kernel {name!r} of {self.case.op} was not run on {device}: {why}", stacklevel=1)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        plain = isinstance(excinfo.value, SpecError) and excinfo.value.__cause__ is None
        return str(excinfo.value) if plain else super().repr_failure(excinfo, style="short")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.case.op}: {self.name}"
