"""A fused chain as one generated CUDA kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from opgraph.backends.broadcasting import collapsed_axes
from opgraph.backends.expressions import Code, code_of
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Launch, SlabKernel
from opgraph.backends.gpu.launcher import CudaKernel, Instance
from opgraph.backends.kernel import SMALL_TENSOR, Decline, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import FLOAT32
from opgraph.ops.fused import Fused

_MAX_AXES = 6  # as in fused.cuh

_SOURCE = """
#include "../kernels/fused.cuh"

namespace expression {{
__device__ inline float apply({parameters}) {{
    {assignments}
    return {result};
}}
}}

template <int N> __global__ void chain(float* out, u32 packs, Layout<{inputs}> layout, {arguments}) {{
    for_each_item(packs, [&](u32 pack) {{
        u32 offsets[{inputs}] = {{}};
        layout.locate(pack * N, offsets);
        {fetches}
        store(out + pack * N, make_pack<float, N>([&](int i) {{ return expression::apply({operands}); }}));
    }});
}}
"""


@register_kernel("_Fused", device="gpu", dtypes=[FLOAT32], priority=TUNED, name="cuda")
class Chain(SlabKernel):
    op: Fused

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        [y] = outputs
        if y.size < SMALL_TENSOR and not self.forced:
            raise Decline("the tensors are too small to be worth compiling for")
        axes = collapsed_axes(y.shape, [x.shape for x in inputs])
        if len(axes) > _MAX_AXES:
            raise Decline(f"the inputs broadcast along more than {_MAX_AXES} separate axes")
        self.set_rows(1, y.size)
        self.packing = base.packing(FLOAT32, axes[0][0])
        fields = [field for size, *strides in axes for field in (*base.divisor(size), *strides)]
        self.layout = base.struct(len(axes), *fields, *[0] * (len(fields) // len(axes) * (_MAX_AXES - len(axes))))

    def instances(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Iterable[Instance]:
        return [generate(code_of(self.op)[0])[packing] for packing in (1, base.pack_size(FLOAT32))]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        packs = outputs[0].size // self.packing
        code, constants = code_of(self.op)
        kernel = generate(code)[self.packing]
        yield kernel.bind(*base.per_item(packs), *outputs, packs, self.layout, *inputs, *constants)


@functools.lru_cache(maxsize=256)
def generate(code: Code) -> CudaKernel:
    inputs, constants = range(code.inputs), [f"c{number}" for number in range(code.constants)]
    floats = [f"float {name}" for name in constants]
    source = _SOURCE.format(
        parameters=", ".join([*[f"float v{k}" for k in inputs], *floats]),
        assignments=" ".join(f"float {assignment};" for assignment in code.assignments),
        result=code.result,
        inputs=code.inputs,
        arguments=", ".join([*[f"const float* p{k}" for k in inputs], *floats]),
        fetches=" ".join(f"auto x{k} = fetch<N>(p{k} + offsets[{k}], layout.axes[0].strides[{k}]);" for k in inputs),
        operands=", ".join([*[f"x{k}[i]" for k in inputs], *constants]),
    )
    return CudaKernel(source, "chain", (1, base.pack_size(FLOAT32)), grid_stride=True)
