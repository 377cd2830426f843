"""Runs one node that has weights in opgraph and in onnxruntime."""

import numpy as np
import one_node_models
from onnx import numpy_helper
from scoring import plain_session

import opgraph as og
from opgraph.testing.contenders import default_devices


def model_of(op, inputs, attributes, fed=(0,), outputs=1):
    """Return the model and its feeds. The inputs at the places in `fed` are fed, and the others are weights."""
    model, feeds = one_node_models.model_of(op, inputs, outputs, **attributes)
    for declared in list(model.graph.input):
        if int(declared.name.removeprefix("x")) not in fed:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(declared.name), declared.name))
            model.graph.input.remove(declared)
    return model, feeds


def assert_matches(op, *inputs, fed=(0,), outputs=1, tolerance=1e-5, **attributes):
    """Floats agree to `tolerance` times the largest. A few codes may differ by 1, since ties round by the last bit."""
    model, feeds = model_of(op, inputs, attributes, fed, outputs)
    expected, g = plain_session(model).run(None, feeds), og.load(model)
    assert [(y.dtype, y.shape) for y in g.outputs.values()] == [(y.dtype, y.shape) for y in expected]
    for device in default_devices():
        for ours, theirs in zip(og.compile(g, device, tuned=False).run(feeds).values(), expected):
            gap = np.abs(ours.astype(float) - theirs.astype(float))
            if ours.dtype in og.dtypes.FLOATS:
                assert gap.max() <= tolerance * np.abs(theirs).max()
            else:
                assert gap.max() <= 1 and gap.mean() <= max(tolerance, 0.02)
