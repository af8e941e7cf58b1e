"""Stored results, for the commands that work on them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..analysis.entries import Entry, entries_of
from ..analysis.stored import read_records
from ..errors import RequestError
from ..records import folder, journal
from .terminal import complain


def runs_in(path: Path) -> list[Path]:
    """`path` itself, or the runs right below it if it is none."""
    if not path.is_dir() or journal.is_in(path):
        return [path]
    return sorted(inner for inner in path.iterdir() if journal.is_in(inner)) or [path]


def read_some(path: Path) -> list[journal.Record]:
    if (runs := runs_in(path)) != [path]:
        raise RequestError(f"{path} is no run, but holds some. Name one, such as {runs[-1]}.")
    if not (records := read_records(path)):
        raise RequestError(f"{path} has no results yet.")
    return records


def read_entries(path: Path) -> list[Entry]:
    entries = entries_of(read_some(path), str(path))
    if not (path / folder.SEARCH).is_file():
        return entries
    from ..plan.saved import load_verdict

    over = (load_verdict(path) or {}).get("over_limit") or ()
    return [replace(entry, trial=True, over_limit=entry.id in over) for entry in entries]


@contextmanager
def warnings_shown() -> Iterator[None]:
    """As the command's own lines, and not with Python's file and line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        yield
