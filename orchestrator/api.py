"""The Python interface."""

import os
import shlex
import warnings
from collections.abc import Sequence
from typing import Literal

import pandas as pd

from .errors import RequestError, suggest
from .launch.supervisor import Listener
from .plan.amend import Amendment, statuses_to_retry
from .plan.request import read_request
from .results import journal
from .results.decode import gc_paused
from .results.frames import TABLES, to_frame
from .results.records import Outcome
from .runner import execute
from .settings.stored_secrets import with_secrets_hidden
from .workloads.userfiles import user_path

_MULTIRUN = ("-m", "--multirun")


def run(
    overrides: Sequence[str], *, config_dir: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Runs what `python -m orchestrator OVERRIDES` would, without printing, and returns its frame.

    A case that fails is a row with that `status`. A bad request raises `RequestError`.
    """
    words = _words(overrides)
    request = read_request(
        [word for word in words if word not in _MULTIRUN],
        [] if config_dir is None else [user_path(config_dir)],
        multirun=any(word in _MULTIRUN for word in words),
    )
    if request.shared.dry_run:
        print(*execute.dry_run(request)[0], sep="\n")
        return to_frame([])
    return _frame(execute.execute(request, _Warner()))


def resume(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), *, retry: Sequence[str] = ()
) -> pd.DataFrame:
    """Runs what is missing in a run's folder, and again the cases with a status in `retry`."""
    amendment = Amendment(_words(overrides))
    statuses = statuses_to_retry(retry if isinstance(retry, str) else ",".join(retry))
    if amendment.dry_run:
        print(*execute.dry_resume(user_path(path), amendment, statuses), sep="\n")
        return to_frame([])
    return _frame(execute.resume(user_path(path), amendment, statuses, _Warner()))


def load(
    path: str | os.PathLike[str], table: Literal["cases", "ranks", "samples"] = "cases"
) -> pd.DataFrame:
    """The results in a run's folder, or in a results.jsonl.

    `cases` has a row for each record, `ranks` for each of its ranks, `samples` for each timed step.
    """

    if table not in TABLES:
        raise RequestError(f"There is no table '{table}'. {suggest(str(table), TABLES)}")
    place = user_path(path)
    with gc_paused():
        frame = TABLES[table](with_secrets_hidden(journal.stream(place)))
    return frame.assign(folder=str(place if place.is_dir() else place.parent))


class _Warner(Listener):
    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


def _words(overrides: Sequence[str]) -> list[str]:
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)


def _frame(outcome: Outcome) -> pd.DataFrame:
    if outcome.unfinished:
        warnings.warn(outcome.unfinished, stacklevel=3)
    frame = to_frame(with_secrets_hidden(outcome.records)).assign(folder=outcome.folder)
    frame.attrs |= {"folder": outcome.folder, "search": outcome.search, "job": outcome.submitted}
    return frame
