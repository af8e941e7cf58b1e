"""request.json and plan.json, from which a run can go on in another process."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..benchmarks.operator.config import OperatorConfig
from ..config.parse import parse, to_tree
from ..errors import RequestError
from ..results import folder
from ..results.decode import migrate
from ..results.files import save, to_json
from ..results.journal import MAX_LINE_BYTES
from ..results.plan import CaseGroup, Point
from ..results.records import SCHEMA, SearchResult
from ..settings.common import CommonConfig
from ..workloads.userfiles import user_path
from .request import Request, RequestedPoint
from .schedule import distinct

# Larger files are for programs, and indenting them takes seconds.
INDENT_UP_TO = 200


def request_text(request: Request) -> str:
    points = [{"arguments": p.arguments, "config": to_tree(p.config)} for p in request.points]
    indent = 2 if len(points) <= INDENT_UP_TO else None
    return to_json({"schema": SCHEMA, "home": request.home, "points": points}, indent) + "\n"


def _packed(point: Point) -> dict[str, Any]:
    """The groups differ only in shape and dtype, so one stands for all."""
    sizes = [(group.case.shape, group.case.dtype) for group in point.groups]
    return structs.asdict(point) | {"groups": {"first": point.groups[0], "sizes": sizes}}


def _unpacked(data: Any, config: CommonConfig) -> Point:
    first = msgspec.convert(data["groups"]["first"], CaseGroup)
    migrate(first.case)
    sizes = msgspec.convert(data["groups"]["sizes"], list[tuple[tuple[int, ...] | None, str]])
    cases = (first.case.replace(shape=shape, dtype=dtype) for shape, dtype in sizes)
    return msgspec.convert({**data, "groups": ()}, Point).replace(
        groups=tuple(first.replace(case=case) for case in cases),
        timeout_s=config.timeout_s,
        compile_timeout_s=config.compile_timeout_s,
    )


def load_request(path: Path) -> Request:
    if not (path / folder.REQUEST).is_file():
        why = f"it has no {folder.REQUEST}" if path.is_dir() else "it is not a folder"
        raise RequestError(
            f"{path} holds no run to resume: {why}. If the command was killed as it started, "
            "run it again."
        )
    with _reading(path / folder.REQUEST) as data:
        points = (RequestedPoint(tuple(p["arguments"]), parse(p["config"])) for p in data["points"])
        return Request(tuple(points), data["home"])


def _plan_text(points: Sequence[Point]) -> str:
    cases = {c.id: c for point in distinct(points) for group in point.groups for c in group.cases()}
    plan = {
        "schema": SCHEMA,
        "cases": [{"id": case_id, "case": case} for case_id, case in cases.items()],
        "points": list(map(_packed, points)),
    }
    return to_json(plan, 2 if len(cases) <= INDENT_UP_TO else None) + "\n"


def keep_plan(path: Path, request: Request, points: list[Point]) -> list[Point]:
    """Saves `points`. If another job of an array was first, its plan is the one that counts."""
    with suppress(FileExistsError):
        save(path / folder.PLAN, _plan_text(points), exclusive=True)
        return points
    return load_plan(path, request) or points


def load_plan(path: Path, request: Request) -> list[Point] | None:
    """The saved points, with the time limits that `request` now has."""
    if not (path / folder.PLAN).exists():
        return None
    with _reading(path / folder.PLAN) as data:
        pairs = zip(data["points"], request.points, strict=True)
        return [_unpacked(point, requested.config) for point, requested in pairs]


def load_verdict(path: Path) -> SearchResult | None:
    """What a search found, once it has finished."""
    if not (path / folder.SEARCH).exists():
        return None
    with _reading(path / folder.SEARCH) as data:
        return msgspec.convert(data, SearchResult)


def save_verdict(path: Path, verdict: SearchResult) -> None:
    save(path / folder.SEARCH, to_json({"schema": SCHEMA, **verdict}, indent=2) + "\n")


def with_own_shape_files(request: Request, path: Path) -> Request:
    """Copies them into the folder, as the user may edit them while the job is in the queue."""
    points, copies = list(request.points), dict[Path, Path]()
    for number, point in enumerate(points):
        config = point.config
        if isinstance(config, OperatorConfig) and config.shapes_file is not None:
            source = user_path(config.shapes_file)
            if source not in copies:
                copy = path / f"shapes{len(copies)}-{source.name}"
                copies[source] = shutil.copyfile(source, copy)
            points[number] = replace(point, config=replace(config, shapes_file=str(copies[source])))
    return replace(request, points=tuple(points))


def read_saved(file: Path) -> Any:
    """A request or a plan as plain data, which needs none of the user's files."""
    with _reading(file) as data:
        return data


@contextmanager
def _reading(file: Path) -> Iterator[Any]:
    try:
        if file.stat().st_size > MAX_LINE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_LINE_BYTES >> 20} MiB")
        data = json.loads(file.read_bytes())
        if data["schema"] > SCHEMA:
            raise ValueError("a later release wrote it, so upgrade orchestrator")
        yield data
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise RequestError(f"Cannot use {file}: {cause}.") from None
