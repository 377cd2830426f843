"""Shape inference, from a parsed ModelProto to an annotated one, beside two other symbolic tools.

    python benchmarks/inference.py [--rounds N] [NAME ...]

The models are those of tests/data/models, and MiniLM from Hugging Face. Each tool's answer is first scored against
real runs. A tool that crashes on a model is left out of that row; one that is inexact or wrong is still timed.
"""

import argparse
import json
import logging
import sys
from functools import partial
from pathlib import Path

import onnx
import onnx_ir
from huggingface_hub import hf_hub_download
from onnx_shape_inference import infer_symbolic_shapes
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from timing import geometric_mean, processor, race

import opgraph as og

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS / "onnx"))
from scoring import ground_truth, judge, strip_shapes, summarize  # noqa: E402

MINILM_SPEC = {"bindings": [{"batch_size": 2, "sequence_length": 7}, {"batch_size": 3, "sequence_length": 20}]}
TOOLS = {
    "opgraph": og.onnx.annotate,
    "onnxruntime": partial(SymbolicShapeInference.infer_shapes, auto_merge=True),
    "onnx-shape-inference": lambda model: onnx_ir.to_proto(infer_symbolic_shapes(onnx_ir.from_proto(model))),
}


def load(name):
    if name == "minilm":
        return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), MINILM_SPEC
    path = TESTS / "data/models" / name
    return onnx.load(path.with_suffix(".onnx")), json.loads(path.with_suffix(".json").read_text())


def score(model, spec):
    """The counts of each tool that gives an answer."""
    truth, scores = ground_truth(model, spec), {}
    for name, tool in TOOLS.items():
        try:
            annotated = tool(model)
        except Exception:
            if name == "opgraph":
                raise
        else:
            scores[name] = summarize(judge(annotated, truth, spec["bindings"]), truth)
    if scores["opgraph"]["wrong"]:
        sys.exit(f"opgraph states a false shape: {scores['opgraph']}")
    return scores


def cell(seconds, counts):
    return f"{seconds * 1e3:.1f} ms, {counts['exact']} exact" + f", {counts['wrong']} wrong" * bool(counts["wrong"])


def main():
    everything = [*sorted(path.stem for path in TESTS.glob("data/models/*.onnx")), "minilm"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=everything, metavar="NAME", help=", ".join(everything))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the other tools log each size that they lose

    print(f"{processor()}; medians of {arguments.rounds} rounds\n")
    print(f"| model | tensors | {' | '.join(TOOLS)} | speed-up over the faster |\n{'| --- ' * (len(TOOLS) + 3)}|")
    totals = []
    for name in arguments.names:
        original, spec = load(name)
        model = strip_shapes(original)
        scores = score(model, spec)
        times = race({tool: partial(TOOLS[tool], model) for tool in scores}, arguments.rounds)
        cells = [cell(times[tool], scores[tool]) if tool in scores else "crashes" for tool in TOOLS]
        ours, ratio = times.pop("opgraph"), ""
        if times:
            totals.append((ours, min(times.values())))
            ratio = f"{min(times.values()) / ours:.1f}x"
        print(f"| {name} | {scores['opgraph']['tensors']} | {' | '.join(cells)} | {ratio} |", flush=True)
    if totals:
        ours, theirs = map(sum, zip(*totals))
        mean = geometric_mean([peer / own for own, peer in totals])
        print(f"\nSpeed-up: {mean:.1f}x as a geometric mean, {theirs / ours:.1f}x in total time")


if __name__ == "__main__":
    main()
