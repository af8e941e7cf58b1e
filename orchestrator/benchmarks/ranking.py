"""What kinds build their part of the report from: its cases, and families that can be ranked."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from ..display.charts import Trace, error_bars
from ..display.tables import labelled, paragraphs, wrapped
from ..display.text import abridged, joined, plural, span
from ..results.stats import grouped
from .cases import CaseResults, Cases
from .labels import among, labels
from .standings import Standing

Names = Mapping[CaseResults, str]
_MOST_TIED = 3


@dataclass(frozen=True)
class ReportCases:
    """`runs` has the entries of each run, the oldest first."""

    runs: Sequence[Cases]

    @cached_property
    def entries(self) -> list[CaseResults]:
        return [entry for run in self.runs for entry in run]

    @cached_property
    def label(self) -> dict[CaseResults, str]:
        """A case has the same label in every run."""
        cases = {entry.id: entry for entry in self.entries}
        by_id = dict(zip(cases, labels(list(cases.values())), strict=True))
        return {entry: by_id[entry.id] for entry in self.entries}

    @cached_property
    def latest(self) -> list[CaseResults]:
        """Each case on each device, from the last run that has it."""
        return list({(entry.id, entry.device): entry for entry in self.entries}.values())

    @cached_property
    def run_name(self) -> dict[str, str]:
        """Without the folder that all runs lie in."""
        paths = {run[0].run: PurePath(run[0].run).parts for run in self.runs}
        levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
        shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        return {name: str(PurePath(*parts[shared:])) for name, parts in paths.items()}

    @cached_property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(entry.device for entry in self.entries))

    def names(self, entries: Cases) -> list[str]:
        return list(map(self.full, entries))

    def full(self, entry: CaseResults) -> str:
        return joined(self.label[entry], self.devices[1:] and f"on {entry.device}", *entry.marks)


def families(entries: Cases, varying: Collection[str]) -> dict[str, list[CaseResults]]:
    """The cases that can stand in one chart, under a title. They differ only in `varying`.

    Those with several cases come first.
    """

    keys = {key for entry in entries for key in entry.settings}
    fixed = {key for key in keys if not among(key, varying)}

    def shared(entry: CaseResults) -> tuple[object, ...]:
        rest = [item for item in entry.settings.items() if item[0] in fixed]
        return entry.device, entry.marks, *rest

    groups = sorted(grouped(entries, shared).values(), key=lambda group: len(group) == 1)
    firsts = [group[0] for group in groups]
    devices = len({entry.device for entry in entries}) > 1
    names = labels(firsts, ["emulate", *varying])
    found: dict[str, list[CaseResults]] = {}
    for name, first, group in zip(names, firsts, groups, strict=True):
        name = joined(name, devices and f"on {first.device}", *first.marks)
        found[name if name not in found else f"{name} ({len(found) + 1})"] = group
    return found


def short_labels(entries: Cases) -> list[str]:
    """Within one family: only what tells its cases apart."""
    return labels(entries, hidden=("model.", "phase"))


@dataclass(frozen=True)
class Headline:
    """`cases` are those that it names, and `why` says what sets the runner-up back."""

    title: str
    name: str
    value: str
    remark: str = ""
    cases: Cases = ()
    why: str = ""
    # Its cases cannot be told apart, so none of them has won.
    tied: bool = False


@dataclass(frozen=True)
class Ranking:
    """Cases that answer the same question, and what a reader must know before comparing them."""

    title: str
    headlines: Sequence[Headline]
    cases: Cases = ()
    caveats: Sequence[str] = ()


def headline(
    title: str,
    found: Standing,
    names: Names,
    value: Callable[[CaseResults], float],
    show: Callable[[float], str],
    remark: str = "",
) -> Headline:
    """It names a winner only if no other case is tied with the leader. `remark` is for that."""
    level = [found.leader, *found.tied]
    figure = span(map(value, level), show)
    if not found.tied:
        return Headline(title, names[found.leader], figure, remark, level)
    listed = abridged([names[case] for case in level], _MOST_TIED, "\n")
    if len(level) == len(names):
        listed = "Both cases" if len(level) == 2 else f"All {len(level)} cases"
    return Headline(title, listed, figure, _tie(found, level), level, tied=True)


def _tie(found: Standing, level: Cases) -> str:
    if not found.changes:
        return f"The forecasts of these {len(level)} overlap."
    if found.is_dead_heat:
        return f"These {len(level)} are the same, within compare's threshold."
    return undecided(len(level), any(len(case.good) == 1 for case in level))


def undecided(count: int, by_one_launch: bool) -> str:
    advice = " by one launch. Set replicates=5" if by_one_launch else ""
    return f"These {count} cannot be told apart{advice}."


def contenders(family: Cases) -> tuple[list[CaseResults], list[str]]:
    """The cases that may win, and a caveat about the others."""
    sound = [case for case in family if not case.failed]
    failed = len(family) - len(sound)
    text = f"{plural(failed, 'case is', 'cases are')} not ranked, for failing in some launches."
    return sound, [text] if failed else []


def ranking_lines(rankings: Iterable[Ranking]) -> list[str]:
    """For the terminal: those that compare something. Only their first tie is spelled out."""

    def rows(ranking: Ranking) -> Iterator[tuple[str, str]]:
        first, *others = ranking.headlines
        for own in (first, *(other for other in others if not other.tied)):
            found = (
                f"no winner: {own.value}\n{own.name}" if own.tied else f"{own.name}: {own.value}"
            )
            yield own.title, joined(found, own.remark, by="\n")
            if own.why:
                yield "why", own.why
        yield from (("note", caveat) for caveat in ranking.caveats)

    compared = [ranking for ranking in rankings if len(ranking.cases) > 1 and ranking.headlines]
    return paragraphs([*wrapped("", own.title), *labelled(rows(own), 7)] for own in compared)


def error_bars_of(cases: Cases, values: Sequence[float]) -> Trace:
    """The 95% intervals over launches, for values in proportion to the time or its inverse."""
    return error_bars([case.uncertainty for case in cases], values)
