"""The Python interface."""

import os
import shlex
import warnings
from collections.abc import Sequence

import pandas as pd

from .analysis.frame import to_frame
from .execute import dry_run, execute, read_request
from .records import journal
from .workloads.userfiles import user_path


def run(
    overrides: Sequence[str], *, config_dir: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Runs what `python -m orchestrator OVERRIDES` would, without printing, and returns its frame.

    A case that fails is a row with that `status`. A bad request raises `RequestError`.
    """
    words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    config = read_request(words, [] if config_dir is None else [user_path(config_dir)])
    if config.dry_run:
        print(dry_run(config)[0])
        return to_frame([])
    outcome = execute(config)
    if outcome.write_error:
        warnings.warn(outcome.write_error, stacklevel=2)
    return to_frame(outcome.records).assign(folder=outcome.folder)


def load(path: str | os.PathLike[str]) -> pd.DataFrame:
    """The results in a run's folder, or in a results.jsonl, with one row for each case."""
    place = user_path(path)
    frame = to_frame(journal.read(place))
    return frame.assign(folder=str(place if place.is_dir() else place.parent))
