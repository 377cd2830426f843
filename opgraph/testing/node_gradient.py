"""Checks the gradient of a case's node, for each input that has one."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.builder import Graph
from opgraph.dtypes import FLOATS
from opgraph.errors import FaultyGradientError, GradientError, NoKernelError, OpGraphError
from opgraph.testing.faults import Fault, lacks_toolchain, without_origin
from opgraph.testing.feeds import data_inputs
from opgraph.testing.gradients import gradient_fault
from opgraph.testing.harness import Feeds


def check_gradient(graphs: Sequence[Graph], feeds: Feeds, devices: Sequence[str]) -> dict[str, str | None]:
    """For each float input, None if its gradient is right, or why it is lacking. A wrong one is a Fault.

    `graphs` are as for a harness. The first is differentiated, since a rule may need its axes to be constants.
    """
    g, data = graphs[0], data_inputs(graphs[-1])
    node = g.draft.nodes[-1]
    names = {
        x.name: node.op.signature.input_at(index).name
        for index, x in enumerate(node.inputs)
        if x and x.type.dtype in FLOATS and f"input{index}" in data and x.elements is None
    }

    if not node.op.foldable and getattr(node.op, "seed", None) is None:
        return dict.fromkeys(names.values(), "it is random, and has no seed")

    def check(wrt: list[str], devices: Sequence[str]) -> dict[str, str | None]:
        try:
            wrong = gradient_fault(g, {name: feeds[name] for name in g.inputs}, devices, wrt, called=names.__getitem__)
        except OpGraphError as error:
            if any(lacks_toolchain(device, error) for device in devices):
                return check(wrt, ["cpu"])
            if isinstance(error, NoKernelError) and str(error).startswith(node.label):
                return {names[name]: "finite differences need a CPU kernel for float64 or float32" for name in wrt}
            if not isinstance(error, GradientError) or isinstance(error, FaultyGradientError):
                raise Fault("gradient", without_origin(error)) from error
            if len(wrt) > 1:
                return {input: why for name in wrt for input, why in check([name], devices).items()}
            return {names[wrt[0]]: without_origin(error)}
        if wrong:
            raise Fault("gradient", wrong)
        return {names[name]: None for name in wrt}

    return check(list(names), devices) if names and any(y.dtype in FLOATS for y in g.outputs.values()) else {}
