"""One definition of the user's, an operator's class or a kernel, as it lies in a pickle."""

from __future__ import annotations

import pickle
import weakref
from typing import Any, TypeAlias

import attrs

from opgraph import registry
from opgraph.errors import RegistryError
from opgraph.infer import Primitive
from opgraph.pickling.by_value import dumps
from opgraph.pickling.contents import digest
from opgraph.registry import KernelRecord

Definition: TypeAlias = type[Primitive] | KernelRecord

# The parcel of each definition that came in one.
arrived: weakref.WeakKeyDictionary[Definition, Parcel] = weakref.WeakKeyDictionary()
# The digests that a definition has been sent under: a counter or a cache that it refers to may have changed since.
_sent: weakref.WeakKeyDictionary[Definition, set[bytes]] = weakref.WeakKeyDictionary()


@attrs.frozen(eq=False)
class Parcel:
    """Says what it holds, so that a process which has the same code, or other code, need not open it."""

    what: str
    origin: str
    digest: bytes
    payload: bytes

    @classmethod
    def of(cls, definition: Definition, op: str) -> Parcel:
        if definition in arrived:
            return arrived[definition]
        what = f"the operator {op!r}"
        if isinstance(definition, KernelRecord):
            what = f"the kernel {definition.name!r} of {op}"
        payload = dumps(definition, what)
        parcel = cls(what, origin_of(definition), _digest_of(definition), payload)
        _sent.setdefault(definition, set()).add(parcel.digest)
        return parcel

    def holds(self, definition: Definition) -> bool:
        if definition in arrived:
            return arrived[definition].digest == self.digest
        if origin_of(definition) != self.origin:
            return False
        return self.digest in _sent.get(definition, ()) or self.digest == _digest_of(definition)

    def open(self) -> Any:
        try:
            return pickle.loads(self.payload)
        except Exception as error:
            raise RegistryError(
                f"cannot load {self.what}, from {self.origin}: {type(error).__name__}: {error}"
            ) from error


def origin_of(definition: Definition) -> str:
    return definition.origin if isinstance(definition, KernelRecord) else registry.origin_of(definition)


def _digest_of(definition: Definition) -> bytes:
    if isinstance(definition, KernelRecord):
        return digest((definition.name, definition.factory, definition.dtypes, definition.priority))
    return digest(definition)
