"""The kernel that copies an array, on one device or between the host and another."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.backends.device import Array, Device, Stream
from opgraph.backends.kernel import KernelMod


class _Copy(KernelMod):
    source: Device

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        [array], [target] = inputs, outputs
        target[...] = array if self.source is self.device else self.device.upload(self.source.download(array))


def copier(source: Device, target: Device) -> KernelMod:
    kernel = _Copy()
    kernel.source, kernel.device = source, target
    return kernel
