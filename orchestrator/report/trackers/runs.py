"""Results in the terms that all trackers share: a run for each launch, and one for the report."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from ...benchmarks.cases import CaseResults, Cases
from ...benchmarks.labels import full_name
from ...display.text import joined, one_line, printable
from ...errors import RequestError
from ...results.case import digest
from ...results.metrics import METRICS
from ...results.records import FAILURES, Result
from ...settings.parser import show

Place = TypeVar("Place")
PAGE = "report.html"
SERIES = (
    "step_ms", "host_ms", "wait_ms", "data_wait_ms", "step_forward_ms", "step_backward_ms",
    "step_optimizer_ms", "step_other_ms", "first_token_ms", "token_ms",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TrackerRun:
    """`key` is the same in every export of a launch, and `version` for as long as its content."""

    key: str
    name: str
    started_s: float
    # The case's id, which the launches of a case share.
    group: str | None = None
    failed: bool = False
    skipped: bool = False
    marks: Sequence[str] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    series: Mapping[str, Sequence[float]] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def version(self) -> str:
        # The name is left out, since a later release may word it differently.
        return digest([self.key, self.parameters, self.metrics, self.series, self.tags])

    @property
    def typed_parameters(self) -> dict[str, Any]:
        """With numbers as numbers, for a tracker that sorts and plots by them."""
        return {name: _typed(text) for name, text in self.parameters.items()}

    def steps(self) -> Iterator[dict[str, float]]:
        for step in range(max(map(len, self.series.values()), default=0)):
            yield {name: own[step] for name, own in self.series.items() if step < len(own)}


@dataclass(frozen=True)
class TrackerExport:
    """`overview` stands for the whole results folder, and has the report `page`.

    A folder may have been moved and added to, so an earlier overview is found by its launches.
    """

    project: str
    overview: TrackerRun
    launches: Sequence[TrackerRun]
    page: bytes

    def earlier_overview(self, by_launch: Mapping[str, Place]) -> Place | None:
        """`by_launch` has the overview of each launch that the tracker knows."""
        return next((by_launch[own.key] for own in self.launches if own.key in by_launch), None)


def tracker_export(project: str, name: str, cases: Cases, page: str) -> TrackerExport:
    launches, seen = [], Counter[str]()
    for case in cases:
        for record in case.records:
            # Calls of `bench` can share their id, their replicate and their second.
            seen[key := _key(record)] += 1
            launches.append(_launch(case, record, digest([key, seen[key]])))
    overview = TrackerRun(
        key=digest(["overview", launches[0].key]),
        name=one_line(name),
        started_s=min(own.started_s for own in launches),
        tags={"launches": str(len(launches)), "content": digest([own.version for own in launches])},
    )
    return TrackerExport(project, overview, launches, page.encode())


def is_uri(target: str) -> bool:
    return re.match(r"[a-z][a-z0-9+-]*://|databricks$", target) is not None


def _typed(text: str) -> Any:
    """Only what is written as Python would write it, so that a revision such as 1e5 stays text."""
    if re.fullmatch(r"0|-?[1-9]\d{0,14}", text):
        return int(text)
    if re.fullmatch(r"-?\d[\d.]*(e[-+]\d+)?", text) and text.count(".") < 2:
        return float(text) if repr(float(text)) == text else text
    return text


def _key(record: Result) -> str:
    return digest([*record.key, record.started_at, record.environment["host"]])


def _started_s(record: Result) -> float:
    try:
        return datetime.fromisoformat(record.started_at).timestamp()
    except ValueError:
        raise RequestError(f"The `started_at` of case {record.id} is not a time.") from None


def _launch(case: CaseResults, record: Result, key: str) -> TrackerRun:
    # So that a chart of a metric never has emulated or shared-GPU values beside measured ones.
    prefix = "emulated/" if record.emulated else "shared_gpu/" if record.shared_device else ""
    counts = any(record is own for own in case.good)
    summary = dict(_flat({name: record.summary.value(name) for name in METRICS} if counts else {}))
    numbers = {name: own for name, own in summary.items() if type(own) in (int, float)}
    pace = [rank for rank in record.ranks if counts and rank.rank == record.summary.pace_rank]
    ranks = pace or (record.ranks[:1] if counts else [])
    place = record.environment
    tags = {
        "case_id": record.id,
        "kind": case.kind.name,
        "replicate": record.replicate,
        "status": record.status,
        "marks": joined(*case.marks, by=", "),
        "reason": record.reason,
        "warnings": "\n".join(record.warnings),
        "started_at": record.started_at,
        "device_name": record.device,
        "torch": place["versions"].get("torch"),
        "git_commit": place["git_commit"],
        **{name: own for name, own in summary.items() if name not in numbers},
    }
    return TrackerRun(
        key=key,
        name=one_line(printable(joined(full_name(case), *case.marks, f"#{record.replicate}"))),
        started_s=_started_s(record),
        group=record.id,
        failed=record.status in FAILURES,
        skipped=record.status == "skipped",
        marks=[*map(str, case.marks)],
        parameters={printable(name): printable(own) for name, own in case.settings.items()},
        metrics={printable(prefix + name): own for name, own in numbers.items()},
        series={
            f"{prefix}steps/{name}": own
            for rank in ranks
            for name in SERIES
            if (own := getattr(rank, name))
        },
        tags={
            printable(name): printable(show(own)) for name, own in tags.items() if own or own == 0
        },
    )


def _flat(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}/")
        elif value is not None and value != []:
            yield prefix + name, value
