"""The report on the terminal. It fits 80 columns."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..plan.groups import GROUPS
from ..plan.settings import settings_of, show
from ..records.case import Case
from ..records.layout import Layout
from ..records.result import MIN_STRAGGLER_STEPS
from .plaintext import printable
from .stacks import stack_rows
from .steprows import forecast_rows, memory_rows, peak_of, time_rows
from .units import MISSING, count, number, plural, size

Record = Mapping[str, Any]
MAX_RANK_ROWS = 16


def render(record: Record, notes: Sequence[str] = ()) -> RenderableType:
    rows = [*_setting_rows(record), ("", "")]
    if record["status"] != "ok":
        return labelled([*rows, (record["status"], record["reason"]), *stack_rows(record)])
    timed = not record.get("interpreted")
    if timed:
        rows += _emulated_rows(record) if record.get("emulated") else _figure_rows(record)
    rows += _outcome_rows(record)
    parts = [labelled([*rows, *(_set_up_rows(record) if timed else ())])]
    remarks = [*(("warning", text) for text in record["warnings"]), *(("note", n) for n in notes)]
    if timed and len(record["ranks"]) > 1:
        parts.append(_rank_table(record))
    elif remarks:
        parts.append(Text())
    if remarks:
        parts.append(labelled(remarks))
    return Group(*parts)


def labelled(rows: list[tuple[str, str]], label_width: int = 11) -> RenderableType:
    """Two columns of plain text: nothing in them is read as markup or as a control code."""
    table = Table.grid(padding=(0, 1))
    table.add_column(style="bold", min_width=label_width, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(printable(label)), Text(printable(text)))
    return table


def _setting_rows(record: Record) -> Iterator[tuple[str, str]]:
    case, parameters = record["case"], record["summary"]["parameters"]
    own = case["workload_args"]
    model = own.get("path") or own.get("id") or case["workload"]
    model += f", only its {own['part']}" if "part" in own else ""
    model += f", LoRA of rank {own['lora_rank']}" if own.get("lora_rank") else ""
    yield "model", model + (f", {count(parameters)} parameters" if parameters else "")
    if "path" in case["workload_args"] and (blocks := record["ranks"][0]["blocks"]):
        yield "blocks", ", ".join(f"{amount} {name}" for name, amount in blocks.items())
    how = [_with_options(case, "strategy"), _with_options(case, "executor"), case["precision"]]
    how[-1] += f" ({case['fp8_recipe']})" if case.get("fp8_recipe") else ""
    if case["checkpointing"] not in (None, "none"):
        how.append(f"{case['checkpointing']} checkpointing")
    if case["optimizer"]:
        how.append(f"{case['optimizer_impl']} {case['optimizer']}")
    if case["grad_clip"]:
        how.append(f"clipped to {case['grad_clip']:g}")
    yield "run", f"{case['phase']}: {', '.join(how)}"
    shared = ", SHARING a GPU" if record["shared_device"] else ""
    device = record["environment"]["device"] + (" (CPU)" if case["device"] == "cpu" else "")
    nodes = record["environment"]["topology"].get("nodes") or 1
    spread = f", over {nodes} nodes" if nodes > 1 else ""
    if record.get("emulated"):
        layout = Layout.of(Case.from_json(case))
        played = f"one of each stage, {layout.pipeline} in all," if layout.pipeline > 1 else "1"
        yield "ranks", f"EMULATED: {played} of {case['world_size']} on {device}"
    else:
        yield "ranks", f"{case['world_size']} on {device}{spread}{shared}"
    if case.get("env"):
        yield "env", " ".join(f"{name}={value}" for name, value in case["env"].items())
    if case["batch_size"] and case["shape"]:
        shape = " x ".join(map(str, case["shape"]))
        times = f", {case['grad_accum']} times a step" if case["grad_accum"] > 1 else ""
        rows = case["batch_size"] * case["grad_accum"] * case["world_size"]
        holder = "rank" if rows == case["global_batch_size"] else "group of ranks"
        yield "batch", f"{shape} a {holder}{times}; global batch {case['global_batch_size']}"


def _with_options(case: Record, group: str) -> str:
    defaults = settings_of(GROUPS[group].kinds[case[group]])
    changed = [
        f"{key}={show(value)}"
        for key, value in case[f"{group}_args"].items()
        if value is not None and show(value) != show(defaults[key].default)
    ]
    return case[group] + (f" ({', '.join(changed)})" if changed else "")


def _figure_rows(record: Record) -> Iterator[tuple[str, str]]:
    case, s = record["case"], record["summary"]
    std = "" if s["step_ms_std"] is None else f", std {number(s['step_ms_std'], 2)}"
    spread = ", ".join(
        f"{p} {number(s[f'step_ms_{p}'])}" for p in ("min", "p10", "p90", "p99", "max")
    )
    yield (
        "step",
        (
            f"mean {number(s['step_ms_mean'])} ms, median {number(s['step_ms_median'])}{std} "
            f"({plural(case['steps'], 'step')})\n{spread}"
        ),
    )
    if s["launch_ms"] is not None:
        yield "host", f"at most {number(s['launch_ms'])} ms to queue a step"
    yield "throughput", _throughput(record)
    mfu = MISSING if s["mfu"] is None else f"{s['mfu']:.1%} of {peak_of(record)}"
    yield "compute", f"{number(s['tflops_per_s'])} TFLOP/s, MFU {mfu}"
    yield from time_rows(record)
    yield "peak memory", _memory(case, s)
    yield from memory_rows(record)


def _outcome_rows(record: Record) -> Iterator[tuple[str, str]]:
    if not record.get("emulated"):
        yield "final loss", number(record["summary"]["final_loss"], 6)
    if check := record.get("check"):
        error, limit = number(check["error"], 2), number(check["limit"], 2)
        yield "check", f"as eager; nearest to its limit is {check['tensor']}: {error} of {limit}"
    if stats := record["ranks"][0].get("executor_stats"):
        yield "executor", _listed(stats)


def _emulated_rows(record: Record) -> Iterator[tuple[str, str]]:
    case, s = record["case"], record["summary"]
    steps = plural(case["steps"], "step")
    yield "compute", f"{number(s['compute_ms'])} ms a step without communication ({steps})"
    yield from time_rows(record)
    yield "peak memory", _memory(case, s)
    yield from memory_rows(record)
    yield from forecast_rows(record)


def _set_up_rows(record: Record) -> Iterator[tuple[str, str]]:
    case, s = record["case"], record["summary"]
    yield (
        "set-up",
        ", ".join(
            f"{label} {s[key]:.2f} s"
            for label, key in (
                ("construct", "construct_s"),
                ("wrap", "wrap_s"),
                ("first step", "first_step_s"),
            )
        ),
    )
    if s["compile_s"] is not None:
        cache = f", {s['compile_cache']} cache" if s["compile_cache"] else ""
        nouns = {"graphs": "graph", "graph_breaks": "break", "recompiles": "recompile"}
        counts = ", ".join(plural(s[key], noun) for key, noun in nouns.items())
        yield "compile", f"{s['compile_s']:.2f} s{cache}, {counts}"
    if case["world_size"] > 1 and not record.get("emulated"):
        yield (
            "straggler",
            _straggler(case, s)
            if record["ranks"][0]["wait_ms"]
            else f"{MISSING} (waits cannot be told from work here)",
        )


def _listed(value: Any) -> str:
    if isinstance(value, Mapping):
        parts = (
            f"{key} ({_listed(item)})" if isinstance(item, dict | list) else f"{key} {item}"
            for key, item in value.items()
        )
        return ", ".join(parts)
    return ", ".join(value)


def _throughput(record: Record) -> str:
    case, s = record["case"], record["summary"]
    parts = []
    if s["tokens_per_s"] is not None:
        each = ""
        if case["world_size"] > 1 and s["tokens_per_s_per_device"] is not None:
            unit = "rank" if case["device"] == "cpu" else "GPU"
            each = f" ({number(s['tokens_per_s_per_device'])} a {unit})"
        parts.append(f"{number(s['tokens_per_s'])} tokens/s{each}")
    if s["samples_per_s"] is not None:
        parts.append(f"{number(s['samples_per_s'])} samples/s")
    return ", ".join(parts) or f"{MISSING} (the model's function does not take batch_size)"


def _memory(case: Record, s: Record) -> str:
    resident = f"{size(s['peak_resident_bytes'])} resident"
    if case["device"] == "cpu":
        return resident
    retries = plural(s["alloc_retries"], "retry", "retries")
    text = f"{size(s['peak_allocated_bytes'])} allocated, {size(s['peak_reserved_bytes'])} reserved"
    offloaded = case["strategy_args"].get("cpu_offload")
    return f"{text}, {retries}" + (f"\n{resident} on the host" if offloaded else "")


def _straggler(case: Record, s: Record) -> str:
    if s["straggler_rank"] is not None:
        excess = number(s["straggler_excess_ms"], 3)
        return f"rank {s['straggler_rank']}, which works {excess} ms a step longer than the others"
    return (
        "none"
        if case["steps"] >= MIN_STRAGGLER_STEPS
        else f"{MISSING} (needs {MIN_STRAGGLER_STEPS} steps)"
    )


def _rank_table(record: Record) -> RenderableType:
    cpu = record["case"]["device"] == "cpu"
    memory = ("resident",) if cpu else ("allocated", "reserved")
    waits = bool(record["ranks"][0]["wait_ms"])
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1), collapse_padding=True)
    for title in (
        "rank",
        "device",
        "compute ms" if record.get("emulated") else "step ms",
        *("work ms", "wait ms") * waits,
        *(f"peak {m}" for m in memory),
    ):
        table.add_column(title, justify="right", overflow="fold")

    def work_ms(rank: Record) -> float:
        return statistics.fmean(rank["step_ms"]) - statistics.fmean(rank["wait_ms"] or [0])

    ranks = record["ranks"]
    if len(ranks) > MAX_RANK_ROWS:
        table.caption = f"the {MAX_RANK_ROWS} of {len(ranks)} ranks that work longest"
        ranks = sorted(ranks, key=work_ms, reverse=True)[:MAX_RANK_ROWS]
    for rank in ranks:
        times = (
            statistics.fmean(rank["step_ms"]),
            *((work_ms(rank), statistics.fmean(rank["wait_ms"])) if waits else ()),
        )
        sizes = (size(rank[f"peak_{name}_bytes"]) for name in memory)
        table.add_row(str(rank["rank"]), rank["device"], *map(number, times), *sizes)
    return table
