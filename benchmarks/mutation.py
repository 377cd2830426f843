"""How many small faults `check_op` catches, with a reference and without, beside PyTorch's `opcheck`.

    python benchmarks/mutation.py [--each 5] [--seed 0] [--only Norm Softmax] [--checks reference alone pytorch]

Each mutant has one change in an operator's rule, kernel or gradient. It counts only if it behaves otherwise than its
original, which mutants/behaviour.py decides by running both. `check_op` gets no spec, no types and no attributes.
"""

import argparse
import random
import warnings

from mutants import behaviour, planting
from mutants.subjects import SUBJECTS

import opgraph as og

CHECKS = ("reference", "alone", "pytorch")
COLUMNS = ("with a reference", "without", "opcheck", "opcheck and gradcheck")
CHANGED, PORTED, AT_KINK = "All that change behaviour", "Ported to PyTorch", "Those that only move the slope at a kink"


def fails(reference):
    try:
        og.testing.check_op(planting.NAME, reference=reference, specs=[], devices=["cpu"])
    except og.OpGraphError as error:
        return error
    return None


def catches(subject, inferer, kernel, checks):
    """For each column that applies, whether its check fails."""
    found = {}
    if "reference" in checks:
        found["with a reference"] = fails(subject.reference)
    if "alone" in checks:
        found["without"] = fails(None)
    if "pytorch" in checks:
        from mutants import in_pytorch

        if in_pytorch.ports(subject):
            found["opcheck"], found["opcheck and gradcheck"] = in_pytorch.failures(subject, inferer, kernel)
    return found


def trials(subject, each, seed, checks):
    """The labels of each mutant that behaves otherwise, and what caught it, until so many have changed behaviour."""
    with og.registry.scope():
        inferer, kernel = planting.register(subject, planting.definitions_of(subject))
        for column, alarm in catches(subject, inferer, kernel, [name for name in checks if name != "alone"]).items():
            assert not alarm, f"a false alarm for {subject.name}, in the column {column!r}: {alarm}"
        original = list(behaviour.observations(subject, inferer))
    results = []
    for mutant in planting.mutants_of(subject, random.Random(f"{subject.name} {seed}")):
        with og.registry.scope():
            inferer, kernel = planting.register(subject, mutant.definitions)
            if (verdict := behaviour.verdict(original, behaviour.observations(subject, inferer))) == "same":
                continue
            found = {column: bool(failed) for column, failed in catches(subject, inferer, kernel, checks).items()}
        if missed := [column for column in COLUMNS[:2] if found.get(column) is False]:
            print(f"{subject.name}, {mutant.part}, {mutant.text} ({verdict}) survives: {', '.join(missed)}", flush=True)
        labels = [CHANGED, f"In a {mutant.part}", "In a user's style" if subject.is_users else "Built-in"]
        results.append(([*labels, *[PORTED] * ("opcheck" in found)] if verdict == "changed" else [AT_KINK], found))
        if sum(CHANGED in labels for labels, _ in results) == each:
            break
    return results


def print_table(results):
    print("\n| Mutants | Count | " + " | ".join(COLUMNS) + " |\n" + "| --- " * (2 + len(COLUMNS)) + "|")
    for label in sorted({label for labels, _ in results for label in labels}):
        rows = [found for labels, found in results if label in labels]
        scores = [[found[column] for found in rows if column in found] for column in COLUMNS]
        cells = [f"{sum(score)} ({sum(score) / len(rows):.1%})" if len(score) == len(rows) else "" for score in scores]
        print(f"| {label} | {len(rows)} | " + " | ".join(cells) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--each", type=int, default=5, help="mutants that change behaviour, for each operator")
    parser.add_argument("--seed", type=int, default=0, help="picks the mutants")
    parser.add_argument("--only", nargs="+", metavar="OP", choices=[subject.name for subject in SUBJECTS])
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # NumPy's, about what the mutants compute
    subjects = [subject for subject in SUBJECTS if not arguments.only or subject.name in arguments.only]
    print_table([x for subject in subjects for x in trials(subject, arguments.each, arguments.seed, arguments.checks)])


if __name__ == "__main__":
    main()
