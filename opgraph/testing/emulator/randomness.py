"""Stands in for `cupy.random`: NumPy's distributions, with CuPy's `dtype` argument. The numbers drawn differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph.testing.emulator import api
from opgraph.testing.emulator.entries import entry

_SHARED_STATE = np.random.RandomState()
_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}


def sampler(name: str, source: object = _SHARED_STATE) -> Callable[..., Any]:
    """What computes a function or a method of `cupy.random`, from NumPy's generator `source`."""
    method = name.rpartition(".")[2]
    draw = getattr(source, _ALIASES.get(method, method))

    def sample(*args: Any, dtype: Any = None, **options: Any) -> Any:
        drawn = draw(*args, **options)
        if drawn is None or isinstance(drawn, bytes):
            return drawn
        array = np.asarray(drawn, dtype)
        if method in ("rand", "random", "random_sample", *_ALIASES):  # rounding must not reach 1
            return np.minimum(array, np.nextafter(array.dtype.type(1), array.dtype.type(0)))
        return array

    return sample


class _Source:
    _numpys: object

    def __getattr__(self, method: str) -> Callable[..., Any]:
        name = f"random.{type(self).__name__}.{method}"
        if name not in api.FUNCTIONS:
            raise AttributeError(f"CuPy has no cupy.{name}")
        return entry(name).wrap(sampler(name, self._numpys))


class RandomState(_Source):
    def __init__(self, seed: int | None = None, method: int | None = None) -> None:
        self._numpys = np.random.RandomState(None if seed is None else np.random.MT19937(seed))


class Generator(_Source):
    def __init__(self, bit_generator: Any) -> None:
        self._numpys = np.random.default_rng(bit_generator)


MEMBERS: dict[str, Any] = {
    "Generator": Generator,
    "RandomState": RandomState,
    "default_rng": lambda seed=None: seed if isinstance(seed, Generator) else Generator(seed),
    **dict.fromkeys(("MRG32k3a", "Philox4x3210", "XORWOW"), np.random.Philox),
}
