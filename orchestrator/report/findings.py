"""What the page opens with beside its rankings: failures, warnings and caveats."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..benchmarks.cases import CaseResults, Mark
from ..benchmarks.ranking import ReportCases
from ..display.text import joined
from ..display.units import abridged, plural
from ..results.records import FAILURES
from ..results.stats import grouped

_MOST_NAMED = 3
_MEANINGS = {
    Mark.EMULATED: "one device emulated the job. Its step is a forecast, and not measured.",
    Mark.SHARED_GPU: "ranks shared one GPU, so these times say nothing about scaling.",
    Mark.OVER_THE_LIMIT: "a search's trial that needs more memory than it may, and is not ranked.",
    Mark.NOT_TIMED: "Triton's interpreter ran the kernels.",
}


@dataclass(frozen=True)
class Trouble:
    text: str
    cases: str


def failures(shown: ReportCases) -> list[Trouble]:
    found = [(f"{r.status}: {r.reason}", e) for e in shown.entries for r in e.failed]
    return _troubles(shown, found)


def warnings(shown: ReportCases) -> list[Trouble]:
    good = [entry for entry in shown.entries if entry.good]
    found = [(text, entry) for entry in good for text in entry.warnings]
    return _troubles(shown, found)


def caveats(shown: ReportCases) -> Iterator[str]:
    timed = [case for case in shown.entries if case.time]
    if lone := sum(len(case.good) == 1 for case in timed):
        who = "Every case comes" if lone == len(timed) else plural(lone, "case comes", "cases come")
        yield f"{who} from one launch, and another may differ. replicates=5 gives intervals."
    marks = {mark for case in shown.entries for mark in case.marks}
    yield from (f"{mark}: {meaning}" for mark, meaning in _MEANINGS.items() if mark in marks)
    if len(shown.latest) < len(shown.entries):
        yield "Where several runs have a case on one device, findings and charts use the latest."


def tally(shown: ReportCases) -> str:
    counts = Counter[str](entry.first.status for entry in shown.entries)
    order = ("ok", *FAILURES, "skipped")
    return ", ".join(f"{counts[status]:,} {status}" for status in order if counts[status])


def _troubles(shown: ReportCases, found: Sequence[tuple[str, CaseResults]]) -> list[Trouble]:
    def name(case: CaseResults) -> str:
        return joined(shown.label[case], len(shown.runs) > 1 and f"in {shown.run_name[case.run]}")

    by_text = grouped(found, lambda item: item[0]).items()
    named = [(text, list(dict.fromkeys(name(case) for _, case in own))) for text, own in by_text]
    named.sort(key=lambda item: -len(item[1]))
    return [Trouble(text, abridged(names, _MOST_NAMED, "; ")) for text, names in named]
