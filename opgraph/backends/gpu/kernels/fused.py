"""A fused chain as one generated CUDA kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

from opgraph.backends.broadcasting import collapsed_axes
from opgraph.backends.expressions import ALL_EXPRESSIONS, Code, code_of, value_dtypes
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, cuda_kernel
from opgraph.backends.gpu.launcher import CudaKernel, Instance
from opgraph.dtypes import ALL, FLOAT64, DType
from opgraph.ops.fused import Fused

_SOURCE = """
#include "../kernels/fused.cuh"

namespace expression {{
template <{classes}> __device__ inline auto apply({parameters}) {{
    {assignments}
    return {result};
}}
}}

template <int N, {classes}>
__global__ void chain({type}* out, u32 packs, Layout<{inputs}> layout, {arguments}) {{
    for_each_item(packs, [&](u32 pack) {{
        const auto at = layout.locate(pack * N);
        {fetches}
        store(out + pack * N, make_pack<{type}, N>([&](int i) {{ return expression::apply<{types}>({operands}); }}));
    }});
}}
"""


@cuda_kernel("_Fused", dtypes=ALL)
class Chain(SlabKernel):
    """A thread reads all of its elements before it writes any, so the output may be one of the inputs."""

    op: Fused

    # What it offers to the pass that makes the chains.
    forms = frozenset(ALL_EXPRESSIONS)
    smallest = 0

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        [y] = outputs
        if len(self.op.links) == 1:
            self.require_worth(y.size)
        *inner, outer = axes = collapsed_axes(y.shape, [x.shape for x in inputs])
        self.row_size = math.prod(size for size, *_ in inner)
        self.set_rows(outer[0], self.row_size)
        self.row_inputs = [number for number, stride in enumerate(outer[1:]) if stride]
        self.layout = base.struct(*base.layout([*inner, [self.slab, *outer[1:]]]))
        self.packing = base.packing(_widest(x.dtype for x in (*inputs, y)), axes[0][0])
        self.kernel = self._instance(inputs, self.packing)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        widest = _widest(x.dtype for x in (*inputs, *outputs))
        return [self._instance(inputs, packing) for packing in (1, base.pack_size(widest))]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        packs = rows * self.row_size // self.packing
        yield self.kernel.bind(*base.per_item(packs), *outputs, packs, self.layout, *inputs, *code_of(self.op)[1])

    def _instance(self, inputs: Infos, packing: int) -> Instance:
        dtypes = value_dtypes(self.op, (x.dtype for x in inputs))
        return generate(code_of(self.op)[0], dtypes)[packing, *dtypes]


def _widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=lambda dtype: dtype.itemsize)


@functools.lru_cache(maxsize=256)
def generate(code: Code, dtypes: tuple[DType, ...]) -> CudaKernel:
    """Return the kernel of a chain whose values have these dtypes."""
    types, inputs = [f"T{number}" for number in range(len(dtypes))], range(code.inputs)
    constants = [f"c{number}" for number in range(code.constants)]
    floats = [f"{'f64' if FLOAT64 in dtypes else 'f32'} {name}" for name in constants]
    links = zip(types[code.inputs :], (assignment.split(" = ") for assignment in code.assignments))
    source = _SOURCE.format(
        parameters=", ".join([*[f"Accumulator<{types[k]}> v{k}" for k in inputs], *floats]),
        assignments=" ".join(f"auto {name} = held_as<{type}>({value});" for type, (name, value) in links),
        result=code.result,
        classes=", ".join(f"class {type}" for type in types),
        types=", ".join(types),
        type=types[-1],
        inputs=code.inputs,
        arguments=", ".join([*[f"const {types[k]}* p{k}" for k in inputs], *floats]),
        fetches=" ".join(f"auto x{k} = fetch<N>(p{k} + at.of[{k}], layout.axes[0].strides[{k}]);" for k in inputs),
        operands=", ".join([*[f"widen(x{k}[i])" for k in inputs], *constants]),
    )
    widest = _widest((*dtypes[: code.inputs], dtypes[-1]))
    return CudaKernel(
        source, "chain", [(packing, *dtypes) for packing in (1, base.pack_size(widest))], grid_stride=True
    )
