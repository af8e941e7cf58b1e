"""NVTX ranges, so that Nsight Systems and Nsight Compute capture only the timed steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ..results.warnings import warning

ATTACHED = warning("nsight", "Nsight was attached, so the times include its overhead.")
_SIGNS = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "CUDA_INJECTION64_PATH")


def nsight_is_attached() -> bool:
    return any(map(os.getenv, _SIGNS))


@contextmanager
def measured(device: torch.device) -> Iterator[None]:
    """The block must wait for the device before it ends."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.profiler.start()
    # Unlike a pushed range, this one also covers autograd's thread.
    handle = torch.cuda.nvtx.range_start("measured")
    try:
        yield
    finally:
        torch.cuda.nvtx.range_end(handle)
        torch.cuda.profiler.stop()


def ranges(device: torch.device) -> Callable[[str], AbstractContextManager[object]]:
    """What names a block. With nobody to read the name it does nothing."""
    if device.type == "cuda" and nsight_is_attached():
        return lambda name: torch.cuda.nvtx.range("{}", name)
    return nullcontext
