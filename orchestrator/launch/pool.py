"""Keeps one crew running for as long as it fits the tasks, and files what its ranks print."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..plan.schedule import Need
from ..records import folder
from ..records.group import Group
from ..records.result import Failure
from .beacon import Stage
from .crew import Crew, Site
from .scratch import Job
from .state import RankState
from .watch import Limits, watch

# A scheduler signals every process of a job. Workers that go first have not failed.
SIGNAL_GRACE_S, SLURM_SIGNAL_GRACE_S = 0.5, 3.0

OnNews = Callable[[Sequence[RankState], Sequence[dict[str, Any]]], None]


class Pool:
    def __init__(self, site: Site, run: Path, logs: Path, home: str) -> None:
        # How many crews there have been, and whether the last order went to one that was in use.
        self.starts, self.reused = 0, False
        self.folder = run.absolute()
        self._site, self._logs, self._home = site, logs, home
        self._crew: Crew | None = None
        self._need: Need | None = None

    def prepare(self, need: Need) -> None:
        if need != self._need:
            self.end(clean=True)
        if self._crew is None:
            job = Job(need, self._home, folder=str(self.folder))
            self._crew, self._need = self._site.start(job), need
            self.starts += 1

    def carry_out(
        self, need: Need, groups: Sequence[Group], limits: Limits, on_news: OnNews
    ) -> Failure | None:
        """After a failure the workers are gone. `on_news` gets their states and messages."""
        self.prepare(need)
        crew, last = self._crew, list[RankState]()
        assert crew is not None
        self.reused = crew.orders > 0

        def update(states: Sequence[RankState]) -> None:
            last[:] = states
            self._file(crew.take_logs())
            on_news(states, crew.messages())

        crew.send(groups)
        failure = watch(crew, limits, update)
        if failure is None:
            return None
        update(last.copy())
        self.end(clean=False)
        if failure.status == "crashed" or any(s.raised and s.raised.communication for s in last):
            time.sleep(SLURM_SIGNAL_GRACE_S if "SLURM_JOB_ID" in os.environ else SIGNAL_GRACE_S)
        self._file({rank: dump.encode() for rank, dump in failure.dumps.items()})
        culprits = last if failure.rank is None else [last[failure.rank]]
        if self.reused and any(state.reading.stage == Stage.START_UP for state in culprits):
            # They never got to this order, so it is not what failed.
            return self.carry_out(need, groups, limits, on_news)
        return failure

    def end(self, clean: bool) -> None:
        crew, self._crew, self._need = self._crew, None, None
        if crew is not None:
            try:
                if clean:
                    crew.send(())
                crew.end(clean)
            finally:
                self._file(crew.take_logs())

    def close(self, clean: bool) -> None:
        self.end(clean)
        if text := self._site.own_log():
            self._append(self._logs / "torchrun.log", text)

    def _file(self, logs: Mapping[int, bytes]) -> None:
        for rank, text in logs.items():
            self._append(folder.rank_log(self._logs, rank), text)

    def _append(self, log: Path, text: bytes) -> None:
        # A full disk may cost a log, but not the case.
        with suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                file.write(text)
