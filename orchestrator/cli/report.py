"""`report` and `export`."""

import argparse
import importlib.util
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..display.text import plural, printable
from ..errors import RequestError
from ..report.trackers.registry import TRACKERS
from ..report.trackers.runs import PAGE, is_uri, tracker_export
from ..results import journal
from ..results.decode import gc_paused
from ..results.files import save
from ..results.folder import OWN_FILES, REQUEST
from ..settings.secrets import HIDDEN, without_secrets
from ..workloads.base import setting
from ..workloads.userfiles import user_path
from .command import (
    COMPOSING_FLAGS,
    PRINTING_FLAGS,
    Command,
    complain,
    read_cases,
    read_options,
    read_records,
    runs_in,
    warnings_shown,
)

PROJECT = "orchestrator"
SUFFIXES = {".csv": "csv", ".parquet": "parquet", ".json": "json", ".md": "markdown"}


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    out: str | None = setting(None, f"The file to write. null: {PAGE}, in the run's folder.")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    format: str | None = setting(
        None,
        "null: by the file's suffix. github is for github-action-benchmark.",
        choices=(*SUFFIXES.values(), "github", *TRACKERS),
    )
    table: Literal["cases", "ranks", "samples"] = setting("cases", "A row for each of these.")
    project: str | None = setting(
        None, f"MLflow's experiment, or the project of Weights & Biases. null: {PROJECT}."
    )


def report(words: list[str], flags: argparse.Namespace) -> int:
    from ..report.page import render_page

    paths, options = read_options(ReportOptions, words)
    if not paths:
        raise RequestError("report takes the folders of runs, for example: report runs/sweep")
    home = paths[0] if paths[0].is_dir() else paths[0].parent
    target = user_path(options.out or (home / PAGE if len(paths) == 1 else PAGE))
    target = target / PAGE if target.is_dir() else target
    if pages := [path for path in paths if path.suffix.lower() == ".html"]:
        raise RequestError(f"{pages[0]} is not a run. To name the report, write out={pages[0]}.")
    with warnings_shown(), gc_paused():
        runs = list({run.resolve(): run for path in paths for run in _with_results(path)}.values())
        _check_target(target, runs)
        _check_page_name(target)
        _write(target, render_page(list(map(read_cases, runs))).encode())
    return 0


def _with_results(path: Path) -> list[Path]:
    """The runs that `path` stands for. Of a folder of runs, those without results are left out."""
    if (runs := runs_in(path)) == [path]:
        return runs
    empty = {run for run in runs if next(journal.stream(run), None) is None}
    if len(empty) == len(runs):
        raise RequestError(f"No run in {path} has results yet.")
    started = {file.parent for file in path.glob(f"*/{REQUEST}")}
    for run in sorted(empty | (started - set(runs))):
        complain(f"note: {run} has no results yet, and is left out.")
    return [run for run in runs if run not in empty]


def _check_page_name(target: Path) -> None:
    suffix = target.suffix.lower()
    content, compression = mimetypes.guess_type(target.absolute())
    if suffix in SUFFIXES or compression or (content and "html" not in content):
        other = " For that format, use `export`." if suffix in SUFFIXES else ""
        raise RequestError(f"The report is HTML, so out={target} must end in .html.{other}")


def export(words: list[str], flags: argparse.Namespace) -> int:
    from ..report import exports

    paths, options = read_options(ExportOptions, words)
    if len(paths) != 2:
        raise RequestError("export takes a run and a file, as in: export runs/sweep sweep.csv")
    source, target = paths
    form = "json" if flags.json else options.format or SUFFIXES.get(target.suffix.lower())
    # A path has lost the slashes of a URI.
    uri = next((word for word in words if is_uri(word) and user_path(word) == target), None)
    tracker = TRACKERS.get(form or "")
    if uri and "://" in uri and not (tracker and tracker.takes_uri):
        raise RequestError("Only format=mlflow takes a URI. Name a file or a folder.")
    if options.project is not None and not (tracker and tracker.has_projects):
        raise RequestError("project goes with format=mlflow or format=wandb.")
    if form is None:
        raise RequestError(f"{target} names no format. Use {', '.join(SUFFIXES)}, or add format=.")
    if options.table != "cases" and form in (*exports.OF_WHOLE_CASES, *TRACKERS):
        raise RequestError(f"table={options.table} goes with CSV, Parquet or JSON.")
    if tracker is not None:
        # As ./databricks, a folder can have the name of that tracking URI.
        place = str(target.absolute() if is_uri(str(target)) else target)
        where = uri if uri and tracker.takes_uri else place
        _export_to_tracker(form, source, where, options.project or PROJECT)
        return 0
    _check_target(target, [source])
    with warnings_shown(), gc_paused():
        if form == "markdown":
            content = exports.as_markdown(read_cases(source)).encode()
        else:
            content = exports.export(read_records(source), form, options.table)
        _write(target, content)
    return 0


def _export_to_tracker(name: str, source: Path, target: str, project: str) -> None:
    from ..report.page import render_page

    tracker, shown = TRACKERS[name], without_secrets(target, lambda *_: HIDDEN)
    # A folder of runs called wandb or mlflow would pass for a namespace package.
    if getattr(importlib.util.find_spec(name), "origin", None) is None:
        raise RequestError(f"format={name} needs its client: pip install {tracker.package}")
    if Path(target).is_file():
        raise RequestError(f"{target} is a file. For format={name}, name a folder.")
    with warnings_shown():
        with gc_paused():
            cases = read_cases(source)
            title = (source.parent if source.name == journal.FILE_NAME else source).resolve().name
            runs = tracker_export(project, title, cases, render_page([cases]))
        try:
            written = tracker.write(runs, target)
        except OSError as error:
            raise RequestError(f"Cannot write {shown}: {error.strerror or error}.") from None
    same = len(runs.launches) - written
    kept = f" {plural(same, 'launch was', 'launches were')} there already." if same else ""
    print(
        printable(f"Wrote {plural(written, 'launch', 'launches')} and the report to {shown}.{kept}")
    )
    if command := tracker.how_to_open(target):
        print(printable(f"Next: {command}"))


def _check_target(target: Path, sources: Sequence[Path]) -> None:
    real = target.resolve()
    of_a_run = real.name in OWN_FILES and any((real.parent / name).exists() for name in OWN_FILES)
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


REPORT = Command(
    report,
    """\
Write one self-contained HTML page with findings, a table and charts.

Usage: python -m orchestrator report DIR ... [out=FILE.html]""",
    ReportOptions,
    refuses=(*COMPOSING_FLAGS, *PRINTING_FLAGS, "json"),
)
EXPORT = Command(
    export,
    """\
Write results as a table, or for TensorBoard, MLflow or W&B.

Usage: python -m orchestrator export DIR FILE [OPTION=VALUE ...]
       python -m orchestrator export DIR FOLDER format=tensorboard|mlflow|wandb
       python -m orchestrator export DIR TRACKING_URI format=mlflow""",
    ExportOptions,
    refuses=(*COMPOSING_FLAGS, *PRINTING_FLAGS),
)
