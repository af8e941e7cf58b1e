"""One launch of one model on the terminal."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...display.tables import Row, labelled, table
from ...display.text import MISSING, amount, count, joined, number, plural, size
from ...executors.base import ExecutorSpec
from ...executors.registry import executor_of
from ...launch.blame import stack_rows
from ...parallel.strategies import StrategySpec, strategy_of
from ...results.case import Case
from ...results.metrics import METRICS
from ...results.records import RankResult, Result, rank_name
from ...settings.parser import changed, show
from ...settings.shapes import show_shape
from ..columns import MAX_RANK_ROWS, burn_in_text, ranks_on_device, shown_metrics

Rows = Iterator[tuple[str, str]]
# With fewer timed steps, a null `straggler_rank` means unknown and not none.
MIN_STRAGGLER_STEPS = 3
# The rows here word these themselves. Any other metric with a column gets a plain row.
_WORDED = (
    "tokens_per_s", "tokens_per_s_per_device", "samples_per_s", "mfu", "tflops_per_s", "exposed_ms",
    "compile_s", "forecast_step_ms_low", "forecast_tokens_per_s_low", "forecast_samples_per_s_low",
    "ttft_ms", "tpot_ms", "decode_gb_per_s", "bandwidth_share", "kv_cache_bytes", "bubble_share",
    "forecast_step_ms", "forecast_tokens_per_s", "forecast_samples_per_s", "forecast_days",
    "forecast_cost", "forecast_mfu", "forecast_mfu_low", "energy_j", "tokens_per_j",
)  # fmt: skip
_NAMED = ("model.part", "model.lora_rank")


def model_table(
    record: Result, metric_rows: Callable[[Result], Rows], changes: Mapping[str, str] | None = None
) -> list[str]:
    """`changes` are the settings that differ from a preset."""
    rows, summary = [*_setting_rows(record, changes or {}), ("", "")], record.summary
    if record.status != "ok":
        return labelled([*rows, (record.status, record.reason or ""), *stack_rows(record)])
    timed = not record.interpreted
    if timed:
        rows += metric_rows(record)
        others = (name for name in shown_metrics(but=_WORDED) if summary.value(name) is not None)
        rows += [(METRICS[name].label, summary.text(name)) for name in others]
    lines = labelled([*rows, *_outcome_rows(record), *(_set_up_rows(record) if timed else ())])
    if timed and len(record.ranks) > 1:
        lines += ["", *_rank_table(record)]
    if record.warnings:
        lines += ["", *labelled(("warning", text) for text in record.warnings)]
    return lines


def measured_rows(record: Result) -> Rows:
    yield from _generation_rows(record) if record.case.phase == "generate" else rate_rows(record)
    yield from energy_rows(record)
    yield from breakdown_rows(record)
    yield from training_rows(record)


def energy_rows(record: Result) -> Rows:
    if (s := record.summary).energy_j:
        per_token = s.tokens_per_j and f"{number(s.tokens_per_j)} tokens/J"
        step = f"{s.text('energy_j')} per {'request' if s.ttft_ms else 'step'}"
        step += f" at {s.text('power_w')}"
        yield "energy", joined(step, per_token, by=", ")
    elif s.no_energy:
        yield "energy", f"{MISSING} ({s.no_energy})"


def training_rows(record: Result) -> Rows:
    s = record.summary
    if s.forecast_days is not None and s.train_tokens:
        parts = (
            f"{number(s.forecast_days, 3)} days for {count(round(s.train_tokens))} tokens",
            f"{number(s.forecast_gpu_hours, 3)} GPU-hours",
            s.forecast_cost and f"{number(s.forecast_cost, 3)} at {s.gpu_hour_price:g} an hour",
        )
        yield "FORECAST", joined(*parts, by=", ")


def _generation_rows(record: Result) -> Rows:
    s, requests = record.summary, plural(len(record.ranks[0].step_ms), "request")
    tails = ", ".join(f"{p} {number(s.value(f'tpot_ms_{p}'))}" for p in ("p50", "p90", "p99"))
    yield "first token", f"mean {number(s.ttft_ms)} ms"
    yield "per token", f"mean {number(s.tpot_ms)} ms, {tails}"
    yield "request", f"mean {number(s.step_ms_mean)} ms ({requests})"
    yield "throughput", f"{number(s.tokens_per_s)} new tokens/s"
    share = s.bandwidth_share and f"{s.bandwidth_share:.1%} of the peak of {s.peak_gb_per_s:,g}"
    yield "decode", joined(f"{number(s.decode_gb_per_s)} GB/s", share, by=", ")
    yield "KV cache", joined(size(s.kv_cache_bytes), record.case.world_size > 1 and "per rank")


def rate_rows(record: Result) -> Rows:
    s = record.summary
    std = "" if s.step_ms_std is None else f", std {number(s.step_ms_std, 2)}"
    middle = f"mean {number(s.step_ms_mean)} ms, median {number(s.step_ms_median)}{std}"
    tails = (f"{p} {number(s.value(f'step_ms_{p}'))}" for p in ("min", "p10", "p90", "p99", "max"))
    yield "step", f"{middle} ({plural(len(record.ranks[0].step_ms), 'step')})\n{', '.join(tails)}"
    if s.launch_ms is not None:
        yield "host", f"at most {number(s.launch_ms)} ms to queue a step"
    yield "throughput", _throughput(record)
    mfu = MISSING if s.mfu is None else f"{s.mfu:.1%} of {peak_of(record)}"
    yield "compute", f"{number(s.tflops_per_s)} TFLOP/s, MFU {mfu}"


def breakdown_rows(record: Result) -> Rows:
    """Where the time and the memory go, as far as that was measured."""
    s = record.summary
    if s.gpu_busy_share is not None:
        yield "GPU busy", f"{s.gpu_busy_share:.0%} of the step"
    if s.bubble_share is not None:
        yield "bubble", f"{s.bubble_share:.1%} of the step, on the busiest rank"
    if s.expert_load is not None:
        by_rank = s.expert_rank_load and f"the busiest rank {s.expert_rank_load:.2f}x"
        yield "experts", joined(f"the busiest gets {s.expert_load:.2f}x the mean", by_rank, by=", ")
    if s.forward_ms is not None or s.backward_ms is not None:
        names = ("forward_ms", "backward_ms", "optimizer_ms", "bubble_ms")
        known = (name for name in names if s.value(name) is not None)
        yield "time", ", ".join(f"{METRICS[n].label} {number(s.value(n))} ms" for n in known)
    if s.exposed_ms is not None and s.step_ms_mean:
        exposed = f"{number(s.exposed_ms)} ms ({s.exposed_ms / s.step_ms_mean:.0%})"
        exposed = exposed if s.exposed_ms > 0 else "no measurable"
        yield "exposed", f"{exposed} communication; {number(s.compute_ms)} ms per step without any"
    if s.collectives is not None and record.case.world_size > 1:
        kinds = (f"{t['count']} x {k}, {amount(t['bytes'])}" for k, t in s.collectives.items())
        yield "collectives", "\n".join(kinds) or "none"
    yield "peak memory", _memory(record)
    held = {
        "parameters": s.parameter_bytes, "gradients": s.gradient_bytes,
        "optimizer": s.optimizer_bytes, "activations": s.activation_bytes,
    }  # fmt: skip
    if sizes := [f"{name} {size(value)}" for name, value in held.items() if value is not None]:
        yield "memory use", joined(", ".join(sizes[:2]), ", ".join(sizes[2:]), by="\n")


def peak_of(record: Result) -> str:
    return joined(f"{record.summary.peak_tflops:g} TFLOP/s", record.case.fp8_recipe and "in fp8")


def _setting_rows(record: Result, changes: Mapping[str, str]) -> Rows:
    unworded = (
        f"{k}={v}" for k, v in changes.items() if k.startswith("model.") and k not in _NAMED
    )
    case, own, parameters = record.case, record.case.workload_args, record.summary.parameters
    about = (
        joined(own.get("path") or own.get("id") or case.workload, *unworded),
        (first := next(iter(record.ranks), None))
        and first.task
        and f"{first.architecture} for {first.task}",
        "part" in own and f"only its {own['part']}",
        own.get("lora_rank") and f"LoRA of rank {own['lora_rank']}",
        parameters and f"{count(parameters)} parameters",
    )
    yield "model", joined(*about, by=", ")
    if case.is_own_model and first and (blocks := first.blocks):
        yield "blocks", ", ".join(f"{many} {name}" for name, many in blocks.items())
    how = joined(
        _with_options(strategy_of(case)),
        _with_options(executor_of(case)),
        _precision(case),
        case.checkpointing not in (None, "none")
        and joined(
            f"{case.checkpointing} checkpointing",
            case.checkpoint_every and f"of 1 block in {case.checkpoint_every}",
        ),
        case.optimizer and _optimizer(case),
        case.grad_clip and f"clipped to {case.grad_clip:g}",
        by=", ",
    )
    yield "run", f"{case.phase}: {how}"
    yield "ranks", _ranks(record)
    if case.env:
        yield "env", " ".join(f"{name}={value}" for name, value in case.env.items())
    if case.batch_size and case.shape:
        alone = case.batch_size * case.grad_accum * case.world_size == case.global_batch_size
        shapes = ((first and first.inputs) or {"": list(case.shape)}).items()
        sizes = ", ".join(
            joined(name, show_shape(tuple(own))) for name, own in shapes if name != "labels"
        )
        sizes = joined(sizes, case.new_tokens and f"and {case.new_tokens} new tokens")
        shape = f"{sizes} per {'rank' if alone else 'data-parallel rank'}"
        steps = case.grad_accum > 1 and f"{case.grad_accum} accumulation steps"
        yield "batch", f"{joined(shape, steps, by=', ')}; global batch {case.global_batch_size}"


def is_cast(case: Case) -> bool:
    """Whether FSDP's param_dtype makes it compute in another dtype than its precision says."""
    return case.precision in ("fp32", "tf32") and case.dtype != "float32"


