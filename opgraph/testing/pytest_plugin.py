"""Collects specs as pytest items, one for each case. Installing opgraph turns it on."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from opgraph import registry
from opgraph.errors import SpecError
from opgraph.testing.spec_file import Case, read_spec
from opgraph.testing.spec_finding import is_spec
from opgraph.testing.spec_runner import run_and_list_gaps


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() == ".toml" and is_spec(file_path):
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
        for gap in run_and_list_gaps(self.case):
            warnings.warn(f"not run: {gap}", stacklevel=1)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        plain = isinstance(excinfo.value, SpecError) and excinfo.value.__cause__ is None
        return str(excinfo.value) if plain else super().repr_failure(excinfo, style="short")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.case.op}: {self.name}"
