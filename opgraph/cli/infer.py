"""Print the types of a model's tensors, and what it requires of its inputs."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import attrs

from opgraph.cli.cost import cost_as_json, cost_rows
from opgraph.cli.model import add_model_arguments, add_repeated, open_model
from opgraph.cli.outputs import protect_model
from opgraph.cli.report import Report
from opgraph.cli.text import print_error, print_sections
from opgraph.cli.verify import verify


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_repeated(parser, "--input", metavar="NAME=TYPE", help="replace an input's type, as in 'x=float32[1,3,H,W]'")
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--verify", action="store_true", help="run the model at a few sizes and check every formula")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT.onnx", help="write the model with its types filled in"
    )


def run(arguments: argparse.Namespace) -> int:
    from opgraph.onnx.annotation import fill_in_types
    from opgraph.onnx.copying import write_copy
    from opgraph.onnx.files import check_model_suffix

    model, imported = open_model(arguments, arguments.input, "read" if arguments.verify else "mapped")
    if arguments.output:
        protect_model(arguments.output, arguments, model, is_model=True)
        check_model_suffix(arguments.output)
    draft = imported.graph.draft
    report = Report(draft, {name: imported.values[name] for node in model.graph.node for name in node.output if name})
    trials = verify(draft) if arguments.verify else []
    failed = any(trial.failure for trial in trials)
    unverified = bool(trials and draft.nodes) and not any(trial.checked for trial in trials)
    if arguments.output and not failed and not unverified:  # before printing, which a closed pipe cuts short
        fill_in_types(model, imported)
        write_copy(model, arguments.model, arguments.output)

    if arguments.json:
        verified = {"verification": [attrs.asdict(trial) for trial in trials]} if trials else {}
        print(json.dumps(report.as_json(arguments.all) | {"cost": cost_as_json(imported.graph)} | verified, indent=2))
    else:
        sections = report.sections(arguments.all)
        summary = sections.pop("Summary")
        last = {"Summary": summary, "Verification": [trial.row for trial in trials]}
        print_sections({**sections, "Cost": cost_rows(imported.graph), **last})
    if failed or unverified:
        what = "verification failed" if failed else "no tensor could be verified"
        print_error(what + ", so nothing was written" * bool(arguments.output))
    return int(failed or unverified)
