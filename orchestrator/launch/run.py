"""One run from the planner's side: its folder at the start and its record at the end."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..plan.render import to_yaml
from ..plan.resolve import Plan
from ..records import folder, journal
from ..records.files import read_json, to_json, write_json
from ..records.machine import Machine
from ..records.result import SCHEMA, Failure, RankResult, Result, Summary
from . import environment
from .scratch import Scratch
from .watch import Limits


@dataclass(frozen=True)
class Outcome:
    """`record` is the line in results.jsonl. `write_error` says why it is not there, if so."""

    folder: str
    record: dict[str, Any]
    write_error: str | None = None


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


def begin(plan: Plan, machine: Machine) -> Run:
    """Claims the run's folder, and saves the resolved config and the plan in it."""
    code = environment.describe_code(plan.case)
    path = folder.claim(plan.config.out, to_yaml(plan.config))
    cases = [{"id": plan.case.id, "case": asdict(plan.case)}]
    write_json(path / folder.PLAN, {"schema": SCHEMA, "cases": cases}, indent=2)
    return Run(plan, machine, path, datetime.now(UTC).isoformat(timespec="seconds"), code)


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
    write_error = None
    try:
        journal.append(run.folder, result)
    except OSError as error:
        write_error = f"Cannot write {run.folder / journal.FILE_NAME}: {error.strerror}."
    return Outcome(str(run.folder), json.loads(to_json(result)), write_error)
