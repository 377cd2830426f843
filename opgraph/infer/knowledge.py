"""All that one graph knows of its symbols, and how it came to know it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from opgraph import dims
from opgraph.dims import Condition, Expr, Facts, Truth
from opgraph.dims.condition import parts_of
from opgraph.dims.facts import is_as_tight, subject_of
from opgraph.infer.memo import Memo
from opgraph.ir import Program, Requirement, Unknown


class Knowledge:
    """A graph's requirements, assumptions and fresh sizes. Later proofs may use all but the assumptions."""

    def __init__(self) -> None:
        self.facts = Facts()
        self.symbols: set[str] = set()  # every name in use
        self.unknowns: dict[str, Unknown] = {}
        self.memo = Memo()
        self.body_passes: Counter[Hashable] | None = None  # inside a loop: how often each body has been inferred
        self._learned: list[Requirement | Unknown] = []
        self._assumed: list[Requirement] = []
        self._assumed_facts = Facts()
        self._next_number: dict[str, int] = {}

    @classmethod
    def of(cls, program: Program) -> Knowledge:
        """What a finished program knows, so that more nodes can be inferred for it."""
        knowledge = cls()
        knowledge.symbols.update(program.unknowns, *(tensor.type.symbols for tensor in program.inputs))
        knowledge._replay([*program.unknowns.values(), *program.requirements], list(program.assumptions))
        return knowledge

    def branch(self) -> Knowledge:
        """A copy for code that may not run: what it learns stays out of this one."""
        other = Knowledge()
        other.facts, other.unknowns, other._learned = self.facts.copy(), dict(self.unknowns), list(self._learned)
        other._next_number = dict(self._next_number)
        other.symbols, other.body_passes = set(self.symbols), self.body_passes
        return other

    @property
    def requirements(self) -> list[Requirement]:
        """The requirements in the order that they arose, without the nodes' bounds that a tighter one replaced."""
        return _tightest(entry for entry in self._learned if isinstance(entry, Requirement))

    @property
    def assumptions(self) -> list[Requirement]:
        return _tightest(self._assumed)

    def require(self, truth: Truth, why: str, node: str | None) -> bool:
        """Keep what is not proved of a condition. False if it is refuted."""
        if node is None and isinstance(truth, Condition):  # the user's own words are kept as they are
            if self.facts.decide(truth) is False:
                return False
            self._learn(Requirement(truth, why, None))
            return True
        for part in _parts(truth):
            simpler = self.facts.simplify_condition(part)
            if simpler is False:
                return False
            for condition in _parts(simpler):
                if isinstance(condition, Condition):
                    self._learn(Requirement(condition, why, node))
        return True

    def assume(self, truth: Truth, why: str, node: str) -> bool:
        """List what is not proved of a condition that a formula rests on. False if it is refuted."""
        simpler = self.facts.simplify_condition(truth)
        for condition in _parts(simpler):
            if isinstance(condition, Condition) and not self._assumed_facts.proves(condition):
                self._assumed_facts.add(condition)
                self._assumed.append(Requirement(condition, why, node))
        return simpler is not False

    def new_symbol(self, stem: str, numbered: bool = False) -> Expr:
        """A symbol whose name nothing else has."""
        name = stem
        while numbered or name in self.symbols:
            number = self._next_number[stem] = self._next_number.get(stem, -1) + 1
            name, numbered = f"{stem}{number}", False
        self.symbols.add(name)
        return dims.symbol(name)

    def add_unknown(self, unknown: Unknown) -> None:
        self._learn(unknown)

    def mark(self) -> tuple[int, int]:
        return len(self._learned), len(self._assumed)

    def rewind(self, mark: tuple[int, int]) -> None:
        """Forget all that came after the mark, so that a node that fails leaves nothing behind."""
        if mark != self.mark():
            self._replay(self._learned[: mark[0]], self._assumed[: mark[1]])

    def _learn(self, entry: Requirement | Unknown) -> None:
        self._learned.append(entry)
        if isinstance(entry, Requirement):
            self.memo.clear()  # the same rule may now give a shorter formula
        if isinstance(entry, Unknown):
            self.unknowns[entry.symbol] = entry
            self.facts.introduce(entry.symbol)
        self.facts.add(entry.bounds if isinstance(entry, Unknown) else entry.condition)

    def _replay(self, learned: list[Requirement | Unknown], assumed: list[Requirement]) -> None:
        self.facts, self._assumed_facts, self.unknowns, self._learned = Facts(), Facts(), {}, []
        self.memo.clear()
        for entry in learned:
            self._learn(entry)
        self._assumed = assumed
        for assumption in assumed:
            self._assumed_facts.add(assumption.condition)


def _parts(truth: Truth) -> Iterable[Truth]:
    return parts_of(truth, "and") if isinstance(truth, Condition) else [truth]


def _tightest(entries: Iterable[Requirement]) -> list[Requirement]:
    """Of the nodes' bounds on one subject, only the tightest. The user's all stay."""
    kept: dict[Hashable, Requirement] = {}
    for entry in entries:
        subject = subject_of(entry.condition) if entry.node is not None else (entry.condition, None)
        if subject not in kept or is_as_tight(entry.condition, kept[subject].condition):
            kept.pop(subject, None)
            kept[subject] = entry
    return list(kept.values())
