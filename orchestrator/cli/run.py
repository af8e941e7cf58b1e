"""The commands that measure: they run what was asked for, or what is left of it, and report."""

import argparse
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from ..benchmarks.profile_table import profile_lines
from ..benchmarks.registry import KINDS, cases_of, kind_of
from ..display.tables import paragraphs, wrapped
from ..display.text import joined, plural, printable
from ..errors import RequestError
from ..graphs.table import render_graphs
from ..launch.context import speaks
from ..launch.supervisor import Listener
from ..plan.amend import Amendment, statuses_to_retry
from ..plan.request import Request
from ..results import folder, journal
from ..results.files import to_json
from ..results.records import FAILURES, Outcome, Result
from ..results.stats import grouped
from ..runner import execute
from ..runner.run import RunPart
from ..settings.stored_secrets import with_secrets_hidden
from ..workloads.userfiles import user_path
from .command import Command, as_trials, complain, emit
from .progress import Progress


def run(request: Request) -> int:
    if request.shared.dry_run:
        return _preview(*execute.dry_run(request))
    return _carry_out(lambda listener: execute.execute(request, listener))


def resume(words: list[str], flags: argparse.Namespace) -> int:
    if not words:
        raise RequestError("resume takes the folder of a run, for example: resume runs/sweep")
    if bare := [word for word in words[1:] if "=" not in word]:
        raise RequestError(f"resume takes one folder. To name statuses, write --retry={bare[0]}.")
    path, amendment = user_path(words[0]), Amendment(words[1:], flags.config_dir)
    retry, part = statuses_to_retry(flags.retry or ""), None
    if amendment.dry_run:
        return _preview(execute.dry_resume(path, amendment, retry), ())
    if flags.part is not None:
        match = re.fullmatch(r"(\d+)/(\d+)", flags.part)
        if match is None or int(match[1]) >= int(match[2]) or retry or amendment.words:
            raise RequestError("--part takes I/N, with I from 0 to N-1, and no other option.")
        part = RunPart(int(match[1]), int(match[2]))
    return _carry_out(lambda listener: execute.resume(path, amendment, retry, listener, part))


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
            for reason in (own.reason for own in outcome.records if own.status in FAILURES):
                complain(f"error: {reason}")
            complain(f"The run has ended. The leading node has the results, in {outcome.folder}.")
        return 0
    _report(outcome)
    return int(not outcome.succeeded)


def _report(outcome: Outcome) -> None:
    records, path = outcome.records, Path(outcome.folder)
    if outcome.submitted:
        print(printable(f"Results will be in {path / journal.FILE_NAME}"))
        print(printable(f"When the job has ended, `resume {path}` prints them or runs the rest."))
        return
    emit(["", *result_lines(outcome), ""])
    if failed := [r for r in records if r.status not in ("ok", "skipped", "incorrect")]:
        logs, (rank, *others) = path / folder.LOGS, {record.failed_rank for record in failed}
        log = logs if rank is None or others else folder.rank_log(logs, rank)
        print(printable(f"Log: {log if log.exists() else logs}"))
    if outcome.unfinished:
        complain(f"error: {outcome.unfinished}")
    if outcome.write_error:
        complain(f"error: {outcome.write_error} The records follow, so that they are not lost.")
        print(*map(to_json, outcome.unwritten), sep="\n")
    elif records:
        print(printable(f"Results: {path / journal.FILE_NAME}"))


def result_lines(outcome: Outcome) -> list[str]:
    records, search = list(with_secrets_hidden(outcome.records)), outcome.search
    cases = as_trials(cases_of(records), search)
    by_kind = grouped(cases, lambda case: case.kind)
    footer = [line for note in outcome.notes for line in wrapped("note: ", note)]
    if len(records) == 1 and not search:
        sections = [cases[0].kind.lone_table(cases[0], outcome.columns)]
    else:
        sections = [k.table(by_kind[k], outcome.columns) for k in KINDS.values() if k in by_kind]
        counts = Counter(record.status for record in records).most_common()
        tally = ", ".join(f"{count} {status}" for status, count in counts)
        footer += wrapped("", f"{plural(len(records), 'result')}: {tally}.") if records else []
    sections += [footer, *(_inside(record, outcome.folder, len(records) > 1) for record in records)]
    if search:
        sections.append([line for note in search["notes"] for line in wrapped("", note)])
        for winner in search["winners"]:
            # A command is never folded, so that it can be copied.
            command = printable(f"  python -m orchestrator {shlex.join(winner['arguments'])}")
            sections.append([*wrapped(f"{winner['title']}: ", winner["finding"]), command])
    return paragraphs(sections)


def _inside(record: Result, root: str, titled: bool) -> list[str]:
    """What profile=true and graphs=true found."""
    step_name = kind_of(record.case).step_name
    profile = profile_lines(record, root, step_name) if record.case.profiled else []
    graphs = [render_graphs(record.graph_report, root)] if record.graph_report else []
    lines = paragraphs([profile, graphs])
    words = [word for word in record.arguments or () if not word.startswith(("profile=", "graph"))]
    title = printable(joined(shlex.join(words), record.case.variant, by=": "))
    return [title, *lines] if lines and titled else lines


RESUME = Command(
    resume,
    """\
Run what is missing in a results folder, and print its results.

Usage: python -m orchestrator resume DIR [--retry[=STATUS,...]] [KEY=VALUE ...]

  --retry     Also run failed cases again, or those with the given statuses.
  KEY=VALUE   Change timeout_s, compile_timeout_s, replicates or launcher, or
              list what is missing with dry_run=true.""",
)
