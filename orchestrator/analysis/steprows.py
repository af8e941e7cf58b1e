"""The rows of the report that say where a step goes, and what an emulated job would take."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .units import MISSING, amount, number, size

Record = Mapping[str, Any]
Rows = Iterator[tuple[str, str]]
_MEMORY = {
    "parameters": "parameter_bytes", "gradients": "gradient_bytes",
    "optimizer": "optimizer_bytes", "activations": "activation_bytes",
}  # fmt: skip


def time_rows(record: Record) -> Rows:
    s = record["summary"]
    if s.get("compute_ms") is None:
        return
    names = ("forward", "backward", "optimizer", "bubble")
    yield (
        "time",
        ", ".join(f"{n} {number(s[f'{n}_ms'])} ms" for n in names if s[f"{n}_ms"] is not None),
    )
    if s["exposed_ms"] is not None:
        share = f" ({s['exposed_ms'] / s['step_ms_mean']:.0%})"
        hidden = (
            f"{number(s['exposed_ms'])} ms{share}" if s["exposed_ms"] > 0 else "none measurable"
        )
        yield "not hidden", f"{hidden}; {number(s['compute_ms'])} ms a step without communication"
    if record["case"]["world_size"] > 1:
        kinds = (
            f"{t['count']} x {kind}, {amount(t['bytes'])}" for kind, t in s["collectives"].items()
        )
        yield "collectives", "\n".join(kinds) or "none"


def memory_rows(record: Record) -> Rows:
    s = record["summary"]
    if parts := [
        f"{label} {size(s[key])}" for label, key in _MEMORY.items() if s.get(key) is not None
    ]:
        yield "held", "\n".join(", ".join(parts[at : at + 2]) for at in range(0, len(parts), 2))


def forecast_rows(record: Record) -> Rows:
    s, emulation = record["summary"], record["case"]["emulation"]
    if emulation["network"] is None:
        yield (
            "FORECAST",
            f"{MISSING} (needs network.results=DIR, or network.inter_gb_per_s and the like)",
        )
        return
    lines = [f"{between(s, 'step_ms')} ms a step, from full overlap to none"]
    unit = "tokens" if s["forecast_tokens_per_s_low"] else "samples"
    rates = [f"{between(s, f'{unit}_per_s')} {unit}/s"] * bool(s[f"forecast_{unit}_per_s_low"])
    if s["forecast_mfu_low"]:
        rates.append(f"MFU {between(s, 'mfu', '{:.1%}'.format)} of {peak_of(record)}")
    lines += [*rates, f"{number(s['forecast_communication_ms'])} ms of communication"]
    yield "FORECAST", "\n".join(lines)
    yield "network", describe_network(emulation)


def between(summary: Record, name: str, show: Callable[[float], str] = number) -> str:
    ends = [summary.get(f"forecast_{name}_{end}") for end in ("low", "high")]
    return MISSING if None in ends else " to ".join(map(show, ends))  # type: ignore[arg-type]


def peak_of(record: Record) -> str:
    fp8 = " in fp8" * (record["case"]["precision"] == "fp8")
    return f"{record['summary']['peak_tflops']:g} TFLOP/s{fp8}"


def describe_network(emulation: Record) -> str:
    network, parts = emulation["network"], [f"{emulation['ranks_per_node']} ranks a node"]
    for name, where in (("intra", "within a node"), ("inter", "a rank between nodes")):
        if link := network[name]:
            parts.append(
                f"{number(link['gb_per_s'], 3)} GB/s {where}, "
                f"{number(link['latency_us'], 2)} us a hop"
            )
    return "\n".join(
        parts + ["measured times for groups of the same shape"] * bool(network["curves"])
    )
