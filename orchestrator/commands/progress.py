"""Shows on standard error how far a run is."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from ..launch.beacon import Stage
from ..launch.state import RankState
from ..launch.watch import OnProgress
from ..records.case import Case

BAR_WIDTH = 20
LOG_EVERY_S = 15.0


class Progress:
    """One line that is redrawn on a terminal; in a log, a line for each stage and now and then."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._began = self._shown_at = time.monotonic()
        self._stage = self._line = ""

    def follow(self, case: Case) -> OnProgress:
        totals: dict[int, int] = {
            Stage.WARM_UP: case.warmup or 0,
            Stage.TIMED_STEPS: case.steps or 0,
        }

        def update(states: Sequence[RankState]) -> None:
            behind = min((state.reading for state in states), key=lambda r: (r.stage, r.step))
            if any(state.reading.compiling for state in states):
                self.show("compiling")
            elif behind.stage < Stage.GATHERING:
                self.show(Stage(behind.stage).label, behind.step, totals.get(behind.stage, 0))

        return update

    def count(self, done: int, total: int, compiling: bool) -> None:
        self.show("shapes, compiling" if compiling and self._terminal else "shapes", done, total)

    def show(self, stage: str, step: int = 0, total: int = 0) -> None:
        now = time.monotonic()
        line = f"[{now - self._began:4.0f} s] {stage}" + (f" {step}/{total}" if total else "")
        if self._terminal:
            if total:
                line += " [" + ("#" * (BAR_WIDTH * step // total)).ljust(BAR_WIDTH) + "]"
            if line != self._line:
                self._write(f"\r{line.ljust(len(self._line))}")
        elif stage != self._stage or now - self._shown_at >= LOG_EVERY_S:
            self._write(line + "\n")
            self._shown_at = now
        self._stage, self._line = stage, line

    def clear(self) -> None:
        if self._terminal and self._line:
            self._write(f"\r{' ' * len(self._line)}\r")

    def _write(self, text: str) -> None:
        # A reader that has gone away is no reason to lose the measurement.
        with suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)
