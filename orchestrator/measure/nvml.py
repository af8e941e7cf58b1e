"""Reads from NVML, and never writes. Where it has no answer, the answer is None."""

from contextlib import suppress
from typing import Any

import pynvml

# The bits of nvmlClocksEventReasons that mean the GPU is being held back.
THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


class Device:
    def __init__(self, uuid: str) -> None:
        self._handle = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def clocks(self) -> dict[str, Any]:
        """Fields of a RankResult, as they are at this moment."""
        bits = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return {
            "sm_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "max_sm_clock_mhz": self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            "throttle_reasons": None
            if bits is None
            else [name for bit, name in THROTTLE_REASONS.items() if bits & bit],
        }

    def busy_samples(self, since_us: int) -> list[tuple[int, int]]:
        """Each has a time of the system's clock, and in what percentage of it a kernel ran."""
        found = self._ask(
            pynvml.nvmlDeviceGetSamples, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since_us
        )
        return [(own.timeStamp, own.sampleValue.uiVal) for own in found[1]] if found else []

    def processes(self) -> int | None:
        """How many have a context on it. In a container their ids would be another namespace's."""
        found = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return len(found) if found else None

    def pci_bus_id(self) -> str | None:
        info = self._ask(pynvml.nvmlDeviceGetPciInfo)
        return None if info is None else str(info.busId)

    def nvlinks(self) -> int | None:
        """The number of active NVLink links."""
        links = range(pynvml.NVML_NVLINK_MAX_LINKS)
        states = [self._ask(pynvml.nvmlDeviceGetNvLinkState, link) for link in links]
        return None if all(state is None for state in states) else sum(map(bool, states))

    def _ask(self, query: Any, *arguments: Any) -> Any:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return query(self._handle, *arguments)
        return None
