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
        return 16 if self.has("avx512f") else 8 if self.has("avx") or self.has("avx2") else 4

    @functools.cached_property
    def has_vnni(self) -> bool:
        """Whether one instruction adds four products of bytes to each int32 of a register."""
        return self.has("avx512vnni") or self.has("avxvnni")

    @functools.cached_property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")


@functools.cache
def host() -> Host:
    """Returns the processor to compile for. Numba's variables change it exactly as they change Numba's."""
    import llvmlite.binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else _own_features()
    return Host(llvm.get_process_triple(), cpu, features)


def _own_features() -> str:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    if os.environ.get("NUMBA_ENABLE_AVX") != "0" or not features.get("avx"):
        return str(features.flatten())
    features.update({name: False for name in features if name.startswith(("avx", "f16c"))})
    return f"{features.flatten()},-avx"  # last, so that it also turns off the features that imply it
