"""CuPy's ufuncs: NumPy's arithmetic, with fewer keywords, methods and kinds of operand."""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.testing.emulator import api, differences
from opgraph.testing.emulator.array import DeviceArray, cast, host_index, memory, operand, upload
from opgraph.testing.emulator.behaviour import implementation
from opgraph.testing.emulator.capture import capturable
from opgraph.testing.emulator.entries import entry, to_device


class Ufunc:
    def __init__(self, name: str) -> None:
        self._numpy: np.ufunc = getattr(np, name)
        self.__name__ = self._numpy.__name__
        self._compute = implementation(self.__name__)
        self.types = api.UFUNCS[name].split()
        self.nin, self.nout = self._numpy.nin, self._numpy.nout

    def __repr__(self) -> str:
        return f"<emulated ufunc {self.__name__!r}>"

    @capturable
    def __call__(self, *args: Any, **options: Any) -> Any:
        for keyword in options.keys() - differences.UFUNC_KEYWORDS:
            raise TypeError(
                f"{self.__name__}: CuPy's ufuncs take {', '.join(differences.UFUNC_KEYWORDS)}, not {keyword}"
            )
        inputs = [operand(value, self.__name__) for value in args[: self.nin]]
        if not any(loop.startswith("E") for loop in self.types):  # CuPy takes the next wider loop
            inputs = [x.astype(np.float32) if getattr(x, "dtype", None) == dtypes.BFLOAT16 else x for x in inputs]
        out = options.pop("out", None)
        outs = [
            given for given in (*args[self.nin :], *(out if isinstance(out, tuple) else [out])) if given is not None
        ]
        targets = [memory(given, f"{self.__name__}(out)") for given in outs]
        with np.errstate(all="ignore"):
            if len(targets) == 1 and options.get("casting") == "unsafe":
                targets[0][...] = cast(np.asarray(self._compute(*inputs, **options)), targets[0].dtype)
                return outs[0]
            out = (*targets, *[None] * (self._numpy.nout - len(targets)))
            return to_device(self._compute(*inputs, out=out, order="C", **options), outs)

    def outer(self, A: DeviceArray, B: DeviceArray, **options: Any) -> Any:
        return self(A[(..., *[None] * B.ndim)], B, **options)

    @capturable
    def at(self, a: DeviceArray, indices: Any, b: Any = None) -> None:
        name = f"{self.__name__}.at"
        if self.__name__ not in differences.AT_DTYPES:
            raise NotImplementedError(f"CuPy has no {name}")
        target, allowed = memory(a, name), differences.AT_DTYPES[self.__name__]
        if target.dtype.name not in allowed:
            raise TypeError(f"{name}: CuPy takes {', '.join(allowed)}, not {target.dtype}")
        values = cast(b._memory, target.dtype) if isinstance(b, DeviceArray) else upload(b, target.dtype)
        with np.errstate(all="ignore"):
            self._numpy.at(target, host_index(target.shape, indices), values)

    def reduce(
        self, array: DeviceArray, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        return self._fold(differences.REDUCE, array, axis, dtype, out, keepdims)

    def accumulate(self, array: DeviceArray, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        return self._fold(differences.ACCUMULATE, array, axis, dtype, out)

    @capturable
    def reduceat(self, array: DeviceArray, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        if self.__name__ != "add":
            raise NotImplementedError(f"CuPy has reduceat for add, not for {self.__name__}")
        starts = indices._memory if isinstance(indices, DeviceArray) else upload(indices)
        target = None if out is None else memory(out, "add.reduceat(out)")
        return to_device(np.add.reduceat(memory(array, "add.reduceat"), starts, axis, dtype, target), [out])

    def _fold(self, functions: dict[str, str], *args: Any) -> Any:
        if self.__name__ not in functions:
            raise NotImplementedError(f"CuPy has reduce and accumulate for add and multiply, not for {self.__name__}")
        name = functions[self.__name__]
        return entry(name).wrap(implementation(name))(*args)
