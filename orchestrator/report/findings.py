"""What the report opens with: what is missing, the rankings, failures, warnings and caveats."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..benchmarks.cases import CaseResults, Cases, Mark
from ..benchmarks.changes import Pair
from ..benchmarks.ranking import Headline, Ranking, ReportCases
from ..compare.environments import differences
from ..display.text import abridged, joined, plural
from ..launch.blame import stack_rows
from ..results import folder
from ..results.records import FAILURES, Result, lasting_faults, unpaired_hosts
from ..results.stats import grouped

_MOST_NAMED, _MOST_ABSENT = 3, 200
# Of longer names, only one stands under a warning.
_SHORT_NAME = 60
_MEANINGS = {
    Mark.EMULATED: "one device ran a rank's share of the job. Compute and memory are measured",
    Mark.SHARED_GPU: "ranks shared one GPU, so these times say nothing about scaling.",
    Mark.OVER_THE_LIMIT: "a search's trial that needs more memory than it may, and is not ranked.",
    Mark.NOT_TIMED: "Triton's interpreter ran the kernels.",
}


@dataclass(frozen=True)
class Trouble:
    text: str
    cases: str
    # Lines to be shown as they are, such as a stack.
    details: str = ""


def gaps(shown: ReportCases, empty: Sequence[str]) -> Iterator[Trouble]:
    if empty:
        who = plural(len(empty), "run has no results, and is", "runs have no results, and are")
        yield Trouble(f"{who} left out: {abridged(empty, _MOST_ABSENT)}.", "")
    for first, *_ in shown.runs:
        if own := first.unfinished:
            where = len(shown.runs) > 1 and f"{shown.run_name[first.run]}:"
            text = joined(where, own.text, "The command resume runs the rest.")
            yield Trouble(text, "", abridged(own.absent, _MOST_ABSENT, "\n"))


def arranged(rankings: Iterable[Ranking], shown: ReportCases) -> list[Ranking]:
    """Comparisons come first. Among several runs, each headline says which it is from."""
    ordered = sorted(rankings, key=lambda ranking: len(ranking.cases) < 2)
    return [_with_runs(own, shown) for own in ordered] if len(shown.runs) > 1 else ordered


def _with_runs(ranking: Ranking, shown: ReportCases) -> Ranking:
    def placed(headline: Headline) -> Headline:
        runs = _run_names(headline.cases or ranking.cases, shown)
        return replace(headline, remark=joined(headline.remark, f"In {runs}."))

    if not ranking.cases:
        return ranking
    first, *others = (own[0] for own in grouped(ranking.cases, lambda case: case.run).values())
    if not others:
        return replace(ranking, title=f"{ranking.title}, in {shown.run_name[first.run]}")
    names = [own.name for own in differences([Pair(first, other) for other in others])]
    caveat = joined(
        f"These cases come from {len(others) + 1} runs,",
        names and f"which differ in {abridged(names, 5)},",
        "so a difference need not come from their settings.",
    )
    headlines = list(map(placed, ranking.headlines))
    return replace(ranking, headlines=headlines, caveats=[*ranking.caveats, caveat])


def _run_names(cases: Cases, shown: ReportCases) -> str:
    return abridged(list(dict.fromkeys(shown.run_name[case.run] for case in cases)), _MOST_NAMED)


def failures(shown: ReportCases) -> list[Trouble]:
    found = [
        (f"{record.status}: {record.reason}", case, record)
        for case in shown.entries
        for record in case.failed
    ]
    details = {text: failure_details(case, record) for text, case, record in reversed(found)}
    troubles = _troubles(shown, [(text, case) for text, case, _ in found])
    return [*_faults(shown), *(replace(own, details=details[own.text]) for own in troubles)]


def _faults(shown: ReportCases) -> Iterator[Trouble]:
    """The nodes and links that a run's tests point to."""
    for run in shown.runs:
        records = [record for case in run for record in case.records]
        where = f"in {_run_names(run, shown)}" if len(shown.runs) > 1 else ""
        for fault in lasting_faults(records):
            yield Trouble(f"{' and '.join(fault['hosts'])}: {fault['text']}", where)
        if untested := sorted(unpaired_hosts(records)):
            hosts = abridged(untested, 8)
            yield Trouble(f"INCOMPLETE: the links of {hosts} were not tested in pairs", where)


def failure_details(case: CaseResults, record: Result) -> str:
    """Where each rank hung, and where the log is. A log is not copied, as it may hold secrets."""
    lines = []
    for ranks, frames in stack_rows(record):
        lines += [f"{ranks}:", *(f"  {frame}" for frame in frames.splitlines())]
    logs = case.folder / folder.LOGS
    own = [] if record.failed_rank is None else [folder.rank_log(logs, record.failed_rank)]
    if record.status != "incorrect" and (
        log := next((p for p in [*own, logs] if p.exists()), None)
    ):
        lines.append(f"Log: {log}")
    return "\n".join(lines)


def warnings(shown: ReportCases) -> list[Trouble]:
    good = [entry for entry in shown.entries if entry.good]
    return _troubles(shown, [(text, entry) for entry in good for text in entry.warnings])


def caveats(shown: ReportCases) -> Iterator[str]:
    timed = [case for case in shown.entries if case.time]
    if lone := sum(len(case.good) == 1 for case in timed):
        who = "Every case comes" if lone == len(timed) else plural(lone, "case comes", "cases come")
        yield f"{who} from one launch, and another may differ. replicates=5 gives intervals."
    marks = {mark for case in shown.entries for mark in case.marks}
    forecast = any(case.summary.forecast_step_ms_low for case in timed)
    ending = {Mark.EMULATED: ", and a FORECAST is not." if forecast else "; there is no forecast."}
    yield from (f"{m}: {own}{ending.get(m, '')}" for m, own in _MEANINGS.items() if m in marks)
    if len(shown.latest) < len(shown.entries):
        yield "Where several runs have a case on one device, findings and charts use the latest."


def tally(shown: ReportCases) -> str:
    counts = Counter[str](entry.status for entry in shown.entries)
    order = ("ok", *FAILURES, "skipped")
    told = (f"{counts[status]:,} {status}" for status in order if counts[status])
    return ", ".join(told)


def _troubles(shown: ReportCases, found: Sequence[tuple[str, CaseResults]]) -> list[Trouble]:
    def name(case: CaseResults) -> str:
        run = len(shown.runs) > 1 and f"in {shown.run_name[case.run]}"
        return joined(shown.label[case], run, case.good and case.failed and f"({case.status_text})")

    by_text = grouped(found, lambda item: item[0]).items()
    named = [(text, list(dict.fromkeys(name(case) for _, case in own))) for text, own in by_text]
    named.sort(key=lambda item: -len(item[1]))
    return [
        Trouble(text, abridged(names, _MOST_NAMED if len(names[0]) <= _SHORT_NAME else 1, "; "))
        for text, names in named
    ]
