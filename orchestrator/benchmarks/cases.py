"""A case with all its launches in one run. Launches are the samples, and steps are not."""

import math
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from ..display.text import joined, plural
from ..results.case import Case
from ..results.metrics import GATED, MEMORY, TIME, Summary, combine_replicates
from ..results.records import FAILURES, Result, Winner, rank_name
from ..results.stats import mean_interval
from ..results.warnings import merge_launches
from .base import BenchmarkKind
from .labels import unset, value_in
from .presets import preset_of


class Mark(StrEnum):
    """What must stand beside each number of a case."""

    EMULATED = "EMULATED"
    SHARED_GPU = "SHARED GPU"
    NOT_TIMED = "NOT TIMED"
    OVER_THE_LIMIT = "OVER THE LIMIT"


class Described(ABC):
    """What a case's name is made from, whether or not it has been run."""

    kind: BenchmarkKind[Any]

    @property
    @abstractmethod
    def case(self) -> Case: ...

    @property
    @abstractmethod
    def arguments(self) -> Sequence[str]: ...

    @cached_property
    def settings(self) -> dict[str, str]:
        """As matching and policies take them."""
        return self.kind.settings(self.case)

    @cached_property
    def typed(self) -> dict[str, str]:
        """The settings that its command names."""
        return {key: value for key, _, value in (word.partition("=") for word in self.arguments)}

    @cached_property
    def shown(self) -> dict[str, str]:
        """The settings as people read them."""
        own = self.kind.shown_settings(self.case, self.typed)
        return {**self.settings, **own} if own else self.settings

    @cached_property
    def changed(self) -> dict[str, str]:
        """What was changed from a preset, which every name shows."""
        return self.kind.changed_settings(self.case, self.shown, self.typed)

    def value_of(self, key: str) -> str:
        """Of a setting as people read it, also of an option that is left out as a default."""
        if (value := value_in(self.shown, key)) is not None:
            return value
        name = key.partition(".")[0]
        if (group := self.kind.groups.get(name)) is None or name not in self.shown:
            return unset(key)
        preset = preset_of(name, self.shown[name], group.tag, group.specs)
        return preset.defaults.get(key, unset(key))


@dataclass(frozen=True, eq=False)
class PlannedCase(Described):
    kind: BenchmarkKind[Any]
    planned: Case

    @property
    def case(self) -> Case:
        return self.planned

    @property
    def arguments(self) -> Sequence[str]:
        return ()


@dataclass(frozen=True)
class Unfinished:
    """What a run lacks of its plan. A search plans no cases, and lacks only its verdict."""

    planned: int = 0
    # The names of the cases without a record.
    absent: Sequence[str] = ()
    # The cases with some launches, but fewer than `replicates`.
    short: int = 0
    replicates: int = 1

    @property
    def text(self) -> str:
        if not self.planned:
            return "The search has not finished, so a better configuration may be untried."
        count = len(self.absent)
        return joined(
            count
            and f"{count:,} of {plural(self.planned, 'planned case')} "
            f"{'has' if count == 1 else 'have'} no result.",
            self.short
            and f"{plural(self.short, 'case has', 'cases have')} fewer than the "
            f"{self.replicates} planned launches.",
        )


