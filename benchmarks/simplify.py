"""How many nodes `og.simplify` and onnxslim leave of the exported models, with fixed and with symbolic input sizes.

A count is marked if onnxruntime gives other results than for the original. Needs `pip install onnxslim`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxslim

import opgraph as og

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS / "onnx"))
from scoring import make_inputs, plain_session  # noqa: E402


def with_sizes_of(model, feeds):
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    for info in fixed.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, feeds[info.name].shape):
            dim.dim_value = size
    return fixed


def simplified(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        og.save(og.simplify(og.load(path)), path)
        return onnx.load(path)


def nodes_left(simplify, model, feeds):
    """Their number, and whether the results are still the same."""
    given = onnx.ModelProto()
    given.CopyFrom(model)
    result = simplify(given)
    pairs = zip(plain_session(result).run(None, feeds), plain_session(model).run(None, feeds), strict=True)
    return len(result.graph.node), all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


def main():
    print("| Model | Nodes | Fixed: opgraph | onnxslim | Symbolic: opgraph | onnxslim |\n" + "| --- " * 6 + "|")
    totals = np.zeros(5, int)
    for path in sorted(TESTS.glob("data/models/*.onnx")):
        model, spec = onnx.load(path), json.loads(path.with_suffix(".json").read_text())
        feeds = make_inputs(model, spec, spec["bindings"][0])
        versions = with_sizes_of(model, feeds), model
        left = [nodes_left(simplify, each, feeds) for each in versions for simplify in (simplified, onnxslim.slim)]
        totals += [len(model.graph.node), *(count for count, _ in left)]
        cells = (f"{count}" + " (other results)" * (not agrees) for count, agrees in left)
        print("", path.stem, len(model.graph.node), *cells, "", sep=" | ", flush=True)
    print("", "In all", *totals, "", sep=" | ")


if __name__ == "__main__":
    main()