def _precision(case: Case) -> str:
    if is_cast(case):
        return f"{case.dtype} on fp32 shards"
    return joined(
        case.precision,
        case.fp8_recipe and f"({case.fp8_recipe})",
        case.fp8_all_gather and "with FP8 all-gathers",
    )


def _optimizer(case: Case) -> str:
    name = joined(case.optimizer_impl, case.optimizer)
    name = f"muon with {case.optimizer_impl} adamw" if case.optimizer == "muon" else name
    arguments = ", ".join(f"{key}={show(own)}" for key, own in (case.optimizer_args or {}).items())
    return joined(name, arguments and f"({arguments})")


def _ranks(record: Result) -> str:
    if not record.emulated:
        return ranks_on_device(record)
    return f"EMULATED: {len(record.ranks)} of {record.case.world_size} on {record.device}"


def _with_options(spec: StrategySpec | ExecutorSpec) -> str:
    options = ", ".join(f"{key}={value}" for key, value in changed(spec).items())
    return joined(spec.name, options and f"({options})")


def _outcome_rows(record: Result) -> Rows:
    if not record.emulated and record.case.phase != "generate":
        yield "final loss", number(record.summary.final_loss, 6)
    if check := record.check:
        error = f"error {number(check.get('error'), 2)}, tolerance {number(check.get('limit'), 2)}"
        yield "check", f"matches eager; closest to its tolerance is {check.get('tensor')}: {error}"
    if stats := record.ranks[0].executor_stats:
        yield "executor", _listed(stats)


