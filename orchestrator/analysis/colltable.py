"""The report of a collective on the terminal: a row for each size."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..records.case import size_of
from ..workloads.collectives.specs import DEVICE_TESTS
from .optable import wrapped
from .plaintext import one_line
from .table import MAX_RANK_ROWS
from .units import MISSING, amount, number, plural

Record = Mapping[str, Any]
_SPANS = {"world": "", "node": " within each node", "across": " between nodes"}


def render_collective(records: Sequence[Record]) -> str:
    """`records` differ only in size and dtype."""
    first = records[0]
    case, own = first["case"], first["case"]["workload_args"]
    title = case["workload"] + _SPANS[own["span"]]
    if first["status"] == "skipped":
        return "\n".join(wrapped("", f"{title} was skipped: {first['reason']}"))
    lines = [*wrapped("test    ", title), *wrapped("ranks   ", _ranks(records))]
    if case.get("env"):
        lines += wrapped(
            "env     ", " ".join(f"{name}={value}" for name, value in case["env"].items())
        )
    lines += ["", *(_devices if own["kind"] in DEVICE_TESTS else _sizes)(records)]
    for text in dict.fromkeys(text for record in records for text in record["warnings"]):
        lines += wrapped("warning: ", text)
    return "\n".join(lines)


def _ranks(records: Sequence[Record]) -> str:
    case, environment = records[0]["case"], records[0]["environment"]
    own, nodes = case["workload_args"], environment["topology"]["nodes"]
    text = f"{case['world_size']} on {environment['device']}" + " (CPU)" * (case["device"] == "cpu")
    text += f", over {nodes} nodes" * (nodes > 1) + ", SHARING a GPU" * records[0]["shared_device"]
    text += f", in groups of {own['ranks']}" * (1 < own["ranks"] < case["world_size"])
    used = {name for r in records for rank in r["ranks"] for name in rank.get("transports") or ()}
    return text + f", through {' and '.join(sorted(used))}" * bool(used)


def _sizes(records: Sequence[Record]) -> Iterator[str]:
    replicated = any(record["launches"] > 1 for record in records)
    extra = f"{'+-95%':>8}{'n':>4}" * replicated
    yield f"{'':20}{'mean':>12}{'median':>12}{'algorithm':>12}{'bus':>10}"
    yield f"{'size':>10}{'':10}{'us':>12}{'us':>12}{'GB/s':>12}{'GB/s':>10}{extra}"
    for record in records:
        label, s = _label(record), record["summary"]
        if record["status"] != "ok":
            yield from wrapped(f"{label}  ", f"{record['status']}: {record['reason']}")
            continue
        times = (number(s[f"step_ms_{name}"] * 1e3) for name in ("mean", "median"))
        row = label + "".join(f"{cell:>12}" for cell in (*times, number(s["gb_per_s"], 3)))
        interval = MISSING if record["interval"] is None else f"{record['interval']:.1%}"
        yield (
            f"{row}{number(s['bus_gb_per_s'], 3):>10}"
            + f"{interval:>8}{record['launches']:>4}" * replicated
        )


def _label(record: Record) -> str:
    case = record["case"]
    return f"{amount(size_of(case)):>10} {case['dtype']:<9}"


def _devices(records: Sequence[Record]) -> Iterator[str]:
    for record in records:
        case, s = record["case"], record["summary"]
        matmul, side = case["workload_args"]["kind"] == "matmul", math.isqrt(case["shape"][0])
        title = f"{side} x {side}" if matmul else amount(size_of(case))
        yield f"{title}, {case['dtype']}" + ", in the first launch" * (record["launches"] > 1)
        if record["status"] != "ok":
            yield from wrapped("  ", f"{record['status']}: {record['reason']}")
            continue
        work, unit = (
            (s["flops_per_step"] / 1e9, "TFLOP/s")
            if matmul
            else (s["bytes_per_step"] / 1e6, "GB/s")
        )
        peak = s["peak_tflops" if matmul else "peak_gb_per_s"]
        rates = {rank["rank"]: work / statistics.fmean(rank["step_ms"]) for rank in record["ranks"]}
        shown = sorted(rates, key=rates.__getitem__)[:MAX_RANK_ROWS]
        for rank in (rank for rank in record["ranks"] if rank["rank"] in shown):
            rate, slow = rates[rank["rank"]], rank["rank"] in (s["slow_ranks"] or ())
            share = f"{rate / peak:6.0%} of the peak" if peak else ""
            place = one_line(f"{rank['host']} {rank['device']}")
            mark = " SLOW" * slow
            yield f"  rank {rank['rank']:<4}{number(rate):>9} {unit}{share}  {place}{mark}"
        if rest := len(rates) - len(shown):
            yield f"  and {plural(rest, 'faster rank')}, up to {number(max(rates.values()))} {unit}"
