"""`report` and `export`."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..analysis.frame import TABLES
from ..analysis.plaintext import printable
from ..analysis.stored import collector_paused
from ..errors import RequestError
from ..records import folder, journal
from ..records.files import save
from ..reporting import exports
from ..workloads.userfiles import user_path
from .keys import choice, read_words
from .reading import read_entries, read_some, runs_in, warnings_shown

REPORT = "report.html"
_OF_A_RUN = (folder.REQUEST, folder.PLAN, folder.CONFIG, folder.SEARCH, folder.PAIRED, "slurm.json")


def report(words: Sequence[str]) -> int:
    from ..reporting.page import render_page

    names, given = read_words("report", words, ("out",))
    if not names:
        raise RequestError("report takes the folders of runs, for example: report runs/sweep")
    paths = list(map(user_path, names))
    home = paths[0] if paths[0].is_dir() else paths[0].parent
    target = user_path(given.get("out", home / REPORT if len(paths) == 1 else REPORT))
    target = target / REPORT if target.is_dir() else target
    if pages := [path for path in paths if path.suffix.lower() == ".html"]:
        raise RequestError(f"{pages[0]} is no run. To name the report, write out={pages[0]}.")
    runs = list({run.resolve(): run for path in paths for run in runs_in(path)}.values())
    _check_target(target, runs)
    with warnings_shown(), collector_paused():
        _write(target, render_page(list(map(read_entries, runs))).encode())
    return 0


def export(words: Sequence[str]) -> int:
    names, given = read_words("export", words, ("format", "table"))
    if len(names) != 2:
        raise RequestError(
            "export takes a run and a file, for example: export runs/sweep sweep.csv"
        )
    source, target = map(user_path, names)
    if (form := given.get("format", exports.SUFFIXES.get(target.suffix.lower()))) is None:
        raise RequestError(
            f"The name {target} does not tell a format. End it in {', '.join(exports.SUFFIXES)}, "
            "or add format=."
        )
    form = choice("format", form, exports.FORMATS)
    table = choice("table", given.get("table", "cases"), TABLES)
    if table != "cases" and form in exports.OF_WHOLE_CASES:
        raise RequestError(f"table={table} goes with CSV, Parquet or JSON.")
    _check_target(target, [source])
    with warnings_shown(), collector_paused():
        _write(target, exports.export(read_some(source), form, table))
    return 0


def _check_target(target: Path, sources: Sequence[Path]) -> None:
    real = target.resolve()
    of_a_run = real.name in _OF_A_RUN and any((real.parent / name).exists() for name in _OF_A_RUN)
    journals = real.suffix == ".jsonl" and (real.exists() or real.name == journal.FILE_NAME)
    if of_a_run or journals or real in (source.resolve() for source in sources):
        raise RequestError(f"{target} belongs to a run, and is not overwritten. Name another file.")
    if target.is_dir():
        raise RequestError(f"{target} is a folder. Name a file.")


def _write(target: Path, content: bytes) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            # Such as /dev/stdout, which must not be replaced.
            target.write_bytes(content)
            return
        save(Path(os.path.realpath(target)), content)
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}.") from None
    print(printable(f"Wrote {target}"))
