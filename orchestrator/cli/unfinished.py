"""What a stored run lacks of its plan. No config is parsed, so it works on any machine."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import msgspec

from ..benchmarks.cases import CaseResults, Cases, PlannedCase, Unfinished
from ..benchmarks.labels import labels
from ..benchmarks.registry import kind_of
from ..errors import RequestError
from ..results import folder, journal
from ..results.case import Case
from ..results.decode import migrate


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
    config = json.loads((home / folder.REQUEST).read_bytes())["points"][0]["config"]
    if "search" in config and config["search"] is not None:
        return None if (home / folder.SEARCH).exists() else Unfinished()
    planned = json.loads((home / folder.PLAN).read_bytes())["cases"]
    done = {case.id for case in cases}
    if lacking := [own for own in planned if own["id"] not in done]:
        # Only a user's file can tell its variants, so the plan has one case for them all.
        done = {
            case.case.replace(variant=None, executor="eager").id
            for case in cases
            if case.case.variant
        }
    absent = [msgspec.convert(own["case"], Case) for own in lacking if own["id"] not in done]
    for case in absent:
        migrate(case)
    replicates = int(config["replicates"])
    short = sum(len(case.records) < replicates for case in cases)
    if not (absent or short):
        return None
    named = [PlannedCase(kind_of(case), case) for case in absent]
    return Unfinished(
        len(cases) + len(absent), labels([*named, *cases])[: len(named)], short, replicates
    )
