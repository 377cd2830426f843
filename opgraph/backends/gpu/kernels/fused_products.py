"""CuPy's products, with their epilogue as one CUDA kernel after them."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph import ops
from opgraph.backends.array import tuned as plain
from opgraph.backends.device import Array, Stream
from opgraph.backends.expressions import form_of
from opgraph.backends.gpu.kernels.fused import Chain
from opgraph.backends.kernel import Decline, KernelMod, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import FLOAT32
from opgraph.infer import Primitive
from opgraph.ir import Node
from opgraph.ops import tuned
from opgraph.ops.fused import Fused, Link


def part(whole: KernelMod, kind: type[KernelMod], op: Primitive) -> KernelMod:
    """A kernel for one step of another's work."""
    kernel = kind()
    kernel.op, kernel.device, kernel.forced = op, whole.device, whole.forced
    return kernel


def epilogue_chain(addends: int, activated: tuned.Epilogue | None) -> Fused | None:
    """Return the chain that adds so many inputs to its first, and applies an operator's activation. None if empty."""
    links = [Link("", ops.Add(), (addends + index if index else 0, index + 1), "Add") for index in range(addends)]
    total = (2 * addends,)  # the number of the last sum, or of the product if there is none
    if activated is not None and activated.activation == "clip":
        links.append(Link("", activated, total, "clip"))
    elif activated is not None:
        gate = tuned.GATED[activated.activation, activated.spelled_out]
        links.append(Link("", gate, total, form_of(Node("", gate, (), ()), lambda _: None) or ""))
    return Fused(arity=1 + addends, links=tuple(links)) if links else None


class _Finished(plain.Product):
    """Runs the whole epilogue as one chain, in place."""

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        addends = sum(x is not None for x in inputs[2:])
        chain = epilogue_chain(addends, None if self.op.activation == "none" else self.op)
        if chain is None:
            raise Decline("there is no epilogue")
        self._epilogue = chain

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        part(self, Chain, self._epilogue).warm_up([*outputs] * self._epilogue.arity, outputs)

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._chain = part(self, Chain, self._epilogue)
        self._chain.resize([*outputs, *filter(None, inputs[2:])], outputs)
        super().resize(inputs, outputs)
        if self.shape != outputs[0].shape:
            raise Decline("the residual broadcasts the product")

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        self.multiply(stream.xp, inputs[0], inputs[1], outputs[0])
        self._chain.launch([*outputs, *(x for x in inputs[2:] if x is not None)], (), outputs, stream)


@register_kernel("_Linear", device="gpu", dtypes=[FLOAT32], priority=TUNED, name="cuda")
class Linear(_Finished, plain.Linear):
    pass


@register_kernel("_Conv", device="gpu", dtypes=[FLOAT32], priority=TUNED, name="cuda")
class Conv(_Finished, plain.ChannelsLastConv):
    pass
