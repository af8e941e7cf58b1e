"""What stays the same from one operator to the next in a process."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...measure import nvml
from ...measure.compilation import CompileWatch
from ...measure.exceptions import describe_exception
from ...measure.heartbeat import Heartbeat
from ...measure.machine import describe_rank
from ...measure.telemetry import Telemetry
from ...results.records import Status
from ...workloads.ops.base import Unsupported
from ...workloads.ops.packages import PACKAGES, package_of
from .timers import Cache

# How torch says that an operator does not take a dtype, or that a back end does not take a case.
_NOT_OFFERED = re.compile(
    r"not implemented for '|No available kernel|No viable backend|is not supported (for|on)"
    r"|not supported for complex|does not support (complex|bool|backward on CPU)"
    r"|Tensors of supported devices"
)


class DeviceLost(RuntimeError):
    """CUDA is unusable in this process, after an illegal access or a device-side assert."""


class OperatorContext:
    """In a worker it has a `heartbeat` and logs tracebacks, and under `bench` neither."""

    def __init__(
        self, device: torch.device, heartbeat: Heartbeat | None = None, files: Path | None = None
    ) -> None:
        self.files = files
        self.device, self.cache = device, Cache(device)
        self.heartbeat = heartbeat or Heartbeat()
        self.compiler = None if heartbeat is None else CompileWatch(heartbeat)
        self.blank = describe_rank(0, device)
        self._gpu = nvml.Device(self.blank.device_uuid) if self.blank.device_uuid else None

    @contextmanager
    def sampled(self) -> Iterator[dict[str, Any]]:
        """Afterwards it holds fields of a RankResult. Interleaved variants have no power each."""
        found: dict[str, Any] = {}
        with Telemetry(self._gpu) as telemetry:
            yield found
            found |= self._gpu.clocks() if self._gpu else {}
        found |= telemetry.reading.health()

    def compile_s(self) -> float:
        return self.compiler.seconds if self.compiler else 0.0

    @contextmanager
    def first_call(self, variant: str) -> Iterator[None]:
        """A package builds and tunes its kernels in the first call, which is no hang."""
        self.heartbeat.set_compiling(package_of(variant) in (*PACKAGES, "thunder"))
        try:
            yield
        finally:
            self.heartbeat.set_compiling(False)
            self.heartbeat.tick()

    def explain(self, error: BaseException) -> tuple[Status, str]:
        """The status and reason for an exception, unless the process cannot go on after it."""
        if isinstance(error, Unsupported):
            return "skipped", f"{str(error)[0].upper()}{str(error)[1:]}."
        if self.compiler is not None:
            traceback.print_exception(error)
        if self.device.type == "cuda":
            try:
                # Drawing a number also fails after a graph capture that was cut short.
                torch.rand(1, device=self.device).item()
            except RuntimeError:
                raise DeviceLost(describe_exception(error).text) from error
        raised = describe_exception(error)
        place = f" (at {raised.place})" if raised.place else ""
        if not raised.out_of_memory and _NOT_OFFERED.search(raised.text):
            return "skipped", f"torch does not offer it for these inputs: {raised.text}"
        return "oom" if raised.out_of_memory else "error", raised.text + place
