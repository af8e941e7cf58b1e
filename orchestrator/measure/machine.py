"""Describes the machine that this process runs on."""

import importlib.metadata
import importlib.util
import math
import os
import platform
import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ..display.text import ranges
from ..errors import did_you_mean
from ..results.machine import Gpu, Machine, asks_for_interpreter
from ..results.records import RankResult
from ..workloads.ops.packages import MODEL_PACKAGES, PACKAGES
from ..workloads.ops.pointwise import find_function, function_names
from . import numa, nvml

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def probe_machine() -> Machine:
    gpus = tuple(map(_gpu, range(torch.cuda.device_count()))) if torch.cuda.is_available() else ()
    driver = nvml.driver_version()
    return Machine(
        host=socket.gethostname(),
        cpu=cpu_name(),
        cores=_cores(),
        memory_bytes=min([psutil.virtual_memory().total, *memory_limits()]),
        gpus=gpus,
        why_no_gpu=None if gpus else _why_no_gpu(driver),
        driver=driver,
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "cudnn": str(torch.backends.cudnn.version()) if gpus else None,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if gpus else None,
            **{name: _version(*own[:2]) for name, own in {**PACKAGES, **MODEL_PACKAGES}.items()},
            "triton": _version("triton", "triton", "pytorch-triton"),
        },
        cpp_compiler=shutil.which(os.getenv("CXX", "g++")),
        accelerators=tuple(map(_accelerator_name, range(torch.accelerator.device_count()))),
        interprets_triton=asks_for_interpreter(os.environ),
    )


def unknown_function(names: Iterable[str]) -> str | None:
    """The refusal for the first of `names` that torch does not have."""
    for name in names:
        if find_function(name.removesuffix("_")) is None:
            return f"torch has no function called {name}.{did_you_mean(name, function_names())}"
    return None


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == "model name" and value.strip() != "unknown":
                return value.strip()
    return platform.machine()


def _accelerator_name(index: int) -> str:
    kind = torch.accelerator.current_accelerator()
    name = getattr(torch.get_device_module(kind), "get_device_name", None)
    return name(index) if name else str(kind)


def _gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    device = nvml.Device(str(properties.uuid))
    return Gpu(
        name=properties.name,
        memory_bytes=properties.total_memory,
        capability=(properties.major, properties.minor),
        pci_bus_id=device.pci_bus_id(),
        nvlinks=device.nvlinks(),
        uuid=str(properties.uuid),
    )


def _why_no_gpu(driver: str | None) -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA"
    if driver is None:
        return "no NVIDIA driver is loaded"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return f"CUDA_VISIBLE_DEVICES='{os.environ['CUDA_VISIBLE_DEVICES']}' shows none that works"
    return f"torch's CUDA {torch.version.cuda} finds none with driver {driver}"


def _version(module: str, *distributions: str) -> str | None:
    if (spec := importlib.util.find_spec(module)) is None:
        return None
    for distribution in distributions:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    # Any folder of that name would pass for a namespace package.
    return spec.origin and "unknown"


def _cores() -> int:
    """The cores that this process may use. In a container that is often fewer than it sees."""
    quotas = _cgroup_limits("cpu.max") + _cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    allowed = (math.ceil(quota / period) for quota, period in quotas if quota > 0)
    return min([len(os.sched_getaffinity(0)), *allowed])


def memory_limits() -> list[int]:
    """In bytes: those of a container, a Slurm job and its step."""
    return [
        own[0] for own in _cgroup_limits("memory.max") + _cgroup_limits("memory.limit_in_bytes")
    ]


def describe_rank(rank: int, device: torch.device) -> RankResult:
    """Where this process runs, with nothing measured yet."""
    uuid = None
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, uuid = properties.name, str(properties.uuid)
    else:
        name = cpu_name() if device.type == "cpu" else _accelerator_name(device.index)
    own = RankResult(rank=rank, host=socket.gethostname(), threads=torch.get_num_threads())
    own = own.replace(cpus=ranges(sorted(os.sched_getaffinity(0))), numa_node=numa.own_node())
    return own.replace(device=str(device), device_name=name, device_uuid=uuid)


def _cgroup_limits(*names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup from this process's own up to the root."""
    found, controller = [], names[0].partition(".")[0]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        # Version 2 has one tree, and version 1 has one for each controller.
        if not controllers or controller in controllers.split(","):
            top, path = CGROUP / (controllers and controller), Path(own.lstrip("/"))
            for level in (path, *path.parents):
                # A file is missing, or says `max`, where there is no limit.
                with suppress(OSError, ValueError):
                    texts = ((top / level / name).read_text() for name in names)
                    found.append([int(word) for text in texts for word in text.split()])
    return found
