"""request.json and plan.json, from which a run can go on in another process."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import RequestError
from ..records import folder
from ..records.files import save, to_json
from ..records.point import Point
from ..records.result import SCHEMA
from ..records.text import read_text
from ..workloads.userfiles import user_path
from .opschema import OpConfig
from .request import Request
from .schedule import distinct

# Larger files are for programs, and indenting them takes seconds.
INDENT_UP_TO = 200


def request_text(request: Request) -> str:
    indent = 2 if len(request.asks) <= INDENT_UP_TO else None
    return to_json({"schema": SCHEMA, **request.to_json()}, indent) + "\n"


def load_request(path: Path) -> Request:
    if not (path / folder.REQUEST).is_file():
        why = f"it has no {folder.REQUEST}" if path.is_dir() else "it is not a folder"
        raise RequestError(
            f"{path} holds no run to resume: {why}. If the command was killed as it started, "
            "run it again."
        )
    with _reading(path / folder.REQUEST) as data:
        return Request.from_json(data)


def _plan_text(points: Sequence[Point]) -> str:
    cases = {c.id: c for point in distinct(points) for group in point.groups for c in group.cases()}
    plan = {
        "schema": SCHEMA,
        "cases": [{"id": case_id, "case": case} for case_id, case in cases.items()],
        "points": [point.to_json() for point in points],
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
        return [
            replace(
                Point.from_json(point),
                timeout_s=ask.config.timeout_s,
                compile_timeout_s=ask.config.compile_timeout_s,
            )
            for point, ask in zip(data["points"], request.asks, strict=True)
        ]


def load_verdict(path: Path) -> dict[str, Any] | None:
    """What a search found, once it has finished."""
    if not (path / folder.SEARCH).exists():
        return None
    with _reading(path / folder.SEARCH) as data:
        return {key: data[key] for key in ("winners", "over_limit", "notes")}


def save_verdict(path: Path, verdict: dict[str, Any]) -> None:
    save(path / folder.SEARCH, to_json({"schema": SCHEMA, **verdict}, indent=2) + "\n")


def with_own_shape_files(request: Request, path: Path) -> Request:
    """Copies them into the folder, as the user may edit them while the job is in the queue."""
    asks, copies = list(request.asks), dict[Path, Path]()
    for number, ask in enumerate(asks):
        if isinstance(ask.config, OpConfig) and ask.config.shapes_file is not None:
            source = user_path(ask.config.shapes_file)
            if source not in copies:
                copies[source] = shutil.copyfile(
                    source, path / f"shapes{len(copies)}-{source.name}"
                )
            asks[number] = replace(ask, config=replace(ask.config, shapes_file=str(copies[source])))
    return replace(request, asks=tuple(asks))


@contextmanager
def _reading(file: Path) -> Iterator[Any]:
    try:
        data = json.loads(read_text(file))
        if data["schema"] > SCHEMA:
            raise ValueError("a later release wrote it, so upgrade orchestrator")
        yield data
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise RequestError(f"Cannot use {file}: {cause}.") from None
