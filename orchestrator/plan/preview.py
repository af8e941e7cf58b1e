"""What `dry_run=true` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import Unfit
from ..records.point import Point
from . import rules, schedule
from .collplan import plan_collective
from .collschema import CollectiveConfig
from .opplan import plan_operator
from .render import arguments_of, case_line, collective_line, one_line, without_flags
from .request import Request
from .schema import Config


def preview(request: Request) -> tuple[list[str], list[str]]:
    """A line for each case, with `auto` where only the target can tell, and the notes."""
    lines: list[tuple[Any, str]] = []
    notes: list[str] = []
    for ask in request.asks:
        try:
            if isinstance(ask.config, Config):
                rules.check(ask.config)
                lines.append((None, one_line(ask.config)))
            elif isinstance(ask.config, CollectiveConfig):
                cases = plan_collective(ask.config).cases
                lines += ((ask.arguments, collective_line(ask.config, case)) for case in cases)
            else:
                plan = plan_operator(ask.config)
                lines += ((ask.arguments, case_line(case)) for case in plan.cases())
                notes += plan.notes
        except Unfit as fault:
            notes.append(f"{' '.join(without_flags(ask.arguments))} will be skipped: {fault}")
    if request.search is not None:
        notes.append("The search chooses among these, and chooses their batch sizes.")
    elif request.shared.replicates > 1:
        notes.append(f"Each case will be launched {request.shared.replicates} times.")
    return [line for _, line in dict.fromkeys(lines)], list(dict.fromkeys(notes))


def preview_missing(
    request: Request, points: Sequence[Point] | None, records: Sequence[Mapping[str, Any]]
) -> list[str]:
    if points is None:
        return preview(request)[0]
    tasks = schedule.missing(schedule.tasks_of(points, request.shared.replicates), records)
    return [
        f"{line} (replicate {task.replicate})"
        for task in tasks
        for line in (
            map(case_line, task.group.cases())
            if task.case.is_operator
            else [" ".join(without_flags(arguments_of(task)))]
        )
    ]
