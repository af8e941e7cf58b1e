"""The metric table: every field of a summary, with all that its readers need to know about it.

Terminal tables, frames, `compare`, the report and search all read this table.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict, get_type_hints

from msgspec import Meta

from ..display.text import MISSING, amount, duration, joined, number, percent
from .case import Record


@dataclass(frozen=True)
class Unit:
    """`show` writes a value with its unit. A policy may give a floor in any of `multiples`."""

    symbol: str
    show: Callable[[Any], str] | None = None
    multiples: Mapping[str, float] = field(default_factory=dict)

    def text(self, value: Any) -> str:
        if value is None:
            return MISSING
        return self.show(value) if self.show else f"{number(value)} {self.symbol}".rstrip()


_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
_BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 1e3, "MB": 1e6, "GB": 1e9}
MS = Unit("ms", duration, {name: seconds * 1e3 for name, seconds in _SECONDS.items()})
_MS_FROM_ZERO = Unit("ms", lambda ms: duration(max(ms, 0)))
SECONDS = Unit("s", lambda value: f"{number(value, 3)} s", _SECONDS)
BYTES = Unit("B", lambda value: amount(round(value)), _BYTES)
JOULES = Unit("J", None, {"mJ": 1e-3, "J": 1.0, "kJ": 1e3})
SHARE = Unit("", percent)
FACTOR = Unit("x", lambda value: f"{number(value, 3)}x")
# The label of a rate is its unit.
PLAIN = Unit("", lambda x: "<0.001" if 0 < x < 0.001 else number(x, 4 if x >= 1 else 2))


@dataclass(frozen=True)
class Gate:
    """Has `compare` judge a metric under `name`. A change counts past `threshold` and `floor`."""

    name: str
    threshold: float
    floor: float = 0.0
    # The verdicts for a rise and for a fall.
    verdicts: tuple[str, str] = ("higher", "lower")
    # Whether a change for the worse fails the gate where the policy gives no threshold.
    fails: bool = True


# Several metrics have each of these gates, and a benchmark's kind says which one counts for a case.
TIME = Gate("time", 0.02, verdicts=("slower", "faster"))
MEMORY = Gate("memory", 0.02, 2**20, ("larger", "smaller"))
COMPILE = Gate("compile", 0.10, 1.0, ("slower", "faster"))
ENERGY = Gate("energy", 0.05, fails=False)


def first(values: Sequence[Any]) -> Any:
    return values[0]


def mean_rate(rates: Sequence[float]) -> float:
    """The harmonic mean, so that a rate is the work over the mean time."""
    return len(rates) / sum(1 / rate for rate in rates) if min(rates) > 0 else fmean(rates)


def largest(values: Sequence[Any]) -> Any:
    return max((value for value in values if value is not None), default=None)


def smallest(values: Sequence[Any]) -> Any:
    return min((value for value in values if value is not None), default=None)


def total(values: Sequence[Any]) -> Any:
    return None if None in values else sum(values)


@dataclass(frozen=True)
class Metric:
    label: str
    unit: Unit
    # How the values of a case's launches combine, and for one of RankMetrics those of its ranks.
    replicates: Callable[[Sequence[Any]], Any]
    ranks: Callable[[Sequence[Any]], Any] | None = None
    # With a direction, a search can take it as its objective.
    better: Literal["lower", "higher"] | None = None
    gate: Gate | None = None
    # The share by which `compare` assumes one launch to differ from the next, if it has only one.
    noise: float = 0.05
    # Whether the function of its name in measure/collectors.py measures it.
    collected: bool = False
    # Launches combine and compare only where this other field is equal.
    within: str | None = None
    # The field with the upper end, if this is the lower end of a range.
    up_to: str | None = None
    # A table leaves it out for a case that has this other metric.
    unless: str | None = None
    help: str = ""
    has_column: ClassVar[bool] = True


class Detail(Metric):
    """A metric that is in the records and frames, and has no column of its own in tables."""

    has_column = False


# `compare` takes ratios and logarithms of these.
Amount = Annotated[float, Meta(ge=0, le=1e18)] | None
Size = Annotated[int, Meta(ge=0)] | None
Real = float | None
Count = int | None

_HELD = Detail("memory", BYTES, max, largest)
_ALLOCATED = Detail("memory", BYTES, max, largest, "lower", MEMORY, noise=0.0)
_SET_UP = Detail("set-up", SECONDS, fmean, largest)
_COMPILER_COUNT = Detail("torch.compile", PLAIN, first, largest)
_STEP = Detail("step time", MS, fmean, better="lower", gate=TIME)
_SPREAD = Detail("step time", MS, fmean)
_FORECAST_RATE = Detail("FORECAST", PLAIN, mean_rate)
_PER_TOKEN = Detail("time per token", MS, fmean)
_FACT = Detail("", PLAIN, first)


class RankMetrics(Record, frozen=True, kw_only=True):
    """What each rank measures. The summary has the same fields, combined over the ranks."""

    peak_allocated_bytes: Annotated[Size, _ALLOCATED] = None
    peak_reserved_bytes: Annotated[Count, _HELD] = None
    peak_resident_bytes: Annotated[Size, replace(_ALLOCATED, noise=0.05)] = None
    extra_device_bytes: Annotated[Count, _ALLOCATED] = None
    extra_host_bytes: Annotated[Size, _ALLOCATED] = None
    parameter_bytes: Annotated[Count, _HELD] = None
    gradient_bytes: Annotated[Count, _HELD] = None
    optimizer_bytes: Annotated[Count, _HELD] = None
    activation_bytes: Annotated[Count, _HELD] = None
    kv_cache_bytes: Annotated[
        Count, Metric("KV cache", BYTES, max, largest, help="Of one rank")
    ] = None
    alloc_retries: Annotated[Count, Detail("retries", PLAIN, first, largest, collected=True)] = None
    memory_growth_bytes: Annotated[Real, Detail("growth per step", BYTES, fmean, largest)] = None
    launch_ms: Annotated[Real, Detail("host time to queue a step", MS, fmean, largest)] = None
    # A rank that waits for another's host looks busy, in a kernel of NCCL's.
    gpu_busy_share: Annotated[Real, Detail("GPU busy", SHARE, fmean, smallest)] = None
    power_w: Annotated[Real, Detail("power", Unit("W"), fmean, total)] = None
    temperature_c: Annotated[Real, Detail("temperature", Unit("C"), max, largest)] = None
    ecc_corrected: Annotated[Count, Detail("corrected ECC errors", PLAIN, sum, total)] = None
    ecc_uncorrected: Annotated[Count, Detail("uncorrected ECC errors", PLAIN, sum, total)] = None
    no_energy: Annotated[str | None, replace(_FACT, ranks=largest)] = None
    expert_load: Annotated[Real, Detail("busiest expert", FACTOR, fmean, largest)] = None
    expert_rank_load: Annotated[Real, Detail("busiest rank's experts", FACTOR, fmean, largest)] = (
        None
    )
    burn_in_windows: Annotated[Count, Detail("windows", PLAIN, first, largest)] = None
    end_to_end_ms: Annotated[Real, Detail("end to end", MS, fmean, largest)] = None
    construct_s: Annotated[Real, _SET_UP] = None
    wrap_s: Annotated[Real, _SET_UP] = None
    first_step_s: Annotated[Real, _SET_UP] = None
    # A mean over a cold and a warm cache would be true of neither.
    compile_s: Annotated[
        Amount,
        Metric("Compile", SECONDS, fmean, largest, "lower", COMPILE, 0.25, within="compile_cache"),
    ] = None
    graphs: Annotated[Count, _COMPILER_COUNT] = None
    graph_breaks: Annotated[Count, _COMPILER_COUNT] = None
    recompiles: Annotated[Count, _COMPILER_COUNT] = None


class Fault(TypedDict):
    """Of one node, or of the link between two."""

    hosts: list[str]
    text: str
    # Of slow pairs.
    gb_per_s: NotRequired[float]


class Traffic(TypedDict):
    count: int
    bytes: int


class Pause(TypedDict):
    count: int
    seconds: float


def _rate(label: str, help: str = "Of the whole job", better: Any = "higher") -> Metric:
    return Metric(label, PLAIN, mean_rate, better=better, help=help)


def _latency(label: str, help: str) -> Metric:
    gate = replace(TIME, name=label.lower())
    return Metric(label, MS, fmean, better="lower", gate=gate, help=help)


def _forecast(label: str, unit: Unit, mean: Any = fmean, unless: str | None = None) -> Metric:
    return Metric(f"FORECAST {label}", unit, mean, unless=unless, help="Not measured")


def _range(label: str, unit: Unit, name: str, unless: str = "forecast_step_ms") -> Metric:
    """It has a column only where there is no single estimate."""
    help = "Between full overlap of communication and none; not measured"
    own = _forecast(label, unit, fmean if unit is MS else mean_rate, unless)
    return replace(own, up_to=name, help=help)


class Summary(RankMetrics, frozen=True, kw_only=True):
    """The metrics of a whole job. What was not measured is None."""

    step_ms_mean: Annotated[Amount, _STEP] = None
    step_ms_median: Annotated[Amount, _STEP] = None
    step_ms_std: Annotated[Real, _SPREAD] = None
    step_ms_min: Annotated[Real, _SPREAD] = None
    step_ms_p10: Annotated[Real, _SPREAD] = None
    step_ms_p90: Annotated[Real, _SPREAD] = None
    step_ms_p99: Annotated[Real, _SPREAD] = None
    step_ms_max: Annotated[Real, _SPREAD] = None
    step_ms_median_low: Annotated[Real, _SPREAD] = None
    step_ms_median_high: Annotated[Real, _SPREAD] = None
    host_ms_median: Annotated[Real, Detail("host time", MS, fmean)] = None
    pace_rank: Annotated[Count, _FACT] = None

    ttft_ms: Annotated[Amount, _latency("TTFT", "Time to the first token")] = None
    tpot_ms: Annotated[Amount, _latency("TPOT", "Time per later output token")] = None
    tpot_ms_p50: Annotated[Real, _PER_TOKEN] = None
    tpot_ms_p90: Annotated[Real, _PER_TOKEN] = None
    tpot_ms_p99: Annotated[Real, _PER_TOKEN] = None
    decode_gb_per_s: Annotated[
        Amount, _rate("Decode GB/s", "Weights and cache, of one rank", None)
    ] = None
    bandwidth_share: Annotated[
        Real, Metric("Of peak", SHARE, mean_rate, help="Decode's share of the memory bandwidth")
    ] = None

    tokens_per_s: Annotated[Amount, _rate("Tokens/s")] = None
    tokens_per_s_per_device: Annotated[Real, _rate("Tokens/s per device", "Of one rank")] = None
    samples_per_s: Annotated[Amount, replace(_rate("Samples/s"), unless="tokens_per_s")] = None
    padding_share: Annotated[Real, Detail("padding", SHARE, fmean)] = None
    mfu: Annotated[Real, Metric("MFU", SHARE, mean_rate, help="Of the dense peak FLOP/s")] = None
    energy_j: Annotated[
        Amount,
        Metric("Energy", JOULES, fmean, better="lower", gate=ENERGY, help="Of a step, on all GPUs"),
    ] = None
    tokens_per_j: Annotated[Amount, _rate("Tokens/J")] = None
    speedup: Annotated[Amount, Metric("Speed-up", FACTOR, fmean, help="Over the reference")] = None
    reference: Annotated[str | None, _FACT] = None
    gb_per_s: Annotated[Amount, _rate("GB/s", "Memory or algorithm bandwidth", None)] = None
    bus_gb_per_s: Annotated[Amount, _rate("Bus GB/s", "As nccl-tests counts it", None)] = None
    tflops_per_s: Annotated[Amount, _rate("TFLOP/s")] = None
    tflops_per_s_per_device: Annotated[Real, Detail("TFLOP/s per device", PLAIN, mean_rate)] = None
    roofline_share: Annotated[Real, Detail("roofline", SHARE, mean_rate)] = None
    peak_tflops: Annotated[Amount, _FACT] = None
    peak_gb_per_s: Annotated[Amount, _FACT] = None
    flops_per_step: Annotated[int | float | None, _FACT] = None
    bytes_per_step: Annotated[Size, _FACT] = None

    parameters: Annotated[Count, _FACT] = None
    final_loss: Annotated[Real, Detail("final loss", PLAIN, fmean)] = None
    compile_cache: Annotated[str | None, _FACT] = None
    straggler_rank: Annotated[Count, _FACT] = None
    straggler_excess_ms: Annotated[Real, Detail("straggler's excess", MS, fmean)] = None
    straggler_cause: Annotated[str | None, _FACT] = None
    bound_by: Annotated[str | None, _FACT] = None
    slow_ranks: Annotated[list[int] | None, _FACT] = None
    faults: Annotated[list[Fault] | None, _FACT] = None
    gated: Annotated[bool | None, _FACT] = None

    data_wait_ms: Annotated[Real, Metric("Input wait", MS, fmean, help="Of the worst rank")] = None
    communication_ms: Annotated[Real, Detail("communication wait", MS, fmean)] = None
    other_ms: Annotated[Real, Detail("other", MS, fmean)] = None
    pauses: Annotated[dict[str, Pause] | None, _FACT] = None
    forward_ms: Annotated[Real, Detail("forward", MS, fmean)] = None
    backward_ms: Annotated[Real, Detail("backward", MS, fmean)] = None
    optimizer_ms: Annotated[Real, Detail("optimizer", MS, fmean)] = None
    bubble_ms: Annotated[Real, Detail("calculated bubble", MS, fmean)] = None
    bubble_share: Annotated[
        Real, Metric("Bubble", SHARE, fmean, help="In which a pipeline's busiest rank is idle")
    ] = None
    compute_ms: Annotated[Amount, replace(_STEP, label="compute")] = None
    exposed_ms: Annotated[Real, Metric("Exposed comm.", _MS_FROM_ZERO, fmean)] = None
    collectives: Annotated[dict[str, Traffic] | None, _FACT] = None

    forecast_step_ms: Annotated[Real, _forecast("step", MS)] = None
    forecast_tokens_per_s: Annotated[Real, _forecast("tokens/s", PLAIN, mean_rate)] = None
    forecast_samples_per_s: Annotated[
        Real, _forecast("samples/s", PLAIN, mean_rate, "forecast_tokens_per_s")
    ] = None
    forecast_mfu: Annotated[Real, _forecast("MFU", SHARE, mean_rate)] = None
    forecast_lost_ms: Annotated[dict[str, float] | None, _FACT] = None
    forecast_timeline: Annotated[dict[str, str] | None, _FACT] = None
    forecast_memory_bytes: Annotated[Count, Detail("FORECAST memory", BYTES, max)] = None
    forecast_fit: Annotated[str | None, _FACT] = None
    train_tokens: Annotated[Real, _FACT] = None
    gpu_hour_price: Annotated[Real, _FACT] = None
    forecast_days: Annotated[Real, _forecast("days", PLAIN)] = None
    forecast_gpu_hours: Annotated[Real, Detail("FORECAST GPU-hours", PLAIN, fmean)] = None
    forecast_cost: Annotated[Real, _forecast("cost", PLAIN)] = None
    forecast_communication_ms: Annotated[Real, Detail("FORECAST communication", MS, fmean)] = None
    forecast_step_ms_low: Annotated[Real, _range("step", MS, "forecast_step_ms_high")] = None
    forecast_step_ms_high: Annotated[Real, Detail("FORECAST step", MS, fmean)] = None
    forecast_tokens_per_s_low: Annotated[
        Real, _range("tokens/s", PLAIN, "forecast_tokens_per_s_high")
    ] = None
    forecast_tokens_per_s_high: Annotated[Real, _FORECAST_RATE] = None
    forecast_samples_per_s_low: Annotated[
        Real, _range("samples/s", PLAIN, "forecast_samples_per_s_high", "forecast_tokens_per_s_low")
    ] = None
    forecast_samples_per_s_high: Annotated[Real, _FORECAST_RATE] = None
    forecast_mfu_low: Annotated[Real, _range("MFU", SHARE, "forecast_mfu_high")] = None
    forecast_mfu_high: Annotated[Real, _FORECAST_RATE] = None

    def value(self, name: str) -> Any:
        """The metric of this name, for code that goes by the table."""
        return getattr(self, name)

    def text(self, name: str) -> str:
        """The metric with its unit, or a dash."""
        metric, value = METRICS[name], self.value(name)
        text = metric.unit.text(value)
        if value is not None and metric.up_to:
            return f"{text} to {metric.unit.text(self.value(metric.up_to))}"
        return joined(text, value is not None and metric.within and self.value(metric.within))


def _table() -> Mapping[str, Metric]:
    table = {}
    for name, hint in get_type_hints(Summary, include_extras=True).items():
        if name not in Summary.__struct_fields__:
            continue
        entry = next((m for m in getattr(hint, "__metadata__", ()) if isinstance(m, Metric)), None)
        if entry is None:
            raise TypeError(f"The summary's field {name} has no Metric in its annotation.")
        per_rank = name in RankMetrics.__struct_fields__
        if per_rank != (entry.ranks is not None) or (entry.collected and not per_rank):
            raise TypeError(f"{name} needs `ranks` if, and only if, it is one of RankMetrics.")
        if entry.gate and not entry.better:
            raise TypeError(f"{name} has a gate, so it needs `better`.")
        table[name] = entry
    return MappingProxyType(table)


METRICS = _table()
# For each gate's name, the metrics that it can stand for.
GATED: Mapping[str, list[str]] = {
    gate.name: [name for name, metric in METRICS.items() if metric.gate == gate]
    for gate in (TIME, MEMORY, *(metric.gate for metric in METRICS.values() if metric.gate))
}


def combine_ranks(ranks: Sequence[RankMetrics], all_ranks: bool = True) -> Summary:
    """The summary's RankMetrics. A total is left out unless these are all the job's ranks."""
    values = {
        name: metric.ranks([getattr(rank, name) for rank in ranks])
        for name, metric in METRICS.items()
        if metric.ranks and (all_ranks or metric.ranks is not total)
    }
    return Summary(**values)


def combine_replicates(summaries: Sequence[Summary]) -> Summary:
    """A metric that any launch lacks is None."""
    head, values = summaries[0], dict[str, Any]()
    for name, metric in METRICS.items() if len(summaries) > 1 else ():
        key = metric.within
        own = [s.value(name) for s in summaries if not key or s.value(key) == head.value(key)]
        values[name] = None if None in own else metric.replicates(own)
    return head.replace(**values) if values else head
