"""The table of operators: a name maps to an inferer class, and to kernel factories per device."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph.dtypes import DType
from opgraph.errors import RegistryError, suggest
from opgraph.plugins import Plugins

__all__ = ["KernelRecord", "OpRecord", "lookup", "names", "scope"]

Signatures: TypeAlias = tuple[tuple[DType, ...], ...] | None  # each has the leading inputs' dtypes. None takes any
Table: TypeAlias = Mapping[str, "OpRecord"]


@attrs.frozen(eq=False)
class KernelRecord:
    name: str
    factory: Callable[[], Any]
    dtypes: Signatures
    priority: int
    origin: str  # where it was defined
    module: str = ""

    @property
    def is_builtin(self) -> bool:
        return self.origin.startswith("opgraph.")

    def takes(self, dtypes: Sequence[DType | None]) -> bool:
        return self.dtypes is None or any(
            all(given is None or given == wanted for given, wanted in zip(dtypes, signature))
            for signature in self.dtypes
        )

    def gives_way_to(self, name: str, dtypes: Signatures) -> bool:
        """Whether a kernel of that name and those dtypes would take this one's place."""
        return self.name == name and (not self.dtypes or not dtypes or any(map(self.takes, dtypes)))


@attrs.frozen(eq=False)
class OpRecord:
    name: str
    inferer: type[Any]
    kernels: Mapping[str, tuple[KernelRecord, ...]]  # per device, in the order that they are tried

    @property
    def users_kernels(self) -> list[KernelRecord]:
        return [kernel for listed in self.kernels.values() for kernel in listed if not kernel.is_builtin]

    def without(self, unwanted: Callable[[str, KernelRecord], bool]) -> OpRecord:
        """Returns the record less each kernel for which `unwanted(operator's name, it)` holds."""
        left = {kind: tuple(k for k in old if not unwanted(self.name, k)) for kind, old in self.kernels.items()}
        return attrs.evolve(self, kernels={kind: kept for kind, kept in left.items() if kept})


_records: dict[str, OpRecord] = {}
_writing = threading.RLock()
on_change: list[Callable[[], None]] = []  # for caches of choices made from this table
# Of each class, even once it has left the table: a graph may still hold it, and be pickled.
last_kernels: weakref.WeakKeyDictionary[type[Any], Mapping[str, tuple[KernelRecord, ...]]] = weakref.WeakKeyDictionary()
# Classes whose names any other operator may take: onnxruntime's, and those that a pickle brought but did not need.
spares: weakref.WeakSet[type[Any]] = weakref.WeakSet()


def names() -> list[str]:
    """Returns the names of all operators, sorted, less the internal ones, which start with `_`."""
    return sorted(record.name for record in records() if not record.name.startswith("_"))


def lookup(name: str) -> OpRecord:
    """Returns an operator's inferer class and kernels, or raises RegistryError."""
    record = find(name) if isinstance(name, str) else None
    if record is None:
        broken = "".join(f"\n  {failure}" for failure in plugins.failures.copy().values())
        raise RegistryError(f"unknown operator {name!r}{suggest(name, names())}{broken}")
    return record


def find(name: str) -> OpRecord | None:
    if plugins.are_pending:
        plugins.load(lacks=lambda: name not in _records)
    return _records.get(name)


def records() -> list[OpRecord]:
    return list(snapshot().values())


def snapshot() -> Table:
    """Returns the table as it is now. Records never change, so nothing that is registered later reaches it."""
    if plugins.are_pending:
        plugins.load()
    return _records.copy()


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Forget, on leaving, every operator and kernel that was registered inside."""
    saved = snapshot()  # with the plug-ins, since a module is imported only once
    try:
        yield
    finally:
        with _writing:
            for name in _records.keys() - saved.keys():
                del _records[name]
            _store(*(record for name, record in saved.items() if _records.get(name) is not record))


def origin_of(definition: Any) -> str:
    """Returns a definition's module and qualified name, which stay the same when its cell or module runs again."""
    module = "__main__" if definition.__module__ == "__mp_main__" else definition.__module__  # in a spawned child
    return f"{module}.{getattr(definition, '__qualname__', type(definition).__name__)}"


def add_op(name: str, inferer: type[Any]) -> None:
    if plugins.are_pending:
        plugins.load()  # so that which of two gets a name does not depend on what was looked up before
    with _writing:
        old = _records.get(name)
        if old and old.inferer in spares:
            old = None
        if old and origin_of(old.inferer) != origin_of(inferer):
            raise RegistryError(f"the operator {name!r} is registered already, by {origin_of(old.inferer)}")
        _store(OpRecord(name, inferer, old.kernels if old else {}))


def add_kernel(op: str, device: str, kernel: KernelRecord) -> None:
    found = lookup(op)
    with _writing:
        record, kept = _records.get(op, found), []
        for other in record.kernels.get(device, ()):
            if not other.gives_way_to(kernel.name, kernel.dtypes):
                kept.append(other)
            elif other.origin != kernel.origin:
                raise RegistryError(f"{op} has a {device} kernel named {kernel.name!r} already, from {other.origin}")
        ordered = sorted([kernel, *kept], key=lambda k: -k.priority)  # stable, so the newest of equals comes first
        _store(attrs.evolve(record, kernels={**record.kernels, device: tuple(ordered)}))


def drop(unwanted: Callable[[str, Any], bool]) -> None:
    """Remove each inferer class and kernel record for which `unwanted(operator's name, it)` holds."""
    with _writing:
        changed = []
        for name, record in list(_records.items()):
            if unwanted(name, record.inferer):
                del _records[name]
            elif any(unwanted(name, kernel) for listed in record.kernels.values() for kernel in listed):
                changed.append(record.without(unwanted))
        _store(*changed)


def _drop_half_imported(package: str) -> None:
    """Removes what a package's modules had registered before their import failed."""

    def is_orphan(op: str, definition: Any) -> bool:
        module = definition.module if isinstance(definition, KernelRecord) else definition.__module__
        return module.partition(".")[0] == package and module not in sys.modules

    drop(is_orphan)


plugins = Plugins(_drop_half_imported)


def _store(*changed: OpRecord) -> None:
    for record in changed:
        _records[record.name] = record
        last_kernels[record.inferer] = record.kernels
    for callback in on_change:
        callback()
