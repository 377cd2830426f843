"""Holds a graph's formulas against real runs.

The executor plans from the very formulas in question. So here each node is called alone on the arrays that the
nodes before it gave: its rule sees only numbers, and the shapes are those of the kernels' results.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import numpy as np

from opgraph.backends.device import HostArray
from opgraph.builder.draft import Draft
from opgraph.builder.lost_sizes import final_type
from opgraph.cli.sampling import is_bad_data, random_feed, sizes_of, sizes_to_try
from opgraph.cli.text import counted, format_sizes
from opgraph.dims import Binding
from opgraph.errors import InferenceError, OpGraphError
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Tensor

_NEAR = (1, 2, 9, 22)


@attrs.define(eq=False)
class Trial:
    """One run."""

    sizes: Mapping[str, int]
    checked: int = 0
    unreached: int = 0  # tensors behind an unknown op
    failure: str | None = None
    stopped: str | None = None  # the made-up data left the ground that the formulas stand on

    @property
    def row(self) -> tuple[str, ...]:
        if self.failure:
            return format_sizes(self.sizes), f"FAILED: {self.failure}"
        parts = [f"{counted(self.checked, 'computed tensor')} as inferred"]
        parts += [f"{self.unreached:,} not checked, as they need an unknown op"] * bool(self.unreached)
        parts += [f"the rest not checked, as {self.stopped}"] * bool(self.stopped)
        return format_sizes(self.sizes), "; ".join(parts)


def verify(draft: Draft) -> list[Trial]:
    """For each scale, the run that failed or else went furthest."""
    runs: dict[tuple[int, ...], Trial] = {}
    best: dict[int, Trial] = {}
    for near in _NEAR:
        for sizes in sizes_to_try(draft, near, sizes_of(draft, draft.defaults)):
            key = tuple(sizes.values())
            trial = runs[key] = runs.get(key) or _Run(draft, sizes, len(runs)).finish()
            if trial.failure or not trial.stopped:
                best[near] = trial
                break
            best[near] = max(best.get(near, trial), trial, key=lambda trial: trial.checked)
    return list(dict.fromkeys(best.values()))


class _Run:
    def __init__(self, draft: Draft, sizes: Mapping[str, int], seed: int) -> None:
        self._draft, self._trial, self._binding = draft, Trial(sizes), Binding(sizes)
        rng = np.random.default_rng(seed)
        self._arrays: dict[Tensor | None, HostArray] = {
            tensor: draft.defaults[tensor.name] if tensor.name in draft.defaults else random_feed(tensor, sizes, rng)
            for tensor in draft.inputs
        }

    def finish(self) -> Trial:
        trial, nodes = self._trial, self._draft.nodes
        last_reader = {tensor: node for node in nodes for tensor in (*node.outputs, *node.inputs)}
        trial.stopped = self._broken_condition()
        for node in nodes:
            if trial.failure or trial.stopped:
                break
            self._step(node)
            for tensor in (*node.inputs, *node.outputs):
                if last_reader[tensor] is node:
                    self._arrays.pop(tensor, None)
        return trial

    def _step(self, node: Node) -> None:
        trial = self._trial
        operands = [tensor and self._arrays.get(tensor, tensor.data) for tensor in node.inputs]
        if isinstance(node.op, Foreign) or any(t and x is None for t, x in zip(node.inputs, operands)):
            trial.unreached += len(node.outputs)
            return
        try:
            answer = node.op(*operands, outputs=len(node.outputs))
        except OpGraphError as error:
            why = str(error).removeprefix(f"{node.op.op_name} 'call': ")
            if is_bad_data(error) or (node.wanted and isinstance(error, InferenceError)):
                trial.stopped = f"{node.label} refused the random data: {why}"
            else:
                trial.failure = f"{node.label}: {why}"
            return
        results = dict(zip(node.outputs, answer if isinstance(answer, tuple) else [answer]))
        self._arrays.update(results.items())
        if node.unknowns:
            self._binding.solve(pair for t, x in results.items() for pair in zip(t.type.shape or (), x.shape))
            trial.failure = self._broken_bound(node)
            trial.stopped = self._broken_condition()
        if not trial.failure and not trial.stopped:
            trial.failure = next(filter(None, (self._mismatch(node, t, x) for t, x in results.items())), None)
            trial.checked += len(results)

    def _mismatch(self, node: Node, tensor: Tensor, array: HostArray) -> str | None:
        for type in (tensor.type, final_type(self._draft, tensor)):
            shape = array.shape if type.shape is None else type.shape
            self._binding.solve(zip(shape, array.shape))
            sizes = [
                self._binding.size(size) if self._binding.covers(size) else n for size, n in zip(shape, array.shape)
            ]
            if type.dtype != array.dtype or len(shape) != array.ndim or tuple(sizes) != array.shape:
                return f"{node.label} gave {array.dtype}{list(array.shape)}, but {tensor.name!r} is inferred as {type}"
        return None

    def _broken_bound(self, node: Node) -> str | None:
        for symbol in node.unknowns:
            bounds = self._draft.knowledge.unknowns[symbol].bounds
            if self._binding.covers(bounds) and not self._binding.holds(bounds):
                return f"{node.label} gave {symbol}={self._binding.values.get(symbol)}, but its rule says {bounds}"
        return None

    def _broken_condition(self) -> str | None:
        knowledge = self._draft.knowledge
        for entry in (*knowledge.requirements, *knowledge.assumptions):
            if self._binding.covers(entry.condition) and not self._binding.holds(entry.condition):
                return f"this run breaks {entry.condition}"
        return None
