"""What a stored run lacks of its plan. No config is parsed, so it works on any machine."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..benchmarks.cases import CaseResults, Cases, PlannedCase, Unfinished
from ..benchmarks.labels import labels
from ..benchmarks.registry import kind_of
from ..errors import RequestError
from ..plan.saved import read_saved
from ..results import folder, journal
from ..results.case import Case
from ..results.decode import migrate
from ..results.plan import CaseGroup
from ..results.records import Result
from ..settings.stored_secrets import hidden_case


def with_unfinished(cases: list[CaseResults], path: Path) -> list[CaseResults]:
    """`path` is the run's folder or its results file."""
    home = path.parent if path.name == journal.FILE_NAME else path
    if not ((home / folder.PLAN).is_file() and (home / folder.REQUEST).is_file()):
        return cases
    try:
        unfinished = _unfinished(cases, home)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, RequestError):
        warnings.warn(f"Cannot use the plan in {home}, so the run may be incomplete.", stacklevel=1)
        return cases
    return [replace(case, unfinished=unfinished) for case in cases] if unfinished else cases


def _unfinished(cases: Cases, home: Path) -> Unfinished | None:
    config = read_saved(home / folder.REQUEST)["points"][0]["config"]
    if "search" in config and config["search"] is not None:
        return None if (home / folder.SEARCH).exists() else Unfinished()
    plan = read_saved(home / folder.PLAN)
    done, rounds = {case.id for case in cases}, defaultdict[str, set[int]](set)
    for record in (record for case in cases for record in case.records):
        rounds[_unit(record)].add(record.replicate)
    if any(own["id"] not in done for own in plan["cases"]):
        # Only a user's file can tell its variants, shape and dtype, so its cases get other ids.
        groups = (group for point in plan["points"] for group in _groups(point))
        done |= {case.id for group in groups if group.id in rounds for case in group.cases()}
    absent = [msgspec.convert(own["case"], Case) for own in plan["cases"] if own["id"] not in done]
    replicates = int(config["replicates"])
    short = sum(len(rounds[_unit(case.first)]) < replicates for case in cases)
    if not (absent or short):
        return None
    for case in absent:
        migrate(case)
    names = labels([*(PlannedCase(kind_of(c), hidden_case(c, set())) for c in absent), *cases])
    return Unfinished(len(names), names[: len(absent)], short, replicates)


def _unit(record: Result) -> str:
    """The id of what was launched together."""
    return record.group["id"] if record.group else record.id


def _groups(point: Any) -> Iterator[CaseGroup]:
    first = msgspec.convert(point["groups"]["first"], CaseGroup)
    for shape, dtype in point["groups"]["sizes"]:
        yield first.replace(case=first.case.replace(shape=shape and tuple(shape), dtype=dtype))
