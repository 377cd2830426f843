"""int4 and uint4: in files, and on a device that has no such arrays."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opgraph as og
from opgraph import ops
from opgraph.backends.device import find_device
from opgraph.dtypes import INT4, NIBBLES, limits
from opgraph.testing.contenders import default_devices


def every_code(dtype, *shape):
    low, high = limits(dtype)
    return np.resize(np.arange(high, low - 1, -1), shape).astype(dtype)


def model_with(tensor):
    node = helper.make_node("Cast", ["w"], ["y"], to=onnx.TensorProto.INT8)
    return helper.make_model(helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")], [tensor]))


@pytest.mark.parametrize("dtype", NIBBLES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (4, 4), (7, 301)])
@pytest.mark.parametrize("where", ["raw", "listed", "external"])
def test_weights_are_read_and_written_as_onnx_packs_them(dtype, shape, where, tmp_path):
    w, path = every_code(dtype, *shape), tmp_path / "model.onnx"
    tensor = numpy_helper.from_array(w, "w")
    if where == "listed":
        tensor = helper.make_tensor("w", tensor.data_type, shape, w.ravel().tolist())
    onnx.save(model_with(tensor), path, save_as_external_data=where == "external", size_threshold=0)
    g = og.load(path)
    assert g["w"].dtype == dtype and og.compile(g).run({})["y"].tolist() == w.tolist()
    og.save(g, path)
    [saved] = onnx.load(path).graph.initializer
    assert saved.raw_data == numpy_helper.from_array(w).raw_data


def test_weights_that_are_not_packed_are_refused():
    tensor = onnx.TensorProto(name="w", data_type=onnx.TensorProto.INT4, dims=[5], raw_data=bytes(5))
    with pytest.raises(og.ModelError, match="needs 3 bytes, but it has 5"):
        og.load(model_with(tensor))


@pytest.mark.parametrize("device", default_devices())
@pytest.mark.parametrize("dtype", NIBBLES, ids=str)
def test_codes_are_moved_and_widened(dtype, device):
    w, g = every_code(dtype, 70, 80), og.Graph()
    rows = ops.Gather()(ops.Transpose()(g.input("w", dtype, ("R", "C"))), g.input("rows", "int64[N]"))
    g.output(rows=rows, y=ops.DequantizeLinear()(rows, 0.5, 3))
    results = og.compile(g, device).run({"w": w, "rows": np.array([79, 2])})
    assert results["rows"].dtype == dtype and results["rows"].tolist() == w.T[[79, 2]].tolist()
    np.testing.assert_array_equal(results["y"], (w.T[[79, 2]].astype("float32") - 3) / 2)


def test_a_zero_point_on_the_host_gives_its_range_to_a_call_on_the_device():
    device = find_device("gpu-emulated")
    y = ops.QuantizeLinear()(device.upload(np.array([-99, 2, 99], "float32")), 1.0, np.array(0, INT4))
    assert device.download(y).tolist() == [-8, 2, 7]


@pytest.mark.parametrize("build", [lambda x: ops.Add()(x, x), ops.ReduceMax(), ops.BitCast(to="int8")])
def test_they_have_no_arithmetic(build):
    with pytest.raises(og.InferenceError, match="not int4"):
        build(og.Graph().input("x", "int4[3]"))
