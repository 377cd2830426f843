"""Runs one of onnxruntime's operators in both runtimes."""

import numpy as np
from onnx import ValueInfoProto, helper
from scoring import plain_session

import opgraph as og

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, "float32")


def ints(*values):
    return np.array(values, "int32")


def model_of(op, inputs, outputs=1, symbolic=False, **attributes):
    """The model and its feeds. With `symbolic`, equal sizes of 5 and up have one name."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    results = [f"y{index}" for index in range(outputs)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"n{n}" if symbolic and n >= 5 else n for n in x.shape]
        )
        for name, x in feeds.items()
    ]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op, declared, [ValueInfoProto(name=name) for name in results])
    if op == "MultiHeadAttention":  # onnxruntime cannot infer the dtype of its scores
        graph.output[-1].type.tensor_type.elem_type = declared[0].type.tensor_type.elem_type
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def theirs(op, inputs, outputs=1, **attributes):
    model, feeds = model_of(op, inputs, outputs, **attributes)
    return plain_session(model).run(None, feeds)


def ours(op, inputs, outputs=1, options=(), **attributes):
    model, feeds = model_of(op, inputs, outputs, **attributes)
    return list(og.compile(og.load(model), **dict(options)).run(feeds).values())


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, 2e-5, 2e-5, strict=True)
