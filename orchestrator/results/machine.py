"""What the planner knows about the machine that will run a case, and its GPUs' data sheets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


def asks_for_interpreter(environ: Mapping[str, str]) -> bool:
    """Reads TRITON_INTERPRET as Triton does."""
    return environ.get("TRITON_INTERPRET", "").lower() in ("1", "y", "yes", "on", "true")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    pci_bus_id: str | None = None
    nvlinks: int | None = None
    uuid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One node, as a process that has imported torch sees it."""

    host: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...]
    why_no_gpu: str | None
    driver: str | None
    # python, torch, cuda, cudnn, nccl, triton and the optional packages; None for what is absent.
    versions: dict[str, str | None]
    cpp_compiler: str | None
    # The names of the devices that torch.accelerator has, of whichever vendor.
    accelerators: tuple[str, ...] = ()
    interprets_triton: bool = False


class Peak(NamedTuple):
    half: float
    tf32: float
    fp32: float
    gb_per_s: float


# The first pattern that matches wins. Slices of a GPU (MIG, vGPU) match none.
PEAKS = (
    (r"H100 NVL", Peak(835, 417.5, 60, 3900)),
    (r"H200 NVL", Peak(835, 417.5, 60, 4800)),
    (r"H100 PCIe", Peak(756, 378, 51, 2000)),
    (r"H100( 80GB HBM3|[ -]SXM.*)", Peak(989, 494.7, 67, 3350)),
    (r"H200", Peak(989, 494.7, 67, 4800)),
    (r"A100-SXM4-80GB", Peak(312, 156, 19.5, 2039)),
    (r"A100[ -]80GB.*", Peak(312, 156, 19.5, 1935)),
    (r"A100[ -].*", Peak(312, 156, 19.5, 1555)),
    (r"L40S", Peak(362, 183, 91.6, 864)),
    (r"L4", Peak(121, 60, 30.3, 300)),
    (r"B200", Peak(2250, 1100, 75, 8000)),
)


def peak_tflops(device_name: str | None, dtype: str, tf32: bool) -> float | None:
    """One device's peak for matmuls in `dtype`, or None if it is not known."""
    if (peak := _find(device_name)) is None:
        return None
    single = peak.tf32 if tf32 else peak.fp32
    by_dtype = {"float16": peak.half, "bfloat16": peak.half, "float8_e4m3fn": 2 * peak.half}
    return (by_dtype | {"float32": single, "complex64": single}).get(dtype)


def peak_gb_per_s(device_name: str | None) -> float | None:
    peak = _find(device_name)
    return None if peak is None else peak.gb_per_s


def _find(device_name: str | None) -> Peak | None:
    name = (device_name or "").removeprefix("NVIDIA ")
    matches = (peak for pattern, peak in PEAKS if re.fullmatch(pattern, name))
    return None if "MIG" in name else next(matches, None)
