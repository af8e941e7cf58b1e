"""Puts a worker back between two cases, so that the second measures as it would alone."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import torch_internals
from .memory import forget_memory

# Small caches, such as a constant or a random generator's state, are not worth new workers.
SPARE_BYTES = 2**16


# Is given each model that a case builds.
OnBuilt = Callable[[nn.Module], None]


class Leftover(RuntimeError):
    """Something of the last case cannot be removed. The next one needs new workers."""


class ProcessState:
    """Remembers the process as it was before its first case."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._switches = [(write, read()) for read, write in _switches()]
        self._allocated_bytes = self._allocated()
        self._parts: list[weakref.ref[nn.Module]] = []

    def keep_track_of(self, module: nn.Module) -> None:
        self._parts += map(weakref.ref, module.modules())

    def reset(self, communicated: bool) -> None:
        if left := self.clear(communicated):
            raise Leftover(f"The last case {left}, so new workers take over.")

    def clear(self, communicated: bool) -> str | None:
        """Says what could not be removed, if anything."""
        torch_internals.reset_compiler()
        for write, value in self._switches:
            write(value)
        gc.unfreeze()
        gc.collect()
        # Each later collection would walk all of torch's objects again.
        gc.freeze()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            if communicated:
                torch_internals.release_collectives(self._device)
            torch_internals.free_matmul_workspaces()
        torch.clear_autocast_cache()
        forget_memory(self._device)
        self._parts = [part for part in self._parts if part() is not None]
        if self._parts:
            return "has a model that is still in use"
        extra = self._allocated() - self._allocated_bytes
        return f"left {extra:,} bytes behind" if extra > SPARE_BYTES else None

    def _allocated(self) -> int:
        return 0 if self._device.type == "cpu" else torch.accelerator.memory_allocated(self._device)


def _switches() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and set what a model's code is apt to change. TF32 is set by every case."""
    cuda, cudnn, cpu = torch.backends.cuda, torch.backends.cudnn, torch.device("cpu")

    def attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)

    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda d: torch.set_default_device(d if d != cpu else None)),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.are_deterministic_algorithms_enabled, torch_internals.set_deterministic),
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        (cuda.math_sdp_enabled, cuda.enable_math_sdp),
        *(attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
        attribute(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        *torch_internals.compiler_switches(),
    ]
