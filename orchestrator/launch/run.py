"""One run from the planner's side: its folder at the start and its records at the end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..plan.render import to_yaml
from ..plan.resolve import Plan
from ..plan.schema import Shared
from ..records import folder, journal
from ..records.case import Case
from ..records.files import read_json, to_plain, write_json
from ..records.machine import Machine
from ..records.result import SCHEMA, Failure, RankResult, Result, Summary
from . import environment
from .scratch import Scratch
from .watch import Limits


@dataclass(frozen=True)
class Outcome:
    """The last `unwritten` of `records` are not in results.jsonl, because of `write_error`."""

    folder: str
    records: list[dict[str, Any]]
    write_error: str | None = None
    unwritten: int = 0
    notes: Sequence[str] = ()

    @property
    def succeeded(self) -> bool:
        """Something ran, and nothing failed."""
        statuses = {record["status"] for record in self.records}
        return statuses - {"skipped"} == {"ok"} and self.write_error is None


class Recorder:
    """Appends results to a run's journal, and keeps them in case that fails."""

    def __init__(self, path: Path) -> None:
        self.write_error: str | None = None
        self._path, self._written = path, 0
        self._records: list[dict[str, Any]] = []

    def add(self, result: Result) -> None:
        self._records.append(to_plain(result))

    def flush(self) -> None:
        if self.write_error is None and self._written < len(self._records):
            try:
                journal.append(self._path, self._records[self._written :])
                self._written = len(self._records)
            except OSError as error:
                self.write_error = (
                    f"Cannot write {self._path / journal.FILE_NAME}: {error.strerror}."
                )

    def outcome(self, notes: Sequence[str] = ()) -> Outcome:
        self.flush()
        unwritten = len(self._records) - self._written
        return Outcome(str(self._path), self._records, self.write_error, unwritten, notes)


@dataclass(frozen=True)
class Run:
    plan: Plan
    machine: Machine
    folder: Path
    started_at: str
    code: dict[str, Any]

    @property
    def limits(self) -> Limits:
        return Limits(self.plan.config.timeout_s, self.plan.config.compile_timeout_s)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def open_folder(config: Shared, cases: Iterable[Case]) -> tuple[Path, str]:
    """Claims a run's folder and saves the config and the plan in it. Returns it, and the time."""
    path = folder.claim(config.out, to_yaml(config))
    planned = [{"id": case.id, "case": case} for case in cases]
    write_json(path / folder.PLAN, {"schema": SCHEMA, "cases": planned}, indent=2)
    return path, now()


def begin(plan: Plan, machine: Machine) -> Run:
    code = environment.describe_code(plan.case)
    return Run(plan, machine, *open_folder(plan.config, [plan.case]), code)


def conclude(run: Run, scratch: Scratch, failure: Failure | None) -> Outcome:
    """Turns what rank 0 gathered, or the failure, into a record, and appends it to the journal."""
    # Not at the top: pandas takes half a second, which a refused request should not wait for.
    from ..analysis.doubts import doubts
    from ..analysis.summary import shares_device, summarise

    case, warnings = run.plan.case, list(run.plan.warnings)
    if failure is None:
        gathered = read_json(scratch.gathered)
        ranks, variables = [RankResult(**rank) for rank in gathered["ranks"]], gathered["variables"]
        summary, lag = summarise(case, ranks, run.plan.config.peak_tflops)
        warnings += doubts(case, ranks, summary, lag, run.machine.cores)
    else:
        ranks, variables = [RankResult(rank=rank) for rank in range(case.world_size)], None
        summary = Summary()
    result = Result(
        id=case.id,
        status="ok" if failure is None else failure.status,
        reason=None if failure is None else failure.reason,
        failed_rank=None if failure is None else failure.rank,
        shared_device=run.plan.shared_device or shares_device(ranks),
        started_at=run.started_at,
        case=case,
        ranks=ranks,
        summary=summary,
        warnings=warnings,
        environment=environment.describe(case, run.machine, ranks, run.code, variables),
    )
    recorder = Recorder(run.folder)
    recorder.add(result)
    return recorder.outcome()
