"""The user's classes and kernels as they lie in a pickle, and how loading registers them."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph import registry
from opgraph.errors import RegistryError
from opgraph.infer.primitive import Primitive, register_op, resolve_annotations
from opgraph.registry import KernelRecord, Signatures

Definition: TypeAlias = type[Primitive] | KernelRecord
# Of one operator: its class, or None for a built-in; and for each device, the user's kernels in order.
Parcels: TypeAlias = tuple["Parcel | None", Mapping[str, Sequence[tuple[str, Signatures, "Parcel"]]]]

_arrived: weakref.WeakKeyDictionary[Definition, Parcel] = weakref.WeakKeyDictionary()
# The digests that a definition has been sent under: a counter or a cache that it refers to may have changed since.
_sent: weakref.WeakKeyDictionary[Definition, set[bytes]] = weakref.WeakKeyDictionary()
_receipts: weakref.WeakSet[Receipt] = weakref.WeakSet()
_receiving = threading.RLock()


@attrs.frozen(eq=False)
class Parcel:
    """One pickled definition. A process can tell from the outside whether it has the same one already."""

    what: str
    origin: str
    digest: bytes
    payload: bytes

    @classmethod
    def of(cls, definition: Definition, op: str) -> Parcel:
        from opgraph.pickling.by_value import dumps  # graphs of built-ins never import cloudpickle

        if definition in _arrived:
            return _arrived[definition]
        if isinstance(definition, KernelRecord):
            what = f"the kernel {definition.name!r} of {op}"
        else:
            what = f"the operator {op!r}"
            resolve_annotations(definition)  # while the names in them can still be found
        parcel = cls(what, _origin(definition), _digest(definition), dumps(definition, what))
        _sent.setdefault(definition, set()).add(parcel.digest)
        return parcel

    def holds(self, definition: Definition) -> bool:
        if definition in _arrived:
            return _arrived[definition].digest == self.digest
        is_namesake = _origin(definition) == self.origin
        return is_namesake and (self.digest in _sent.get(definition, ()) or self.digest == _digest(definition))

    def open(self) -> Any:
        try:
            definition = pickle.loads(self.payload)
        except Exception as error:
            raise self.refusal(f"{type(error).__name__}: {error}") from error
        _arrived[definition] = self
        return definition

    def refusal(self, why: str) -> RegistryError:
        return RegistryError(f"cannot load {self.what}, from {self.origin}: {why}")


@attrs.frozen(eq=False)
class Receipt:
    """The definitions that a loaded operator needs. While it lives, no pickle replaces them."""

    inferers: Mapping[str, type[Primitive]]
    kernels: Sequence[KernelRecord]


def receive(needed: Mapping[str, Parcels], others: Mapping[str, Parcels]) -> Receipt:
    """Registers the `needed` operators or raises, and those of the `others` that can be."""
    with _receiving:
        opened = functools.cache(Parcel.open)  # one kernel may serve both devices
        # All classes come first, since a module of kernels may serve several.
        inferers = {op: _register_class(op, parcel, opened) for op, (parcel, _) in needed.items() if parcel}
        for op, parcels in others.items():
            with contextlib.suppress(RegistryError):
                _register_spare(op, parcels, opened)
        registry.spares.difference_update(inferers.values())
        kernels = [kernel for op, parcels in needed.items() for kernel in _register_kernels(op, parcels, opened)]
        receipt = Receipt(inferers, kernels)
        _receipts.add(receipt)
    return receipt


def _register_spare(op: str, parcels: Parcels, opened: Callable[[Parcel], Any]) -> None:
    """Registers an operator that the pickle was not seen to need. If the name was free, it stays free to take."""
    assert parcels[0]
    was_free = not (record := registry.find(op)) or record.inferer in registry.spares
    inferer = _register_class(op, parcels[0], opened)
    if was_free:
        registry.spares.add(inferer)
    _register_kernels(op, parcels, opened)


def _register_class(op: str, parcel: Parcel, opened: Callable[[Parcel], Any]) -> type[Primitive]:
    inferer: type[Primitive] = _settle(parcel, opened, lambda: [r.inferer for r in [registry.find(op)] if r])
    if (record := registry.find(op)) and record.inferer is inferer:
        return inferer
    registry.drop(lambda name, _: name == op)
    return register_op(op)(inferer)


def _register_kernels(op: str, parcels: Parcels, opened: Callable[[Parcel], Any]) -> list[KernelRecord]:
    def rivals(device: str, name: str, dtypes: Signatures) -> list[KernelRecord]:
        return [k for k in registry.lookup(op).kernels.get(device, ()) if k.gives_way_to(name, dtypes)]

    wanted = {
        device: [
            _settle(parcel, opened, functools.partial(rivals, device, name, dtypes)) for name, dtypes, parcel in entries
        ]
        for device, entries in parcels[1].items()
    }
    for device, kernels in wanted.items():
        if [kernel for kernel in registry.lookup(op).kernels.get(device, ()) if not kernel.is_builtin] != kernels:
            for kernel in reversed(kernels):  # the newest of equals comes first
                registry.add_kernel(op, device, kernel)
    kept = [kernel for kernels in wanted.values() for kernel in kernels]
    earlier = [k for k in registry.lookup(op).users_kernels if k in _arrived and k not in kept and not _is_in_use(k)]
    if earlier:  # one of them could outrank the new
        registry.drop(lambda name, definition: name == op and definition in earlier)
    return kept


def _settle(parcel: Parcel, opened: Callable[[Parcel], Any], rivals: Callable[[], Sequence[Any]]) -> Any:
    """Returns the definition to register: the same one among the rivals for its name, or else the parcel's own."""
    for rival in rivals():
        if parcel.holds(rival):
            return rival
        _check_replaceable(rival, parcel)
    definition = opened(parcel)  # which may import a module that registers it
    return next(filter(parcel.holds, rivals()), definition)


def _check_replaceable(old: Definition, new: Parcel) -> None:
    """Raises unless `old` is an unused copy of another version, as when a notebook's cell has been edited."""
    origin = _origin(old)
    # A spawned child runs the top of its parent's script again, which makes only a copy of what the parent has.
    is_rerun = origin.startswith("__main__.") and sys.modules["__main__"].__name__ == "__mp_main__"
    if origin != new.origin and old not in registry.spares:
        raise new.refusal(f"this process has another of that name, from {origin}. Rename one")
    if old not in _arrived and not is_rerun:
        raise new.refusal(
            "this process has defined it differently, in its code or in the values that the code refers to"
        )
    if _is_in_use(old):
        raise new.refusal(
            "another version is in use here. Release the graphs and executables loaded with it, or restart"
        )


def _is_in_use(definition: Definition) -> bool:
    def is_listed() -> bool:
        return any(definition in (*receipt.inferers.values(), *receipt.kernels) for receipt in _receipts)

    if is_listed():
        gc.collect()  # graphs and executables lie in cycles
    return is_listed()


def _origin(definition: Definition) -> str:
    return definition.origin if isinstance(definition, KernelRecord) else registry.origin_of(definition)


def _digest(definition: Definition) -> bytes:
    from opgraph.pickling.by_value import digest

    return digest(attrs.evolve(definition, module="") if isinstance(definition, KernelRecord) else definition)
