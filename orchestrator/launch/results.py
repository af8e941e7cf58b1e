"""Makes the result of a model or a collective from what its ranks reported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..analysis.collectives import collective_doubts, summarise_collective
from ..analysis.doubts import doubts, from_ranks
from ..analysis.summary import shares_device, summarise, untimed
from ..records.point import Task
from ..records.result import Failure, RankResult, Result


@dataclass(frozen=True)
class Report:
    """`messages` are rank 0's, merged. `failure` came after the figures, in a later pass."""

    messages: Mapping[str, Any]
    failure: Failure | None
    started_at: str

    @cached_property
    def ranks(self) -> list[RankResult]:
        return [RankResult(**rank) for rank in self.messages["ranks"]]


def measured(task: Task, report: Report, cores: int, environment: dict[str, Any]) -> Result:
    case, ranks, said = task.case, report.ranks, report.messages
    reason, failed_rank = said.get("reason"), said.get("rank")
    interpreted = any(rank.interpreted for rank in ranks)
    if case.kind == "collective":
        summary = summarise_collective(case, ranks, task.point.peak_tflops)
        warnings = list(collective_doubts(case, ranks, summary, cores))
        reason, failed_rank = _first_fault(said["faults"])
    elif interpreted:
        # A rank that ran no kernel has waited for one that did.
        ranks = [rank.as_interpreted() for rank in ranks]
        summary, warnings = untimed(case, ranks), list(from_ranks(ranks))
    else:
        summary, lag = summarise(case, ranks, task.point.peak_tflops)
        warnings = doubts(case, ranks, summary, lag, cores)
    warnings += said.get("warnings", ())
    if report.failure is not None and case.checked and not said.keys() & {"check", "warnings"}:
        advice = " A smaller batch gets it checked." * (report.failure.status == "oom")
        warnings.append(f"It was not checked, since eager failed.{advice} {report.failure.reason}")
    elif report.failure is not None and case.graph_options and "graphs" not in said:
        warnings.append(f"Its graphs could not be captured. {report.failure.reason}")
    return Result(
        id=case.id,
        status="incorrect" if reason else "ok",
        reason=reason,
        failed_rank=failed_rank if reason else None,
        shared_device=case.processes > 1 and shares_device(ranks),
        emulated=case.emulation is not None,
        interpreted=interpreted,
        started_at=report.started_at,
        case=case,
        ranks=ranks,
        summary=summary,
        check=said.get("check"),
        warnings=warnings,
        environment=environment,
    )


def _first_fault(faults: Sequence[str | None]) -> tuple[str | None, int | None]:
    wrong = [rank for rank, fault in enumerate(faults) if fault]
    if not wrong:
        return None, None
    others = f" {len(wrong)} of {len(faults)} ranks had some." * (len(wrong) > 1)
    return f"Rank {wrong[0]} had {faults[wrong[0]]}.{others}", wrong[0]
