"""Dense peak TFLOP/s from NVIDIA's data sheets, which MFU is measured against."""

import re
from typing import NamedTuple


class Peak(NamedTuple):
    half: float
    tf32: float
    fp32: float


# The first pattern that matches wins. Slices of a GPU (MIG, vGPU) match none.
PEAKS = (
    (r"H(100|200) NVL", Peak(835, 417.5, 60)),
    (r"H100 PCIe", Peak(756, 378, 51)),
    (r"H100( 80GB HBM3|[ -]SXM.*)|H200", Peak(989, 494.7, 67)),
    (r"A100[ -].*", Peak(312, 156, 19.5)),
    (r"L40S", Peak(362, 183, 91.6)),
    (r"L4", Peak(121, 60, 30.3)),
    (r"B200", Peak(2250, 1100, 75)),
)


def peak_tflops(device_name: str | None, dtype: str, tf32: bool) -> float | None:
    """One device's peak for matrix products in `dtype`, or None for an unknown device."""
    name = (device_name or "").removeprefix("NVIDIA ")
    for pattern, peak in PEAKS:
        if re.fullmatch(pattern, name) and "MIG" not in name:
            return peak.half if dtype != "float32" else peak.tf32 if tf32 else peak.fp32
    return None
