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
    tf32: float | None
    fp32: float | None
    gb_per_s: float | None


# The first pattern that matches wins. Slices of a GPU (MIG, vGPU) match none.
PEAKS = (
    (r"H100 NVL", Peak(835, 417.5, 60, 3900)),
    (r"H200 NVL", Peak(835, 417.5, 60, 4800)),
    (r"H100 PCIe", Peak(756, 378, 51, 2000)),
    (r"H100( 80GB HBM3|[ -]SXM.*)", Peak(989, 494.7, 67, 3350)),
    (r"H200", Peak(989, 494.7, 67, 4800)),
    (r"A100-SXM4-80GB", Peak(312, 156, 19.5, 2039)),
    (r"A100[ -]80GB.*", Peak(312, 156, 19.5, 1935)),
    (r"A100-(SXM4|PCIE)-40GB", Peak(312, 156, 19.5, 1555)),
    (r"L40S", Peak(362, 183, 91.6, 864)),
    (r"L4", Peak(121, 60, 30.3, 300)),
    (r"B200", Peak(2250, 1100, 75, 8000)),
    # From compute/accelerator/README.md of github.com/stas00/ml-engineering.
    (r"GH200 14[14]G.*", Peak(989, 494.5, 67, 4800)),
    (r"GH200( .*)?", Peak(989, 494.5, 67, 4000)),
    (r"B300( .*)?", Peak(2250, 1125, 80, 8000)),
    (r"GB200", Peak(2500, 1250, 80, 8000)),
    (r"GB300", Peak(2500, 1250, 80, None)),
    (r"AMD Instinct MI300X", Peak(1300, 653.7, 163.4, 5300)),
    (r"AMD Instinct MI325X", Peak(1300, 653.7, 163.4, 6000)),
    (r"AMD Instinct MI355X", Peak(2500, None, 157.3, 8000)),
    # From torchtitan/tools/utils.py of github.com/pytorch/torchtitan.
    (r"H20", Peak(148, None, None, None)),
    (r"RTX A6000", Peak(154.85, None, None, None)),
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
