"""The table of cases that the page and the Markdown export share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..analysis.entries import Entry
from ..analysis.steprows import between
from ..analysis.units import duration, figure, number

# What to sort by, and what to show.
Cell = tuple[float, str] | None


@dataclass(frozen=True)
class Column:
    title: str
    help: str
    cell: Callable[[Entry], Cell]


def _of(get: Callable[[Entry], Any], show: Callable[[Any], str]) -> Callable[[Entry], Cell]:
    def cell(entry: Entry) -> Cell:
        value = get(entry) if entry.good else None
        return None if value is None else (value, show(value))

    return cell


def _field(name: str, show: Callable[[Any], str] = number) -> Callable[[Entry], Cell]:
    return _of(lambda entry: entry.summary[name], show)


def _time(entry: Entry) -> Cell:
    value = entry.figure("time")
    without = " compute" * (entry.kind == "emulation")
    return None if value is None else (value, duration(value) + without)


def _memory(entry: Entry) -> Cell:
    value = entry.figure("memory")
    extra, host = entry.kind == "operator", entry.field("memory") == "peak_resident_bytes"
    return (
        None
        if value is None
        else (value, f"{'+' * extra}{figure('memory', value)}{' host' * host}")
    )


def _compile(entry: Entry) -> Cell:
    value, cache = entry.figure("compile"), entry.summary.get("compile_cache")
    return None if value is None else (value, figure("compile", value) + f" {cache}" * bool(cache))


def _forecast(entry: Entry) -> Cell:
    low = entry.summary.get("forecast_step_ms_low")
    return None if low is None else (low, f"{between(entry.summary, 'step_ms')} ms")


def _samples_per_s(entry: Entry) -> float | None:
    return None if entry.summary["tokens_per_s"] else entry.summary["samples_per_s"]


def _short(value: float) -> str:
    return "<0.001" if 0 < value < 0.001 else number(value, 4 if value >= 1 else 2)


_PERCENT = "{:.1%}".format
COLUMNS = (
    Column("Time", "A model's mean step, or an operator's median call", _time),
    Column(
        "±95%",
        "Half the interval of the time, over launches",
        _of(lambda entry: entry.whole["interval"], _PERCENT),
    ),
    Column("n", "Launches in fresh processes", _of(lambda entry: len(entry.good), str)),
    Column("Memory", "The largest peak of any rank; with +, what a call adds", _memory),
    Column("FORECAST step", "From full overlap to none; not measured", _forecast),
    Column("Tokens/s", "Of the whole job", _field("tokens_per_s")),
    Column("Samples/s", "Of the whole job", _of(_samples_per_s, number)),
    Column("MFU", "Of the device's dense peak in that precision", _field("mfu", _PERCENT)),
    Column(
        "Speed-up", "Over the reference variant", _field("speedup", lambda x: f"{number(x, 3)}x")
    ),
    Column("GB/s", "Of memory, or a collective's algorithm bandwidth", _field("gb_per_s", _short)),
    Column("Bus GB/s", "As nccl-tests counts it", _field("bus_gb_per_s", _short)),
    Column("TFLOP/s", "Of the whole job", _field("tflops_per_s", _short)),
    Column("Compile", "With the state of the compiler's cache", _compile),
)


def filled(entries: Sequence[Entry]) -> list[tuple[Column, list[Cell]]]:
    """The columns in which some case has a figure."""
    columns = ((column, list(map(column.cell, entries))) for column in COLUMNS)
    return [(column, cells) for column, cells in columns if any(cells)]
