"""Run the cases of spec files."""

from __future__ import annotations

import argparse
from pathlib import Path

from opgraph.cli.importing import import_hint
from opgraph.errors import SpecError, printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a spec, or a folder of them")
    parser.add_argument("--device", action="append", help="run only this device's kernels; may be repeated")
    parser.add_argument("-v", "--verbose", action="store_true", help="name the cases that pass too")


def run(arguments: argparse.Namespace) -> int:
    from opgraph.testing.spec_file import read_spec
    from opgraph.testing.spec_finding import spec_files
    from opgraph.testing.spec_runner import run_and_list_gaps

    passed, failures = 0, []
    gaps: list[str] = []

    def report(error: SpecError) -> None:
        failures.append(error)
        print(printable(f"FAIL {error}{import_hint(error, arguments.modules)}"))

    for path in [file for given in arguments.paths for file in spec_files(given)]:
        try:
            cases = read_spec(path)
        except SpecError as error:
            report(error)
            continue
        for case in cases:
            try:
                gaps += run_and_list_gaps(case, arguments.device)
            except SpecError as error:
                report(error)
            else:
                passed += 1
                if arguments.verbose:
                    print(printable(f"ok   {case.op}: {case.name}"))
    for gap in dict.fromkeys(gaps):
        print(printable(f"not run: {gap}"))
    print(f"{passed} passed, {len(failures)} failed")
    return 1 if failures else 0
