"""What kinds build their part of the report from: its cases, and families that can be ranked."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from ..display.charts import Trace, error_bars
from ..display.text import joined
from ..results.stats import grouped
from .cases import CaseResults, Cases
from .labels import labels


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

    def full(self, entry: CaseResults) -> str:
        return " ".join([self.label[entry], *entry.marks])


def families(entries: Cases, varying: Collection[str]) -> dict[str, list[CaseResults]]:
    """The cases that can stand in one chart, under a title. They differ only in `varying`.

    A name in `varying` that ends in a dot stands for all keys that start so.
    """

    def rest(entry: CaseResults) -> dict[str, str]:
        own = (key for key in entry.settings if f"{key.partition('.')[0]}." not in varying)
        return {key: entry.settings[key] for key in own if key not in varying}

    groups = grouped(entries, lambda entry: (entry.device, entry.marks, *rest(entry).items()))
    firsts = [group[0] for group in groups.values()]
    devices = len({entry.device for entry in entries}) > 1
    names = labels(firsts, ["emulate"], rest)
    found: dict[str, list[CaseResults]] = {}
    for name, first, group in zip(names, firsts, groups.values(), strict=True):
        name = joined(name, devices and f"on {first.device}", *first.marks)
        found[name if name not in found else f"{name} ({len(found) + 1})"] = group
    return found


def short_labels(entries: Cases) -> list[str]:
    """Within one family: only what tells its cases apart."""
    return labels(entries, hidden=("model", "model.path", "model.id", "phase"))


@dataclass(frozen=True)
class Headline:
    title: str
    name: str
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Ranking:
    """Cases that answer the same question."""

    title: str
    headlines: Sequence[Headline]


def error_bars_of(cases: Cases, values: Sequence[float]) -> Trace:
    """The 95% intervals over launches, for values in proportion to the time or its inverse."""
    return error_bars([case.uncertainty for case in cases], values)
