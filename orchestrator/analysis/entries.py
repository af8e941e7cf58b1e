"""A case with all its launches in one run, and the figures that it is judged by."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..records.case import Kind, kind_of
from ..records.result import FAILURES
from .naming import flat_settings, grouped
from .replicates import combined, time_field

Record = Mapping[str, Any]
METRICS = ("time", "memory", "compile")


@dataclass(frozen=True, eq=False)
class Entry:
    records: Sequence[Record]
    run: str = ""
    # A search chose to try it, and found it to need more than its limit of memory.
    trial: bool = False
    over_limit: bool = False

    @property
    def id(self) -> str:
        return self.records[0]["id"]

    @property
    def case(self) -> Record:
        return self.records[0]["case"]

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.case)

    @cached_property
    def settings(self) -> dict[str, str]:
        return flat_settings(self.case)

    @cached_property
    def good(self) -> list[Record]:
        """The launches that count. A case that was ever incorrect has none."""
        wrong = any(record["status"] == "incorrect" for record in self.records)
        return [record for record in self.records if record["status"] == "ok" and not wrong]

    @cached_property
    def failed(self) -> list[Record]:
        return [record for record in self.records if record["status"] in FAILURES]

    @cached_property
    def whole(self) -> Record:
        """One record for all launches."""
        return combined(self.records)

    @property
    def summary(self) -> Record:
        return self.whole["summary"] if self.good else {}

    @property
    def environment(self) -> Record:
        return (self.good or self.records)[0]["environment"]

    @property
    def device(self) -> str:
        return self.environment["device"] + " (CPU)" * (self.case["device"] == "cpu")

    @cached_property
    def marks(self) -> tuple[str, ...]:
        """What must stand beside each of its figures."""
        names = {"emulated": "EMULATED", "shared_device": "SHARED GPU", "interpreted": "NOT TIMED"}
        marks = [mark for key, mark in names.items() if any(r[key] for r in self.records)]
        return (*marks, *["OVER THE LIMIT"] * self.over_limit)

    @cached_property
    def typed(self) -> dict[str, str]:
        """The settings that its command names."""
        words = (word.partition("=") for word in self.records[0]["arguments"] or ())
        return {key: value for key, _, value in words}

    @property
    def command(self) -> str | None:
        """None for what `bench` measured in its caller's process."""
        arguments = self.records[0]["arguments"]
        return None if arguments is None else f"python -m orchestrator {shlex.join(arguments)}"

    def field(self, metric: str) -> str:
        """The field of the summary that stands for one of METRICS."""
        if metric != "memory":
            return time_field(self.kind) if metric == "time" else "compile_s"
        on_cpu = self.case["device"] == "cpu"
        if self.kind == "operator":
            return "extra_host_bytes" if on_cpu else "extra_device_bytes"
        return "peak_resident_bytes" if on_cpu else "peak_allocated_bytes"

    def figure(self, metric: str) -> Any:
        return self.summary.get(self.field(metric))


def entries_of(records: Iterable[Record], run: str = "") -> list[Entry]:
    by_id = grouped(records, lambda record: record["id"])
    return [Entry(launches, run) for launches in by_id.values()]
