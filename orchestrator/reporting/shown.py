"""The cases of a page, with their names."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from ..analysis.entries import Entry
from ..analysis.naming import grouped, labels
from ..records.case import Kind


@dataclass(frozen=True)
class Shown:
    """`runs` has the entries of each run, the oldest first."""

    runs: Sequence[Sequence[Entry]]

    @cached_property
    def entries(self) -> list[Entry]:
        return [entry for run in self.runs for entry in run]

    @cached_property
    def label(self) -> dict[Entry, str]:
        """A case has the same label in every run."""
        cases = {entry.id: entry.settings for entry in self.entries}
        by_id = dict(zip(cases, labels(list(cases.values())), strict=True))
        return {entry: by_id[entry.id] for entry in self.entries}

    @cached_property
    def latest(self) -> list[Entry]:
        """Each case on each device, from the last run that has it."""
        return list({(entry.id, entry.device): entry for entry in self.entries}.values())

    @cached_property
    def run_name(self) -> dict[str, str]:
        """Without the folder that all runs lie in."""
        paths = {run[0].run: PurePath(run[0].run).parts for run in self.runs}
        levels = zip(*(parts[:-1] for parts in paths.values()), strict=False)
        shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        return {name: str(PurePath(*parts[shared:])) for name, parts in paths.items()}

    def timed(self, *kinds: Kind) -> list[Entry]:
        return [entry for entry in self.latest if entry.kind in kinds and entry.figure("time")]

    def full(self, entry: Entry) -> str:
        return " ".join([self.label[entry], *entry.marks])


def families(entries: Sequence[Entry], varying: Collection[str]) -> dict[str, list[Entry]]:
    """The cases that can stand in one chart, under a title. They differ only in `varying`.

    A name in `varying` that ends in a dot stands for all keys that start so.
    """

    def rest(entry: Entry) -> dict[str, str]:
        own = entry.settings.items()
        return {
            k: v for k, v in own if k not in varying and f"{k.partition('.')[0]}." not in varying
        }

    groups = grouped(entries, lambda entry: (entry.device, entry.marks, *rest(entry).items()))
    firsts = [group[0] for group in groups.values()]
    devices = len({entry.device for entry in entries}) > 1
    names = labels([rest(entry) for entry in firsts], hidden=["emulate"])
    found: dict[str, list[Entry]] = {}
    for name, first, group in zip(names, firsts, groups.values(), strict=True):
        name = " ".join([name, *[f"on {first.device}"] * devices, *first.marks])
        found[name if name not in found else f"{name} ({len(found) + 1})"] = group
    return found


def short_labels(entries: Sequence[Entry]) -> list[str]:
    """Within one family: only what tells its cases apart."""
    hidden = ("model", "model.path", "model.id", "phase")
    return labels([entry.settings for entry in entries], hidden)
