"""Small graphs that NVIDIA's libraries take, and their comparison with the CPU's plain kernels in float64."""

import attrs
import numpy as np

import opgraph as og
from opgraph import ops

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


@attrs.frozen
class Case:
    """`build` takes the inputs, and then the constants. Each of those is given as a shape, or as an array."""

    build: object
    inputs: tuple
    constants: tuple = ()

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        drawn = [rng.standard_normal(x) if isinstance(x, tuple) else x for x in (*self.inputs, *self.constants)]
        return [x if x.dtype == bool else x.astype(dtype) for x in drawn]

    def compile(self, arrays, device, **options):
        g, count = og.Graph(), len(self.inputs)
        inputs = [g.input(f"x{number}", x.dtype, x.shape) for number, x in enumerate(arrays[:count])]
        g.output(y=self.build(*inputs, *map(g.constant, arrays[count:])))
        return og.compile(g, device=device, **options)

    def run(self, device, dtype="float32", runs=1, **options):
        """Check the result of each run, and return what `explain` says."""
        arrays, count = self.arrays(dtype), len(self.inputs)
        exe = self.compile(arrays, device.name, **options)
        for _ in range(runs):
            wide = [x if x.dtype == bool else x.astype("float64") for x in arrays]
            with np.errstate(all="ignore"):
                [wanted] = self.compile(wide, "cpu", tuned=False).call(wide[:count])
            [got] = exe.call(arrays[:count])
            size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            assert got.dtype == dtype
            np.testing.assert_allclose(got.astype("float64"), wanted, rtol=0, atol=TOLERANCES[dtype] * size)
            arrays[0] = np.roll(arrays[0], 1)
        return exe.explain()


def kernels(explained):
    """Return the name of each node's kernel."""
    lines = [line for line in explained.splitlines() if " on gpu" in line and not line.startswith(" ")]
    return [line.partition(" on gpu")[0].split()[-1] for line in lines]


def spelled_attention(q, k, v, mask=None, guard=False):
    """As PyTorch exports it, on [batch, position, head, feature]."""
    heads_first = ops.Transpose(perm=(0, 2, 1, 3))
    scores = heads_first(q) @ ops.Transpose(perm=(0, 2, 3, 1))(k) * 0.25
    weights = ops.Softmax()(scores if mask is None else scores + mask)
    return heads_first((ops.Where()(ops.IsNaN()(weights), 0.0, weights) if guard else weights) @ heads_first(v))


LAYER = Case(lambda x, r, w, b: ops.Relu()(x @ w + b + r), [(2, 3, 300), (2, 3, 6)], [(300, 6), (6,)])
BLOCK = Case(
    lambda x, r, w, b: ops.Relu()(ops.Conv(pads=[1] * 4)(x, w, b) + ops.Conv()(r, w[:, :, :1, :1])),
    [(2, 8, 17, 16), (2, 8, 17, 16)],
    [(16, 8, 3, 3), (16,)],
)
PLAIN_CONV = Case(ops.Conv(strides=[2, 1], pads=[1, 0, 1, 0]), [(2, 3, 7, 6), (4, 3, 3, 2)])
MASKED = Case(spelled_attention, [(2, 19, 3, 16), (2, 37, 3, 16), (2, 37, 3, 8), (2, 1, 19, 37)])
