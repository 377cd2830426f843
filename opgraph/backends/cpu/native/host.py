"""What the compiled code needs to know of this processor."""

from __future__ import annotations

import functools
import os

import attrs


@attrs.frozen
class Host:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @functools.cached_property
    def lanes(self) -> int:
        """How many float32 fit in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @functools.cached_property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")


@functools.cache
def host() -> Host:
    """Numba's own variables choose another target, such as the oldest processor that shares a cache."""
    import llvmlite.binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu else llvm.get_host_cpu_features().flatten())
    return Host(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)
