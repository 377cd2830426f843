"""What the tests of `save` share."""

import attrs
import numpy as np
import onnx
import pytest

import opgraph as og


def describe(value):
    """All that must survive saving, in a form that `==` compares strictly."""
    if isinstance(value, og.Graph):
        draft = value.draft
        return {
            "text": str(value),
            "values": {name: (str(x.type), describe(x.data)) for name, x in draft.tensors.items()},
            "nodes": [(node.name, describe(attrs.astuple(node.op, recurse=False))) for node in draft.nodes],
            "defaults": {name: describe(array) for name, array in draft.defaults.items()},
        }
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return tuple(map(describe, value)) if isinstance(value, tuple) else repr(value)


def run_in_onnxruntime(path, feeds):
    """The outputs in order; None if onnxruntime lacks one of the operators, or its kernel for these dtypes."""
    ort = pytest.importorskip("onnxruntime")
    model = onnx.load(path, load_external_data=False)
    defined = {function.name for function in model.functions}
    others = {node.op_type for node in model.graph.node if node.domain not in ("", "com.microsoft")}
    if model.opset_import[0].version > 28 or others - defined:
        return None
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feeds)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
