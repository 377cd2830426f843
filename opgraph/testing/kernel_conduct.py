"""The checks that need only one kernel: it writes all of its outputs and nothing else, and does so each time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.testing.comparing import difference
from opgraph.testing.faults import Fault, describe
from opgraph.testing.feeds import Feeds
from opgraph.testing.probing import Probe, poison
from opgraph.testing.yardstick import Yardstick

Results: TypeAlias = list[HostArray]
Kernel: TypeAlias = tuple[str, str]  # its device and its name
Compare: TypeAlias = Callable[[int, HostArray, HostArray], str | None]  # an output's index, and two results for it

_CHANCES = 48  # a random operator's result may equal the poison by luck, but not in so many runs


def mismatch(results: Results, others: Sequence[HostArray | None], compare: Compare) -> str | None:
    """Words for the first output in which two lists of results differ, if any does."""
    for index, (result, other) in enumerate(zip(results, others)):
        if other is None:
            continue
        if (result.dtype, result.shape) != (other.dtype, other.shape):
            return f"output {index}: {describe([result])} instead of {describe([other])}"
        if wrong := compare(index, result, other):
            return f"output {index}: {wrong}"
    return None


class Candidate:
    """One kernel, compiled for a graph of one node. `skip` names the checks to leave out."""

    def __init__(self, graph: Graph, kernel: Kernel, label: str, skip: Collection[str]) -> None:
        self.kernel, self.label = kernel, label
        self._graph, self._op, self._skip = graph, graph.draft.nodes[-1].op, skip
        self._probe = self._new_probe()

    def run(self, feeds: Feeds, earlier: Sequence[Feeds], yardstick: Yardstick) -> Results:
        """The kernel's results, or a Fault. Runs on the `earlier` feeds must leave no trace in them."""

        def compare(index: int, result: HostArray, other: HostArray) -> str | None:
            """One kernel overflows alike each time, so the yardstick's excuse for huge inputs does not hold."""
            if result.tobytes() == other.tobytes():
                return None
            return difference(result, other) if yardstick.may_overflow else yardstick.difference(index, result, other)

        results = self._run_once(feeds)
        self._probe.run_and_forget(earlier)
        blocks = None if "grid stride" in self._skip or self.kernel[0] == "cpu" else 1
        again = self._run_once(feeds, second=True, blocks=blocks)
        if blocks and self._op.foldable and (wrong := mismatch(again, results, compare)):
            again = self._run_once(feeds, second=True)
            if not mismatch(again, results, compare) and mismatch(self._probe.run(feeds, True, 1), results, compare):
                what = "says grid_stride=True, but gives another result in a grid of one block"
                raise Fault("grid stride", f"{self.label} {what}, for {wrong}")
        if "fully written" not in self._skip:
            self._check_written(feeds, results, again)
        if self._op.foldable:
            self._check_repeats(feeds, earlier, results, again, compare)
        if (name := self._probe.changed_state) and "kernel unchanged" not in self._skip:
            advice = "Threads share a kernel: compute that in init or resize, or ask for workspace."
            raise Fault("kernel unchanged", f"{self.label} changes self.{name} in launch.\n  {advice}")
        return results

    def run_unchecked(self, feeds: Feeds) -> Results:
        return self._probe.run(feeds)

    def _new_probe(self) -> Probe:
        return Probe(self._graph, self._op.op_name, *self.kernel)

    def _run_once(self, feeds: Feeds, second: bool = False, blocks: int | None = None) -> Results:
        results = self._probe.run(feeds, second, blocks)
        if self._probe.changed_input is not None and "inputs untouched" not in self._skip:
            name = self._op.signature.input_at(self._probe.changed_input).name
            raise Fault("inputs untouched", f"{self.label} writes to its input {name}, which is read-only")
        return results

    def _check_written(self, feeds: Feeds, first: Results, second: Results) -> None:
        for index, (one, two) in enumerate(zip(first, second)):
            unwritten = _is_poison(one, False) & (one.shape == two.shape and _is_poison(two, True))
            for attempt in range(0 if self._op.foldable else _CHANCES):
                if unwritten.any():
                    more = self._probe.run(feeds, second=attempt % 2 == 1)[index]
                    unwritten &= more.shape == one.shape and _is_poison(more, attempt % 2 == 1)
            if unwritten.any():
                place = np.argwhere(unwritten)[0].tolist()
                what = f"leaves output {index} unwritten at {place}, or fills it from memory that it never wrote"
                raise Fault("fully written", f"{self.label} {what}")

    def _check_repeats(
        self, feeds: Feeds, earlier: Sequence[Feeds], results: Results, again: Results, compare: Compare
    ) -> None:
        if wrong := mismatch(again, results, compare):
            depends_on_poison = mismatch(self._new_probe().run(feeds, second=True), results, compare)
            # Bit for bit, since the tolerance of a random kernel is as wide as its values.
            if depends_on_poison and [y.tobytes() for y in self._probe.run(feeds)] == [y.tobytes() for y in results]:
                if "fully written" not in self._skip:
                    what = f"reads its output or workspace before writing there, or binds unlike it launches: {wrong}"
                    raise Fault("fully written", f"{self.label} {what}")
            elif "repeatable" not in self._skip:
                why = (
                    "It may keep state, or leave part of an xp.empty array unwritten. If random, it is not `foldable`."
                )
                raise Fault("repeatable", f"{self.label} gives another result when it runs again, for {wrong}\n  {why}")
        elif earlier and "repeatable" not in self._skip:
            used = self._new_probe()
            used.run_and_forget(earlier)
            if wrong := mismatch(used.run(feeds), results, compare):
                raise Fault("repeatable", f"{self.label} keeps state from a run on other inputs, which changes {wrong}")


def _is_poison(array: HostArray, second: bool) -> HostArray:
    is_nan = array.dtype in dtypes.FLOATS and not second
    return np.asarray(array != array if is_nan else array == poison(array.dtype, second))