@dataclass(frozen=True, eq=False)
class CaseResults(Described):
    kind: BenchmarkKind[Any]
    records: Sequence[Result]
    run: str = ""
    # A search chose to try it, and found it to need more than its limit of memory.
    trial: bool = False
    over_limit: bool = False
    # The search's verdicts that name this case.
    won: Sequence[Winner] = ()
    # Of the whole run.
    unfinished: Unfinished | None = None
    # The directory in which the run was started, if the case has files there.
    home: str | None = None

    @property
    def id(self) -> str:
        return self.records[0].id

    @property
    def case(self) -> Case:
        return self.records[0].case

    @property
    def arguments(self) -> Sequence[str]:
        return self.records[0].arguments or ()

    @cached_property
    def good(self) -> list[Result]:
        """The launches that count. A case that was ever incorrect has none."""
        wrong = any(record.status == "incorrect" for record in self.records)
        return [record for record in self.records if record.status == "ok" and not wrong]

    @cached_property
    def failed(self) -> list[Result]:
        return [record for record in self.records if record.status in FAILURES]

    @cached_property
    def first(self) -> Result:
        """The launch that gives the case its status."""
        wrong = [record for record in self.records if record.status == "incorrect"]
        return (self.good or wrong or self.records)[0]

    @property
    def status(self) -> str:
        """A case that failed in any launch has failed."""
        return self.failed[0].status if self.good and self.failed else self.first.status

    @property
    def status_text(self) -> str:
        often = f"in {len(self.failed)} of {len(self.records)} launches"
        return joined(self.status, self.good and self.failed and often)

    @cached_property
    def summary(self) -> Summary:
        return combine_replicates([r.summary for r in self.good]) if self.good else Summary()

    @cached_property
    def times(self) -> list[float]:
        """One for each good launch, or none if any lacks it."""
        times = [record.summary.value(self.kind.time_metric) for record in self.good]
        return [] if None in times else times

    @cached_property
    def interval(self) -> float | None:
        """Half the 95% interval of its time over launches, as a share."""
        half = mean_interval(self.times)
        return half / self.time if half is not None and self.time else None

    @property
    def uncertainty(self) -> float | None:
        """As a factor either way, so that it holds for a rate as for a time."""
        if len(self.times) < 2 or not all(self.times):
            return None
        half = mean_interval(list(map(math.log, self.times)))
        return None if half is None else math.exp(min(half, 20))

    @cached_property
    def warnings(self) -> list[str]:
        if not self.good:
            return self.first.warnings
        found = merge_launches(self.good)
        found += [
            f"Replicate {r.replicate} is left out, as it ended as `{r.status}`: {r.reason}"
            for r in self.records
            if r.status != "ok"
        ]
        if len({record.replicate for record in self.good}) < len(self.good):
            found.append("Some launches have the same replicate number. Are they one benchmark?")
        stragglers = Counter(record.summary.straggler_rank for record in self.good)
        for rank in sorted(rank for rank in stragglers if rank is not None):
            often = f" in {stragglers[rank]} of {len(self.good)} launches"
            who = rank_name(self.first.ranks, rank)
            found.append(f"Rank {who} was a straggler{often if len(self.good) > 1 else ''}.")
        return list(dict.fromkeys(found))

    @property
    def folder(self) -> Path:
        """Of its run, which may have been named by its results file."""
        path = Path(self.run)
        return path if path.is_dir() else path.parent

    @property
    def device(self) -> str:
        return self.first.device

    @cached_property
    def marks(self) -> tuple[Mark, ...]:
        applies = {
            Mark.EMULATED: any(record.emulated for record in self.records),
            Mark.SHARED_GPU: any(record.shared_device for record in self.records),
            Mark.NOT_TIMED: any(record.interpreted for record in self.records),
            Mark.OVER_THE_LIMIT: self.over_limit,
        }
        return tuple(mark for mark in Mark if applies[mark])

    @property
    def command(self) -> str | None:
        """None for what `bench` measured in its caller's process."""
        arguments = self.records[0].arguments
        return None if arguments is None else f"python -m orchestrator {shlex.join(arguments)}"

    @property
    def command_from_anywhere(self) -> str | None:
        if self.command is None or self.home is None:
            return self.command
        return f"(cd {shlex.quote(self.home)} && {self.command})"

    def metric(self, gate: str) -> str:
        """The metric that stands for a gate in this case."""
        if gate == TIME.name:
            return self.kind.time_metric
        if gate == MEMORY.name:
            return self.kind.memory_metric(self.case)
        (name,) = GATED[gate]
        return name

    @cached_property
    def with_a_value(self) -> dict[str, list[Result]]:
        """For each gate, the good launches that have its metric, if there are any."""
        found: dict[str, list[Result]] = {}
        for gate in GATED:
            name = self.metric(gate)
            for record in self.good:
                if (value := record.summary.value(name)) is not None and value >= 0:
                    found.setdefault(gate, []).append(record)
        return found

    @property
    def step_name(self) -> str:
        return "request" if self.case.phase == "generate" else self.kind.step_name

    @cached_property
    def time(self) -> float:
        """In ms, and 0 if it has none."""
        return self.summary.value(self.kind.time_metric) or 0.0

    @property
    def memory(self) -> int | None:
        return self.summary.value(self.metric(MEMORY.name))


Cases = Sequence[CaseResults]
