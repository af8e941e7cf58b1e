"""The report of a sweep on the terminal: a row for each case. It fits 80 columns."""

import shlex
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from ..plan.render import without_flags
from ..plan.settings import show
from ..records.case import kind_of
from .colltable import render_collective
from .optable import WIDTH, render_operators, wrapped
from .plaintext import one_line, printable
from .replicates import combine
from .stacks import stack_rows
from .steprows import between
from .units import MISSING, brief, number, plural

Record = Mapping[str, Any]
# Titles that would take more room than their values.
_SHORT = {
    "batch_size": "batch",
    "global_batch_size": "global",
    "world_size": "ranks",
    "checkpointing": "ckpt",
}
_SIZES = ("world_size", "batch_size", "seq_len", "precision")
_OWN_TABLE = ("operator", "collective")
_WITHIN_A_TABLE = ("shape", "dtype", "variant", "executor")


def render_sweep(
    records: Sequence[Record],
    metrics: Sequence[str],
    notes: Sequence[str] = (),
    over_limit: Container[str] = (),
) -> str:
    cases = combine(records)
    tables: dict[tuple[str, str], list[Record]] = {}
    for record in cases:
        case, kind = record["case"], kind_of(record["case"])
        own = {key: value for key, value in case.items() if key not in _WITHIN_A_TABLE}
        tables.setdefault((kind, repr(own) if kind in _OWN_TABLE else ""), []).append(record)
    renderers: dict[str, Callable[[list[Record]], str]] = {
        "operator": lambda group: render_operators(group, metrics),
        "collective": render_collective,
    }
    sections = [
        renderers[kind](group) if kind in renderers else "\n".join(_models(group, over_limit))
        for (kind, _), group in sorted(tables.items(), key=lambda item: item[0][0] in _OWN_TABLE)
    ]
    lines = [line for note in notes for line in wrapped("note: ", note)]
    models = sum(kind_of(record["case"]) not in _OWN_TABLE for record in cases)
    if len(tables) > 1 or models > 1 or len(records) > len(cases):
        counts = Counter(record["status"] for record in records).most_common()
        tally = ", ".join(f"{count} {status}" for status, count in counts)
        lines += wrapped("", f"{plural(len(records), 'result')}: {tally}.")
    text = "\n\n".join(filter(None, [*sections, "\n".join(lines)]))
    return "\n".join(line.rstrip() for line in text.splitlines())


def render_verdict(search: Mapping[str, Any]) -> str:
    """A command is never folded, so that it can be copied."""
    lines = [line for note in search["notes"] for line in wrapped("", note)]
    for winner in search["winners"]:
        lines += ["", *wrapped(f"{winner['title']}: ", winner["finding"])]
        lines.append(printable(f"  python -m orchestrator {shlex.join(winner['arguments'])}"))
    return "\n".join(lines).strip("\n")


def _models(cases: Sequence[Record], over_limit: Container[str]) -> Iterator[str]:
    settings = _settings(cases)
    keys = list(dict.fromkeys(key for own in settings for key in own))
    # A skipped case has no sizes but those that the user gave it.
    values = {
        key: {
            own.get(key)
            for own, record in zip(settings, cases, strict=True)
            if key in own or record["status"] != "skipped"
        }
        for key in keys
    }
    varying = [key for key in keys if len(values[key]) > 1]
    common = [f"{key}={values[key].pop()}" for key in keys if key not in varying]
    devices = {
        r["environment"]["device"] + " (CPU)" * (r["case"]["device"] == "cpu"): 0 for r in cases
    }
    yield from wrapped("all     ", " ".join(common))
    yield from wrapped("device  ", ", ".join(devices))
    if cases[0].get("emulated"):
        yield from wrapped("ranks   ", "EMULATED on one device. Compute and memory are measured.")
    if any(r["case"]["precision"] == "fp8" and r["summary"]["mfu"] for r in cases):
        yield "MFU     under fp8 is a share of the fp8 peak, which is twice that of bf16"
    if any(record["launches"] > 1 for record in cases):
        yield "times   means over n launches, each in fresh processes"
    yield ""

    warnings = list(dict.fromkeys(text for record in cases for text in record["warnings"]))
    figures = _aligned(_figures(cases), str.rjust)
    marks = [
        " over the limit" * (record["id"] in over_limit)
        + " SHARED" * record["shared_device"]
        + "".join(f" [{warnings.index(text) + 1}]" for text in record["warnings"])
        for record in cases
    ]
    columns = [[*_title(key), *(own.get(key, MISSING) for own in settings)] for key in varying]
    labels = _aligned(columns, str.ljust) or [""] * len(figures)
    stacked = len(labels[0]) + len(figures[0]) + 2 > WIDTH
    if stacked:
        labels = [""] * len(figures)
    for label, cells in zip(labels[:2], figures, strict=False):
        yield f"{label}  {cells}"
    for record, own, label, cells, mark in zip(
        cases, settings, labels[2:], figures[2:], marks, strict=True
    ):
        if stacked:
            said = {word.partition("=")[0] for word in record.get("arguments") or ()} | {*_SIZES}
            shown = [key for key in varying if key in own and key in said | {"global_batch_size"}]
            yield from wrapped("", " ".join(f"{key}={own[key]}" for key in shown))
        if record["status"] != "ok":
            yield from _failure(record, label)
        elif len(line := f"{label}  {cells}") + len(mark) <= WIDTH:
            yield line + mark
        else:
            yield from (line, *wrapped("    ", mark.strip()))
    yield from [""] if warnings else ()
    for index, text in enumerate(warnings, start=1):
        yield from wrapped(f"[{index}] ", text)


