"""Runs one node in opgraph and in onnxruntime."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper

import opgraph as og
from opgraph.testing.contenders import default_devices

ort = pytest.importorskip("onnxruntime")


def model_of(op, inputs, attributes, fed=(0,), outputs=1, domain="com.microsoft"):
    """Return the model and its feeds. The inputs at the places in `fed` are fed, and the others are weights."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {names[index]: np.asarray(inputs[index]) for index in fed if names[index]}
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, inputs) if name and name not in feeds],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def session_of(model):
    """Unoptimised, and with sums of 8-bit products that do not saturate."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def assert_matches(op, *inputs, fed=(0,), outputs=1, tolerance=1e-5, **attributes):
    """Floats agree to `tolerance` times the largest. A few codes may differ by 1, since ties round by the last bit."""
    model, feeds = model_of(op, inputs, attributes, fed, outputs)
    expected, g = session_of(model).run(None, feeds), og.load(model)
    assert [(y.dtype, y.shape) for y in g.outputs.values()] == [(y.dtype, y.shape) for y in expected]
    for device in default_devices():
        for ours, theirs in zip(og.compile(g, device, tuned=False).run(feeds).values(), expected):
            gap = np.abs(ours.astype(float) - theirs.astype(float))
            if ours.dtype in og.dtypes.FLOATS:
                assert gap.max() <= tolerance * np.abs(theirs).max()
            else:
                assert gap.max() <= 1 and gap.mean() <= max(tolerance, 0.02)
