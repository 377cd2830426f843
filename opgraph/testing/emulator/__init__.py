"""A GPU on the host: the real backend's code, with a stand-in for CuPy and g++ in place of NVRTC."""

from opgraph.backends.gpu.device import GpuDevice
from opgraph.testing.emulator import standin
from opgraph.testing.emulator.addresses import EmulationError
from opgraph.testing.emulator.host_compiler import compile_for_host, thread_order
from opgraph.testing.emulator.transfers import Transfers, count_transfers

__all__ = ["EmulatedDevice", "EmulationError", "Transfers", "count_transfers", "thread_order"]


class EmulatedDevice(GpuDevice):
    name = "gpu-emulated"

    def __init__(self) -> None:
        super().__init__(standin.xp, compile_for_host)

    def versions(self) -> dict[str, str]:
        return {"Card": "none; it is emulated on the host"}
