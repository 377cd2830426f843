"""Finds the cases to check an operator on: the types given, its specs, or a guess."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from opgraph import registry
from opgraph.errors import SpecError
from opgraph.testing.guessing import guessed_cases, typed_cases, with_required_attributes
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_finding import cases_in, spec_folders, unknown_ops


@attrs.frozen
class Found:
    cases: Sequence[Case]
    source: str  # words for where they came from
    specs: str  # those of the words that are about specs


def find_cases(
    op: str, types: Sequence[str], attributes: Mapping[str, Any], outputs: int | None, specs: Sequence[Path] | None
) -> Found:
    """With no `specs`, types or attributes, it looks for specs in the usual folders."""
    record = registry.lookup(op)
    cases: list[Case] = []
    sources, about_specs = [], []
    if types:
        cases += with_required_attributes(record, attributes, lambda full: typed_cases(op, types, full, outputs))
        sources.append(", ".join(type or "None" for type in types))
    if specs is not None or not (types or attributes):
        paths = spec_folders(record) if specs is None else specs
        found = cases_in(paths, op)
        if specs and not any(case.outputs for case in found):
            raise SpecError(f"{', '.join(map(str, specs))}: no case of {op} there has outputs")
        cases += found
        about_specs += [f"{count} cases of {path}" for path, count in Counter(case.path for case in found).items()]
        about_specs += [f"not {path}, whose operator {name!r} is unknown" for path, name in unknown_ops(paths).items()]
        sources += about_specs
    if not any(case.outputs for case in cases) or (attributes and not types):
        guessed = with_required_attributes(record, attributes, lambda full: guessed_cases(record, full, outputs))
        cases += guessed
        sources.append("guessed as " + "; ".join(dict.fromkeys(case.name or "none" for case in guessed)))
    return Found(cases, "; ".join(sources), "; ".join(about_specs))
