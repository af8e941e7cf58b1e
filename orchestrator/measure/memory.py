"""Peak memory between two points of a run."""

import ctypes
import gc
import resource
from pathlib import Path

import torch


class MemoryWatch:
    """Starts the peaks afresh. Neither that nor reading them waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._kept = device, (0, 0)
        if device.type != "cpu":
            self.earlier_peak_bytes = torch.accelerator.max_memory_allocated(device)
            torch.accelerator.reset_peak_memory_stats(device)
        else:
            self.earlier_peak_bytes = _peak_resident_bytes()
        self.resident_was_reset = _reset_peak_resident()

    def keep(self) -> None:
        """Before someone else resets the device's peaks."""
        if self._device.type != "cpu":
            stats = torch.accelerator.memory_stats(self._device)
            allocated, reserved = self._kept
            self._kept = (
                max(allocated, stats["allocated_bytes.all.peak"]),
                max(reserved, stats["reserved_bytes.all.peak"]),
            )

    def peaks(self) -> dict[str, int | None]:
        """Fields of a RankResult."""
        if self._device.type == "cpu":
            return {"peak_resident_bytes": _peak_resident_bytes()}
        self.keep()
        return {
            "peak_allocated_bytes": self._kept[0] + _idle_graph_bytes(self._device),
            "peak_reserved_bytes": self._kept[1],
            "peak_resident_bytes": _peak_resident_bytes() if self.resident_was_reset else None,
        }


def forget_memory(device: torch.device) -> None:
    """Keeps what has run so far out of later peaks: both allocators hold on to freed memory."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    MemoryWatch(device)


def _idle_graph_bytes(device: torch.device) -> int:
    """Memory that CUDA graphs use on replay, and that the allocator counts as free."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in (torch.cuda.memory_snapshot() if device.type == "cuda" else ())
        if segment["device"] == device.index and tuple(segment["segment_pool_id"]) != (0, 0)
    )


def _reset_peak_resident() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _peak_resident_bytes() -> int:
    return status_bytes("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def status_bytes(name: str) -> int | None:
    """One of the sizes in /proc/self/status, if this kernel reports it."""
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1]) * 1024
    return None