def _set_up_rows(record: Result) -> Rows:
    case, s = record.case, record.summary
    parts = {"construct": s.construct_s, "wrap": s.wrap_s, "first step": s.first_step_s}
    yield "set-up", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in parts.items())
    yield from compile_rows(record)
    if s.burn_in_windows:
        yield "burn-in", burn_in_text(record)
    if case.processes > 1:
        yield "straggler", _straggler(record)


def compile_rows(record: Result) -> Rows:
    if (s := record.summary).compile_s is not None:
        counts = {"graph": s.graphs, "break": s.graph_breaks, "recompile": s.recompiles}
        told = (plural(many or 0, noun) for noun, many in counts.items())
        cache = s.compile_cache and f"{s.compile_cache} cache"
        yield "compile", joined(f"{s.compile_s:.2f} s", cache, *told, by=", ")


def _listed(value: Any) -> str:
    if not isinstance(value, Mapping):
        return ", ".join(value)
    return ", ".join(
        f"{key} ({_listed(item)})" if isinstance(item, dict | list) else f"{key} {item}"
        for key, item in value.items()
    )


def _throughput(record: Result) -> str:
    case, s = record.case, record.summary
    each = case.world_size > 1 and s.tokens_per_s_per_device
    per = each and f"({number(each)} per {'rank' if case.device == 'cpu' else 'GPU'})"
    tokens = s.tokens_per_s and joined(f"{number(s.tokens_per_s)} tokens/s", per)
    rates = joined(tokens, s.samples_per_s and f"{number(s.samples_per_s)} samples/s", by=", ")
    padding = s.padding_share and f"{s.padding_share:.1%} of the positions were padding"
    return joined(rates, padding, by="\n") or f"{MISSING} (the size of a batch is not known)"


