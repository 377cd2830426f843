"""A package registers a device of its own."""

import types

import numpy as np
import pytest

import opgraph as og
from opgraph import ops


class Remote(np.ndarray):
    """Marks the arrays that are on the device."""


def register_toy(**members):
    @og.register_device("toy")
    class Toy(og.Device):
        xp = types.SimpleNamespace(**{**vars(np), "ndarray": Remote, "empty": Remote})
        vars().update(members)

        def upload(self, array):
            return array.copy().view(Remote)

        def download(self, array):
            return np.array(array)


def graph():
    g = og.Graph()
    g.output(y=ops.Neg()(ops.Abs()(ops.Neg()(g.input("x", "int64[N]")))))
    return g


def test_its_kernels_get_its_arrays_and_the_rest_falls_back():
    register_toy()
    seen = []
    og.register_kernel("Neg", device="toy", name="mine")(lambda xp, op, x: seen.append(type(x)) or -x)
    with pytest.raises(og.NoKernelError, match="Abs has no toy kernel"):
        og.compile(graph(), "toy")
    exe = og.compile(graph(), "toy", fallback=True)
    for length in (2, 5):
        y = exe.run({"x": np.arange(length)})["y"]
        assert type(y) is Remote and y.tolist() == [-n for n in range(length)]
    assert seen == [Remote] * 4
    assert exe.explain().count("from toy to cpu") == exe.explain().count("from cpu to toy") == 1


def test_it_may_run_the_kernels_of_another_kind():
    register_toy(kind="cpu")
    exe = og.compile(graph(), "toy")
    assert exe.run({"x": [1, -2]})["y"].tolist() == [-1, -2]
    assert exe.explain().count("array on toy") == 3


def test_a_wrong_registration_is_refused():
    register_toy()
    register_toy()  # as when a notebook's cell runs again
    complete = {"upload": None, "download": None}
    for name in ("toy", "cpu"):
        with pytest.raises(og.RegistryError, match=f"already a device '{name}'"):
            og.register_device(name)(type("Other", (og.Device,), complete))
    with pytest.raises(og.RegistryError, match="must define download and upload"):
        og.register_device("half")(type("Half", (og.Device,), {}))
    with pytest.raises(og.RegistryError, match=r"subclass of og\.Device"):
        og.register_device("none")(object)
    with pytest.raises(og.RegistryError, match="did you mean 'toy'"):
        og.register_kernel("Neg", device="tyo")
