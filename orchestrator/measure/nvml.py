"""Reads from NVML, and never writes. Where it has no answer, the answer is None."""

from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from ..results.metrics import largest, smallest

# The bits of nvmlClocksEventReasons that mean the GPU is being held back.
THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class Health(NamedTuple):
    """The ECC errors are counted since the driver was loaded."""

    temperature_c: int | None
    sm_clock_mhz: int | None
    throttle_reasons: list[str] | None
    ecc_corrected: int | None
    ecc_uncorrected: int | None
    processes: int | None

    def worse(self, other: "Health") -> "Health":
        """The worse value of each field."""
        known = [own for own in (self.throttle_reasons, other.throttle_reasons) if own is not None]
        reasons = [name for name in THROTTLE_REASONS.values() if any(name in own for own in known)]
        return Health(
            largest([self.temperature_c, other.temperature_c]),
            smallest([self.sm_clock_mhz, other.sm_clock_mhz]),
            reasons if known else None,
            largest([self.ecc_corrected, other.ecc_corrected]),
            largest([self.ecc_uncorrected, other.ecc_uncorrected]),
            largest([self.processes, other.processes]),
        )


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
        return {
            "sm_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "max_sm_clock_mhz": self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
        }

    def health(self) -> Health:
        bits = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        reasons = [name for bit, name in THROTTLE_REASONS.items() if (bits or 0) & bit]
        errors = pynvml.nvmlDeviceGetTotalEccErrors
        return Health(
            self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            None if bits is None else reasons,
            self._ask(errors, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
            self._ask(errors, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
            self.processes(),
        )

    def energy_j(self) -> float | None:
        """Since the driver was loaded."""
        millijoules = self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else millijoules / 1e3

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