def _memory(record: Result) -> str:
    s, resident = record.summary, f"{size(record.summary.peak_resident_bytes)} resident"
    if record.case.device == "cpu":
        return resident
    text = f"{size(s.peak_allocated_bytes)} allocated, {size(s.peak_reserved_bytes)} reserved"
    if s.alloc_retries is not None:
        text += f", {plural(s.alloc_retries, 'retry', 'retries')}"
    return f"{text}\n{resident} on the host" if strategy_of(record.case).offloads else text


def _straggler(record: Result) -> str:
    s = record.summary
    if s.straggler_rank is not None:
        excess, slow = number(s.straggler_excess_ms, 3), record.ranks[s.straggler_rank]
        who = rank_name(record.ranks, s.straggler_rank)
        does = {"input": "waits for input", "host": "waits for its host"}.get(
            s.straggler_cause or ""
        )
        gpu = slow.device_uuid and f"{slow.device} on {slow.host}, GPU-{slow.device_uuid}"
        text = f"rank {who}, which {does or 'works'} {excess} ms per step longer than the others"
        return joined(text, gpu, by="\n")
    if (record.case.steps or 0) < MIN_STRAGGLER_STEPS:
        return f"{MISSING} (needs {MIN_STRAGGLER_STEPS} steps)"
    if not all(rank.wait_ms or rank.own_ms for rank in record.ranks):
        return f"{MISSING} (the ranks' own work could not be measured)"
    return "none"


def _rank_table(record: Result) -> list[str]:
    def work_ms(rank: RankResult) -> float:
        if rank.own_ms and not rank.wait_ms:
            return statistics.fmean(rank.own_ms)
        return statistics.fmean(rank.step_ms) - statistics.fmean(rank.wait_ms or [0])

    def row(rank: RankResult) -> Row:
        known = rank.wait_ms or rank.own_ms
        wait_ms = statistics.fmean(rank.wait_ms) if rank.wait_ms else None
        waits = work_ms(rank) if known else None, wait_ms
        host = rank.peak_resident_bytes if record.case.device == "cpu" else None
        times = map(number, (statistics.fmean(rank.step_ms), *waits))
        peaks = map(size, (rank.peak_allocated_bytes, rank.peak_reserved_bytes, host))
        node = joined(record.nodes > 1 and rank.host)
        return Row("", [str(rank.rank), node, rank.device or "", *times, *peaks])

    ranks, caption = list(record.ranks), []
    if len(ranks) > MAX_RANK_ROWS:
        caption = [f"These are the {MAX_RANK_ROWS} of {len(ranks)} ranks that work longest."]
        ranks = sorted(ranks, key=work_ms, reverse=True)[:MAX_RANK_ROWS]
    titles = ["rank", "host", "device", "compute ms" if record.emulated else "step ms"]
    titles += ["work ms", "wait ms", "peak allocated", "peak reserved", "peak resident"]
    return [*table(titles, list(map(row, ranks))), *caption]