def _failure(record: Record, label: str) -> Iterator[str]:
    yield f"{label}  {record['status']}"
    yield from wrapped("    ", record["reason"])
    for ranks, frames in stack_rows(record):
        for line, frame in enumerate(frames.splitlines()[:3]):
            yield from wrapped(f"      {ranks if line == 0 else ' ' * len(ranks)}  ", frame)


def _settings(cases: Sequence[Record]) -> list[dict[str, str]]:
    """For each case, its value of every key that the user set for any, and its sizes."""
    written = [
        {key: value.strip("'") for key, _, value in (word.partition("=") for word in words)}
        for words in (without_flags(record.get("arguments") or ()) for record in cases)
    ]
    keys = dict.fromkeys(["model", *(key for own in written for key in own), *_SIZES])
    # Rates compare only with the batch in sight, and a layout can change it unasked.
    factors = {
        case["global_batch_size"] / case["batch_size"] / case["world_size"]
        for case in (record["case"] for record in cases if record["launches"])
        if case["global_batch_size"]
    }
    keys |= {"global_batch_size": None} if len(factors) > 1 else {}
    settings = []
    for record, own in zip(cases, written, strict=True):
        case = record["case"]
        settled = case | {"model": case["workload"]}
        for group, name in (("model", "workload"), ("strategy",) * 2, ("executor",) * 2):
            settled |= {f"{group}.{key}": value for key, value in case[f"{name}_args"].items()}
        found = {key: show(settled[key]) for key in keys if settled.get(key) is not None}
        found |= {key: own[key] for key in own if key not in _SIZES or key not in found}
        settings.append({key: one_line(found[key]) for key in keys if key in found})
    return settings


def _title(key: str) -> tuple[str, str]:
    """In two lines."""
    name = _SHORT.get(key) or key.removeprefix("env.").removeprefix("strategy.")
    breaks = [at + 1 for at, letter in enumerate(name) if letter in "._"]
    at = min(breaks, key=lambda at: abs(2 * at - len(name)), default=0) if len(name) > 9 else 0
    return name[:at], name[at:]


def _figures(cases: Sequence[Record]) -> list[list[str]]:
    def of(name: str, show: Callable[[Any], str] = number) -> Callable[[Record], str]:
        return lambda r: MISSING if r["summary"].get(name) is None else show(r["summary"][name])

    def gib(amount: int) -> str:
        return number(amount / 2**30, 3)

    def on_cpu(record: Record) -> str:
        cpu = record["case"]["device"] == "cpu"
        return of("peak_resident_bytes", gib)(record) if cpu else MISSING

    def forecast(name: str, show: Callable[[float], str]) -> Callable[[Record], str]:
        return lambda r: between(r["summary"], name, show).replace(" to ", "-")

    time = "compute" if cases[0].get("emulated") else "step"
    replicated = any(record["launches"] > 1 for record in cases)
    rates = ("tokens_per_s", "forecast_tokens_per_s_low")
    unit = "tokens" if any(r["summary"].get(name) for r in cases for name in rates) else "samples"
    scaling = len({record["case"]["world_size"] for record in cases if record["launches"]}) > 1
    cells: list[tuple[str, str, Callable[[Record], str]]] = [
        (time, "ms", of("compute_ms" if time == "compute" else "step_ms_mean")),
        ("", "+-95%", lambda r: MISSING if r["interval"] is None else f"{r['interval']:.1%}"),
        ("", "n", lambda r: str(r["launches"]) if replicated else MISSING),
        (unit, "/s", of(f"{unit}_per_s")),
        ("a", "device", of("tokens_per_s_per_device") if scaling else lambda r: MISSING),
        ("", "MFU", of("mfu", "{:.1%}".format)),
        ("not", "hidden", of("exposed_ms", lambda ms: f"{number(max(ms, 0), 3)} ms")),
        ("FORECAST", "step ms", forecast("step_ms", number)),
        ("FORECAST", f"{unit}/s", forecast(f"{unit}_per_s", brief)),
        ("peak", "GiB", of("peak_allocated_bytes", gib)),
        ("host", "GiB", on_cpu),
    ]  # fmt: skip
    columns = [
        [top, bottom, *(cell(record) if record["status"] == "ok" else "" for record in cases)]
        for top, bottom, cell in cells
    ]
    return [columns[0], *(column for column in columns[1:] if set(column[2:]) - {MISSING, ""})]


def _aligned(columns: Sequence[Sequence[str]], pad: Callable[[str, int], str]) -> list[str]:
    padded = [
        [pad(cell, width) for cell in column]
        for column in columns
        for width in [max(map(len, column))]
    ]
    return ["  ".join(row) for row in zip(*padded, strict=True)]
