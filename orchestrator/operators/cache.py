"""Empties the last-level cache."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

DEFAULT_CPU_CACHE_BYTES = 64 * 2**20


class Cache:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def size_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.get_device_properties(self._device).L2_cache_size
        with suppress(OSError, ValueError):
            files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
            return max(int(file.read_text().strip().removesuffix("K")) for file in files) * 1024
        return DEFAULT_CPU_CACHE_BYTES

    @cached_property
    def _buffer(self) -> torch.Tensor:
        return torch.empty(2 * self.size_bytes // 4, dtype=torch.float32, device=self._device)

    def flush(self) -> None:
        # Written and then read: dirty lines would be written back at the next kernel's cost.
        self._buffer.zero_()
        self._buffer.sum()
