"""The table of operators: a name maps to an inferer class, and to kernel factories per device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opgraph.dtypes import DType
from opgraph.errors import RegistryError, suggest

__all__ = ["KernelRecord", "OpRecord", "lookup", "names", "scope"]


@attrs.frozen(eq=False)
class KernelRecord:
    name: str
    factory: Callable[[], Any]
    dtypes: tuple[tuple[DType, ...], ...] | None  # signatures: the dtypes of the leading inputs. None takes any
    priority: int
    origin: str  # where it was defined

    @property
    def is_builtin(self) -> bool:
        return self.origin.startswith("opgraph.")

    def takes(self, dtypes: Sequence[DType | None]) -> bool:
        return self.dtypes is None or any(
            all(given is None or given == wanted for given, wanted in zip(dtypes, signature))
            for signature in self.dtypes
        )


@attrs.frozen(eq=False)
class OpRecord:
    name: str
    inferer: type[Any]
    kernels: Mapping[str, tuple[KernelRecord, ...]]  # per device, in the order that they are tried


_records: dict[str, OpRecord] = {}
on_change: list[Callable[[], None]] = []  # for caches of choices made from this table


def names() -> list[str]:
    """The names of all operators, sorted, less the internal ones, which start with an underscore."""
    return sorted(name for name in _records if not name.startswith("_"))


def lookup(name: str) -> OpRecord:
    """An operator's inferer class and kernels."""
    record = _records.get(name) if isinstance(name, str) else None
    if record is None:
        raise RegistryError(f"unknown operator {name!r}{suggest(name, names())}")
    return record


def find(name: str) -> OpRecord | None:
    return _records.get(name)


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Forget, on leaving, every operator and kernel that was registered inside."""
    saved = dict(_records)
    try:
        yield
    finally:
        _records.clear()
        _store(*saved.values())


def origin_of(definition: Any) -> str:
    """The same when a notebook cell or a module runs again, and different for any other definition."""
    return f"{definition.__module__}.{getattr(definition, '__qualname__', type(definition).__name__)}"


def add_op(name: str, inferer: type[Any]) -> None:
    old = _records.get(name)
    if old and origin_of(old.inferer) != origin_of(inferer):
        raise RegistryError(f"the operator {name!r} is registered already, by {origin_of(old.inferer)}")
    _store(OpRecord(name, inferer, old.kernels if old else {}))


def add_kernel(op: str, device: str, kernel: KernelRecord) -> None:
    record = lookup(op)
    kept = []
    for other in record.kernels.get(device, ()):
        if other.name != kernel.name or (other.dtypes and kernel.dtypes and not any(map(other.takes, kernel.dtypes))):
            kept.append(other)
        elif other.origin != kernel.origin:
            raise RegistryError(f"{op} has a {device} kernel named {kernel.name!r} already, from {other.origin}")
    ordered = sorted([kernel, *kept], key=lambda k: -k.priority)  # stable, so the newest of equals comes first
    _store(attrs.evolve(record, kernels={**record.kernels, device: tuple(ordered)}))


def _store(*records: OpRecord) -> None:
    _records.update((record.name, record) for record in records)
    for callback in on_change:
        callback()
