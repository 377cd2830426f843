"""The mutation benchmark runs, and tells a fault from a change that makes no difference."""

import random
from pathlib import Path

import pytest

import opgraph as og

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_it_judges_mutants_by_running_them():
    from mutants import behaviour, planting, subjects

    [subject] = [subject for subject in subjects.SUBJECTS if subject.name == "CappedRelu"]
    mutants = {mutant.text.split(": ")[1]: mutant for mutant in planting.mutants_of(subject, random.Random(0))}

    def observed(definitions):
        with og.registry.scope():
            return list(behaviour.observations(subject, planting.register(subject, definitions)[0]))

    original = observed(planting.definitions_of(subject))
    assert behaviour.verdict(original, original) == "same"
    assert behaviour.verdict(original, observed(mutants["x > 0 -> x >= 0"].definitions)) == "slope at a kink"
    assert behaviour.verdict(original, observed(mutants["xp.minimum -> xp.maximum"].definitions)) == "changed"


def test_each_operator_can_be_registered_and_has_mutants():
    from mutants import planting, subjects

    assert len(subjects.SUBJECTS) >= 30
    for subject in subjects.SUBJECTS:
        with og.registry.scope():
            planting.register(subject, next(planting.mutants_of(subject, random.Random(0))).definitions)
