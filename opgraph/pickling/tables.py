"""An executable's snapshot of the registry, in a pickle. Only names go: the operators bring the definitions."""

from __future__ import annotations

from typing import TypeAlias

from opgraph import registry
from opgraph.registry import KernelRecord, Table

Roster: TypeAlias = frozenset[tuple[str, str, str]]  # of the user's kernels: the operator, the name and the origin


def roster_of(table: Table) -> Roster:
    return frozenset((op, kernel.name, kernel.origin) for op in table for kernel in table[op].users_kernels)


def table_of(roster: Roster) -> Table:
    """A snapshot of this process's registry, less the kernels that the executable was compiled without."""

    def is_stranger(op: str, kernel: KernelRecord) -> bool:
        return not kernel.is_builtin and (op, kernel.name, kernel.origin) not in roster

    table = registry.snapshot()
    changed = {op: table[op].without(is_stranger) for op, *_ in roster_of(table) - roster}
    return {**table, **changed}
