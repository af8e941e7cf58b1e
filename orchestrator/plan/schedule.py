"""From a request to tasks: its points on the nodes at hand, their order, and what is left."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..benchmarks.registry import kind_for, kind_of
from ..errors import Infeasible
from ..launch.placement import Allocation
from ..launch.supervisor import Task
from ..results.case import EXTRAS, Case
from ..results.plan import CaseGroup, Point
from ..results.records import Membership, Result
from ..results.stats import grouped
from ..settings.parser import with_arguments, without_flags
from .request import Request, RequestedPoint
from .search_space import search_effort


def plan_points(request: Request, allocation: Allocation) -> list[Point]:
    """A point that cannot run here is one to skip, unless that goes for all of them."""
    points = [plan_point(requested, allocation) for requested in request.points]
    if all(point.skip for point in points):
        raise Infeasible(str(points[0].skip))
    return points


def plan_point(requested: RequestedPoint, allocation: Allocation) -> Point:
    config, kind = requested.config, kind_for(requested.config)
    try:
        _, point = kind.plan(config, allocation)
    except Infeasible as refusal:
        point = Point(groups=(CaseGroup(kind.skipped_case(config, allocation)),), skip=str(refusal))
    if point.case.kind != kind.name:
        raise TypeError(f"{type(kind).__name__} planned a case of the kind '{point.case.kind}'.")
    return point.replace(
        arguments=requested.arguments,
        timeout_s=config.timeout_s,
        compile_timeout_s=config.compile_timeout_s,
        peak_tflops=config.peak_tflops,
    )


def idle_note(points: Sequence[Point], allocation: Allocation) -> list[str]:
    cases = {(p.case.device == "cuda", p.case.processes) for p in points if not p.skip}
    used = max((allocation.place(*case)[-1].member + 1 for case in cases), default=0)
    size, noun = len(allocation.members), "processes" if allocation.one_each else "nodes"
    return [f"No case needs more than {used} of the {size} {noun}."] if 0 < used < size else []


def distinct(points: Iterable[Point]) -> list[Point]:
    """Without the points that only repeat an earlier one."""
    found: dict[Any, Point] = {}
    for point in points:
        sizes = tuple((group.case.shape, group.case.dtype) for group in point.groups)
        key = point.groups[0].id, sizes
        if key not in found or (found[key].skip and not point.skip):
            found[key] = point
        elif any(getattr(point.case, name) for name in EXTRAS):
            found[key] = _with_extras(found[key], point.case)
    return list(found.values())


def _with_extras(point: Point, other: Case) -> Point:
    """`point`, with what a repeat of it asks to have found out as well."""
    extras = {name: getattr(point.case, name) or getattr(other, name) for name in EXTRAS}
    groups = (group.replace(case=group.case.replace(**extras)) for group in point.groups)
    return point.replace(groups=tuple(groups))


def share_of(points: Sequence[Point], part: int, parts: int) -> list[Point]:
    """What one job of an array runs. All replicates of a point stay on the same nodes."""
    return distinct(points)[part::parts]


def point_tasks(point: Point, replicate: int) -> list[Task]:
    kind = kind_of(point.case)
    workers = kind.worker_spec(point.case, replicate)
    return [
        Task(point, group, workers, with_arguments(point.arguments, **kind.overrides(group.case)))
        for group in point.groups
    ]


def tasks_of(points: Sequence[Point], replicates: int) -> list[Task]:
    """Round by round, every second one backwards, so that a drift favours no case."""
    tasks, unique = dict[tuple[str, int], Task](), distinct(points)
    for replicate in range(replicates):
        ordered = (point_tasks(p, replicate) for p in unique[:: -1 if replicate % 2 else 1])
        for sharing in grouped(ordered, lambda own: own[0].workers).values():
            # The compiler stays in memory once it is loaded, where an eager case would count it.
            sharing.sort(key=lambda own: own[0].case.executor != "eager")
            for task in itertools.chain(*sharing):
                tasks.setdefault((task.group.id, replicate), task)
    return list(tasks.values())


def missing(tasks: Sequence[Task], records: Sequence[Result]) -> list[Task]:
    """The tasks that still have a case without a record."""
    if not records:
        return list(tasks)
    done = {record.key for record in records}
    members = {(r.group["id"], r.replicate): r.group["members"] for r in records if r.group}

    def ids(task: Task) -> Iterable[str]:
        found = members.get((task.group.id, task.replicate))
        return found or (case.id for case in task.group.cases())

    return [task for task in tasks if any((id_, task.replicate) not in done for id_ in ids(task))]


def in_plan_order(points: Sequence[Point], records: Sequence[Result]) -> list[Result]:
    groups = [group for point in points for group in point.groups]
    place: dict[str, int] = {}
    for number, group in enumerate(groups):
        place.setdefault(group.id, number)
        place.setdefault(group.case.id, number)

    def key(record: Result) -> tuple[int, int, int]:
        group = record.group or Membership(id=record.id, members=[record.id])
        members = {member: at for at, member in enumerate(group["members"])}
        return place.get(group["id"], len(groups)), record.replicate, members.get(record.id, 0)

    return sorted(records, key=key)


def preview(request: Request) -> tuple[list[str], list[str]]:
    """What dry_run=true prints: a line for each case, and notes."""
    lines: dict[str, list[str]] = {}
    notes: list[str] = []
    runnable = []
    for point in request.points:
        try:
            lines[repr(point.config)], own = kind_for(point.config).preview(point.config)
            runnable.append(point.config)
            notes += own
        except Infeasible as refusal:
            notes.append(f"{' '.join(without_flags(point.arguments))} will be skipped: {refusal}")
    if request.search is not None:
        notes.append("The search chooses among these, and chooses their batch sizes.")
        notes += search_effort(runnable)
    elif request.shared.replicates > 1:
        notes.append(f"Each case will be launched {request.shared.replicates} times.")
    return list(itertools.chain(*lines.values())), list(dict.fromkeys(notes))


def preview_missing(
    request: Request, points: Sequence[Point] | None, records: Sequence[Result]
) -> list[str]:
    if points is None:
        return preview(request)[0]
    return [
        f"{line} (replicate {task.replicate})"
        for task in missing(tasks_of(points, request.shared.replicates), records)
        for line in kind_of(task.case).preview_task(task)
    ]
