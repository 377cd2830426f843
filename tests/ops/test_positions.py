"""The gradients that take positions from their forward operator refuse one outside the plane."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.testing.contenders import default_devices, every_kernel


@pytest.mark.parametrize("position", [-1, 6])
@pytest.mark.parametrize(
    ("op", "operand"),
    [(ops.MaxPoolGradWithArgmaxV2(kernel_size=(2, 3)), "argmax"), (ops.GlobalPoolGrad(mode="max"), "workspace")],
)
def test_every_kernel_refuses_a_position_outside_the_plane(op, operand, position):
    dy = np.ones((1, 2, 1, 1), "float32")
    feeds = {"x": np.ones((1, 2, 2, 3), "float32"), "dy": dy, "at": np.int32([position, 0]).reshape(dy.shape)}
    g = og.Graph()
    g.output(dx=op(*(g.input(name, x.dtype, x.shape) for name, x in feeds.items())))
    for device, kernel in every_kernel(op.op_name, default_devices()):
        words = "an index must be in" if kernel == "formula" else rf"{operand} must be in \[0, 5\]"
        with pytest.raises(og.OpGraphError, match=words):
            og.compile(g, device, kernels={op.op_name: kernel}).run(feeds)
