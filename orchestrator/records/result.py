"""One line of results.jsonl. docs/results.md describes every field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from .case import Case

SCHEMA = 1
# With fewer timed steps, a null `straggler_rank` means unknown and not none.
MIN_STRAGGLER_STEPS = 3

Status = Literal["ok", "skipped", "incorrect", "oom", "error", "crashed", "timeout"]
FAILURES = ("incorrect", "oom", "error", "crashed", "timeout")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


NOT_TIMED = "Triton's interpreter ran its kernels, so it has no time and no memory."
_TRUE_IF_INTERPRETED = (
    "rank", "host", "device", "device_name", "device_uuid", "threads", "parameters", "blocks",
    "executor_stats", "graphs", "graph_breaks", "recompiles", "warmup_losses", "final_loss",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class RankResult:
    """What one rank measured. A figure that was not measured is None."""

    rank: int
    host: str | None = None
    device: str | None = None
    device_name: str | None = None
    device_uuid: str | None = None
    threads: int | None = None
    interpreted: bool = False
    step_ms: list[float] = field(default_factory=list)
    host_ms: list[float] = field(default_factory=list)
    wait_ms: list[float] | None = None
    launch_ms: float | None = None
    end_to_end_ms: float | None = None
    kernels: list[dict[str, Any]] | None = None
    profile: dict[str, Any] | None = None
    extra_device_bytes: int | None = None
    extra_host_bytes: int | None = None
    bytes_per_step: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_resident_bytes: int | None = None
    setup_peak_bytes: int | None = None
    alloc_retries: int | None = None
    construct_s: float | None = None
    wrap_s: float | None = None
    first_step_s: float | None = None
    compile_s: float | None = None
    compile_cache: str | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    executor_stats: dict[str, Any] | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    compute_ms: float | None = None
    collectives: list[dict[str, Any]] | None = None
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    activation_bytes: int | None = None
    group: int | None = None
    transports: list[str] | None = None
    gpu_processes: int | None = None
    parameters: int | None = None
    blocks: dict[str, int] | None = None
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    flops_per_step: int | None = None
    # A loss that is not finite is stored as null.
    warmup_losses: list[float | None] | None = None
    final_loss: float | None = None
    sm_clock_mhz: float | None = None
    max_sm_clock_mhz: float | None = None
    throttle_reasons: list[str] | None = None
    warnings: list[str] = field(default_factory=list)
    stack: list[str] | None = None

    def as_interpreted(self) -> "RankResult":
        """Without any time or memory, which would be the interpreter's."""
        kept = {name: getattr(self, name) for name in _TRUE_IF_INTERPRETED}
        return RankResult(**kept, warnings=[*self.warnings, NOT_TIMED], interpreted=True)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The job's figures. A figure that was not measured is None."""

    step_ms_mean: float | None = None
    step_ms_median: float | None = None
    step_ms_std: float | None = None
    step_ms_min: float | None = None
    step_ms_p10: float | None = None
    step_ms_p90: float | None = None
    step_ms_p99: float | None = None
    step_ms_max: float | None = None
    host_ms_median: float | None = None
    launch_ms: float | None = None
    end_to_end_ms: float | None = None
    step_ms_median_low: float | None = None
    step_ms_median_high: float | None = None
    reference: str | None = None
    speedup: float | None = None
    bytes_per_step: int | None = None
    gb_per_s: float | None = None
    peak_gb_per_s: float | None = None
    roofline_share: float | None = None
    extra_device_bytes: int | None = None
    extra_host_bytes: int | None = None
    pace_rank: int | None = None
    tokens_per_s: float | None = None
    tokens_per_s_per_device: float | None = None
    samples_per_s: float | None = None
    flops_per_step: int | None = None
    tflops_per_s: float | None = None
    tflops_per_s_per_device: float | None = None
    peak_tflops: float | None = None
    mfu: float | None = None
    parameters: int | None = None
    final_loss: float | None = None
    straggler_rank: int | None = None
    straggler_excess_ms: float | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_resident_bytes: int | None = None
    alloc_retries: int | None = None
    construct_s: float | None = None
    wrap_s: float | None = None
    first_step_s: float | None = None
    compile_s: float | None = None
    compile_cache: str | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    compute_ms: float | None = None
    bubble_ms: float | None = None
    exposed_ms: float | None = None
    collectives: dict[str, dict[str, int]] | None = None
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    activation_bytes: int | None = None
    forecast_communication_ms: float | None = None
    forecast_step_ms_low: float | None = None
    forecast_step_ms_high: float | None = None
    forecast_tokens_per_s_low: float | None = None
    forecast_tokens_per_s_high: float | None = None
    forecast_samples_per_s_low: float | None = None
    forecast_samples_per_s_high: float | None = None
    forecast_mfu_low: float | None = None
    forecast_mfu_high: float | None = None
    bus_gb_per_s: float | None = None
    slow_ranks: list[int] | None = None


@dataclass(frozen=True)
class Failure:
    """Why a case gave no figures. `rank` is None where no single rank is at fault."""

    status: Status
    reason: str
    rank: int | None = None
    # After a hang: each rank's Python frames, innermost first, and the dump for its log.
    stacks: Mapping[int, list[str]] = field(default_factory=dict)
    dumps: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Result:
    schema: int = SCHEMA
    id: str
    replicate: int = 0
    status: Status
    reason: str | None = None
    failed_rank: int | None = None
    shared_device: bool
    emulated: bool = False
    interpreted: bool = False
    started_at: str
    arguments: Sequence[str] | None = None
    reused_workers: bool = False
    # For an operator: the planned group's `id`, and the `members` that it turned out to have.
    group: Mapping[str, Any] | None = None
    case: Case
    ranks: list[RankResult]
    summary: Summary
    check: Mapping[str, Any] | None = None
    graph_report: Mapping[str, Any] | None = None
    warnings: list[str]
    environment: dict[str, Any]
