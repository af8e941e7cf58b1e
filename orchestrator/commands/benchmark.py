"""The commands that measure: they run what was asked for, or what is left of it, and report."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import execute
from ..analysis.graphtable import render_graphs
from ..analysis.plaintext import printable
from ..analysis.proftable import render_profile
from ..analysis.sweeptable import render_sweep, render_verdict
from ..analysis.table import render
from ..errors import RequestError
from ..launch.holding import Part
from ..launch.listener import Listener
from ..launch.place import speaks
from ..plan.amend import Amendment
from ..plan.opschema import DEFAULT_METRICS
from ..plan.request import Request
from ..records import folder, journal
from ..records.case import kind_of
from ..records.files import to_json
from ..records.outcome import Outcome
from .progress import Progress
from .terminal import complain, display


def run(request: Request) -> int:
    if request.shared.dry_run:
        return _preview(*execute.dry_run(request))
    return _carry_out(lambda listener: execute.execute(request, listener))


def resume(path: Path, amendment: Amendment, retry: Collection[str], part: str | None) -> int:
    if amendment.dry_run:
        return _preview(execute.dry_resume(path, amendment, retry), ())
    own = None
    if part is not None:
        match = re.fullmatch(r"(\d+)/(\d+)", part)
        if match is None or int(match[1]) >= int(match[2]) or retry or amendment.words:
            raise RequestError(
                "--part takes I/N, with I from 0 to N-1, and goes with nothing else."
            )
        own = Part(int(match[1]), int(match[2]))
    return _carry_out(lambda listener: execute.resume(path, amendment, retry, listener, own))


def _preview(lines: Sequence[str], notes: Sequence[str]) -> int:
    if speaks():
        print(end="".join(printable(line) + "\n" for line in lines))
        for note in notes:
            complain(f"note: {note}")
    return 0


def _carry_out(action: Callable[[Listener], Outcome]) -> int:
    progress = Progress()
    try:
        outcome = action(progress if speaks() else Listener())
    finally:
        progress.clear()
    if not outcome.leads:
        # torchrun and srun end every process as soon as one fails, which would cut off the report.
        if speaks():
            complain(f"Finished. The leading node has the results, in {outcome.folder}.")
        return 0
    _report(outcome)
    return int(not outcome.succeeded)


def _look_inside(record: Mapping[str, Any], root: str, titled: bool) -> None:
    """What profile=true and graphs=true found."""
    sections = [render_profile(record, root)] if record["ranks"][0].get("profile") else []
    if record.get("graph_report"):
        sections.append(render_graphs(record["graph_report"], root))
    if sections and titled:
        words = [w for w in record["arguments"] or () if not w.startswith(("profile=", "graph"))]
        variant = record["case"]["variant"]
        sections[0] = (
            printable(shlex.join(words) + f": {variant}" * bool(variant)) + f"\n{sections[0]}"
        )
    for section in sections:
        print(f"\n{section}")


def _report(outcome: Outcome) -> None:
    records, path = outcome.records, Path(outcome.folder)
    if outcome.submitted:
        print(printable(f"Results will be in {path / journal.FILE_NAME}"))
        print(printable(f"When the job has ended, `resume {path}` prints them or runs the rest."))
        return
    search = outcome.search
    if len(records) == 1 and kind_of(records[0]["case"]) in ("model", "emulation") and not search:
        print()
        display(render(records[0], outcome.notes))
    elif records:
        metrics, over_limit = (
            outcome.metrics or DEFAULT_METRICS,
            search["over_limit"] if search else (),
        )
        print(f"\n{render_sweep(records, metrics, outcome.notes, over_limit)}")
    for record in records:
        _look_inside(record, outcome.folder, titled=len(records) > 1)
    if search:
        print(f"\n{render_verdict(search)}")
    print()
    if failed := [r for r in records if r["status"] not in ("ok", "skipped", "incorrect")]:
        logs, ranks = path / folder.LOGS, {record["failed_rank"] for record in failed}
        log = folder.rank_log(logs, ranks.pop()) if len(ranks) == 1 and None not in ranks else logs
        print(printable(f"Log: {log if log.exists() else logs}"))
    if outcome.unfinished:
        complain(f"error: {outcome.unfinished}")
    if outcome.write_error:
        complain(f"error: {outcome.write_error} The records follow, so that they are not lost.")
        print(*map(to_json, outcome.unwritten), sep="\n")
    elif records:
        print(printable(f"Results: {path / journal.FILE_NAME}"))
