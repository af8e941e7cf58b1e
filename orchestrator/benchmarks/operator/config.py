"""The settings of an operator benchmark."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ...settings.common import PROFILE, Auto, CommonConfig
from ...settings.shapes import as_shapes
from ...settings.training import Precision
from ...workloads.base import setting
from ...workloads.ops.base import Shape
from ...workloads.ops.specs import OpSpec

TimerName = Literal["auto", "kernel", "events", "graph", "host", "wall"]
Dtype = Literal[
    "bfloat16", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool",
    "complex64", "complex128",
]  # fmt: skip
ColumnName = Literal[
    "time", "interval", "host", "end_to_end", "speedup", "bandwidth", "flops", "roofline", "memory",
    "host_memory", "error", "compile", "kernels",
]  # fmt: skip
DEFAULT_COLUMNS = (
    "time", "host", "speedup", "bandwidth", "flops", "roofline", "memory", "host_memory",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Timer:
    name: TimerName = setting("auto", "The timer.")
    cache: Literal["auto", "cold", "hot"] = setting(
        "auto", "cold empties the last-level cache before each call. auto: cold on a GPU."
    )
    kernels: str | None = setting(None, "Count only kernels whose names contain this text.")
    time_s: float | None = setting(None, "Sample each variant for this long.", above=0)
    target_error: float | None = setting(
        None,
        "Sample until the median's 95% interval is within this share of it, or for time_s (10 s).",
        above=0,
        maximum=1,
    )
    pause_ms: float = setting(0.0, "Untimed pause before each call.", minimum=0, maximum=60_000)


@dataclass(frozen=True, kw_only=True)
class OperatorConfig(CommonConfig):
    op: OpSpec
    timer: Timer = field(default_factory=Timer)
    precision: Precision = field(default_factory=Precision)

    shapes: tuple[Shape, ...] | None = setting(
        None, "For example [[1024,1024],[4096,4096]].", parse=as_shapes, takes="a list of shapes"
    )
    shapes_file: str | None = setting(None, "A YAML, JSON, CSV or TSV file of shapes.")
    level: Literal["core", "comprehensive"] = setting("core", "Which built-in shapes to use.")
    ndim: tuple[int, ...] | None = setting(None, "Keep shapes with so many dimensions.", minimum=0)
    min_elements: int | None = setting(None, "Drop shapes with fewer elements.", minimum=0)
    max_elements: int | None = setting(None, "Drop shapes with more elements.", minimum=1)
    max_shapes: int | None = setting(None, "Keep this many shapes, evenly spread.", minimum=1)
    dtypes: tuple[Dtype, ...] | None = setting(None, "null: bfloat16 on a GPU, float32 on CPU.")
    variants: tuple[str, ...] | None = setting(None, "null: all that this machine can run.")
    skip_variants: tuple[str, ...] = setting((), "Variants to leave out.")
    phase: Literal["forward", "inference", "backward", "forward_backward"] = setting(
        "forward", "What one timed call is."
    )
    warmup: int | Auto = setting("auto", "Untimed calls. auto: at least two, and 2 ms.", minimum=1)
    steps: int | Auto = setting("auto", "Timed calls. auto: see timer.target_error.", minimum=1)
    metrics: tuple[ColumnName, ...] = setting(DEFAULT_COLUMNS, "The table's columns.")
    profile: bool = setting(False, PROFILE)
    peak_gb_per_s: float | None = setting(
        None, "The device's memory bandwidth. null: the data sheet's, if known.", above=0
    )
