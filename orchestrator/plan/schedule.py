"""Which tasks are left, in which order they run, and which of them can share workers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..records.case import EXTRAS, Case, Kind
from ..records.journal import key_of
from ..records.point import Point, Task


@dataclass(frozen=True)
class Need:
    """What is fixed when workers start. Tasks with equal needs run in the same processes."""

    device: str
    world_size: int
    kind: Kind = "model"
    env: tuple[tuple[str, str], ...] = ()
    # A user's file may change anything in the process that imports it.
    file: str | None = None
    # Other packages stay in memory, and TorchBench's models set switches when they are imported.
    package: str | None = None
    # So may the package or the file of an executor.
    executor: str | None = None
    offloaded: bool = False
    # The id of a case that wants an empty compiler cache, and so workers of its own.
    cold: str | None = None
    # The id of a model after which a profiler or the compiler stays at work in the process.
    inspected: str | None = None
    replicate: int = 0

    @classmethod
    def of(cls, case: Case, replicate: int = 0) -> "Need":
        family = case.workload_args["family"]
        return cls(
            package={"hf": family, "litgpt": family, "torchbench": case.id}.get(family),
            device=case.device,
            world_size=case.processes,
            kind=case.kind,
            env=tuple((case.env or {}).items()),
            file=case.file,
            executor=None
            if case.executor in ("eager", "compile", "cudagraphs", "triton")
            else case.executor_args.get("path", case.executor.removesuffix("fx")),
            offloaded=bool(case.strategy_args.get("cpu_offload")),
            cold=case.id if case.executor_args.get("cache") == "cold" else None,
            inspected=case.id
            if case.kind == "model" and (case.profiled or case.graph_options)
            else None,
            replicate=replicate,
        )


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
    groups = (replace(group, case=replace(group.case, **extras)) for group in point.groups)
    return replace(point, groups=tuple(groups))


def share_of(points: Sequence[Point], part: int, parts: int) -> list[Point]:
    """What one job of an array runs. All replicates of a point stay on the same nodes."""
    return distinct(points)[part::parts]


def tasks_of(points: Sequence[Point], replicates: int) -> list[Task]:
    """Round by round, every second one backwards, so that a drift favours no case."""
    tasks: dict[tuple[str, int], Task] = {}
    for replicate in range(replicates):
        shifts: dict[Need, list[Point]] = {}
        for point in distinct(points)[:: -1 if replicate % 2 else 1]:
            shifts.setdefault(Need.of(point.case), []).append(point)
        for shift in shifts.values():
            # The compiler stays in memory once it is loaded, where an eager case would count it.
            for point in sorted(shift, key=lambda point: point.case.executor != "eager"):
                for group in point.groups:
                    tasks.setdefault((group.id, replicate), Task(point, group, replicate))
    return list(tasks.values())


def missing(tasks: Sequence[Task], records: Sequence[Mapping[str, Any]]) -> list[Task]:
    """The tasks that still have a case without a record."""
    if not records:
        return list(tasks)
    done = set(map(key_of, records))
    members = {
        (record["group"]["id"], record["replicate"]): record["group"]["members"]
        for record in records
        if record.get("group")
    }

    def ids(task: Task) -> Iterable[str]:
        found = members.get((task.group.id, task.replicate))
        return found or (case.id for case in task.group.cases())

    return [task for task in tasks if any((id_, task.replicate) not in done for id_ in ids(task))]


def in_plan_order(
    points: Sequence[Point], records: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    groups = [group for point in points for group in point.groups]
    place: dict[str, int] = {}
    for number, group in enumerate(groups):
        place.setdefault(group.id if group.case.is_operator else group.case.id, number)

    def key(record: Mapping[str, Any]) -> tuple[int, int, int]:
        group = record.get("group") or {"id": record["id"], "members": [record["id"]]}
        return (
            place.get(group["id"], len(groups)),
            record["replicate"],
            group["members"].index(record["id"]),
        )

    return sorted(records, key=key)
