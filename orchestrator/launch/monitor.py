"""Follows the ranks of one case until they finish, fail or run out of time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..display.text import joined
from ..measure.heartbeat import Stage
from ..results.records import Failure
from . import blame
from .blame import RankState, StackDump
from .mismatch import Calls, disagreement

POLL_S = 0.1
# How long a failure of communication waits for its cause to show on another rank.
GRACE_S = 5.0
STALL_S = 300.0
# After a pause of this length, FSDP's collectives are compared across the ranks.
SUSPECT_S = 10.0
START_UP_S = 600.0

OnProgress = Callable[[Sequence[RankState]], None]


class Watched(Protocol):
    def poll(self) -> list[RankState]: ...

    def stacks(self) -> dict[int, StackDump]: ...

    def collectives(self, ask_workers: bool) -> dict[int, Calls]:
        """Each rank's latest. Workers that are asked add what torch's flight recorder has."""

    def launcher_failure(self) -> str | None:
        """Why the ranks will report nothing more, if that is so."""


@dataclass(frozen=True)
class Timeouts:
    timeout_s: float | None
    compile_timeout_s: float
    # The limits start again whenever the step changes.
    for_each_step: bool = False


@dataclass
class Clocks:
    """Where the time has gone. Start-up and compilation do not count against `timeout_s`."""

    start_up_s: float = 0.0
    compile_s: float = 0.0
    run_s: float = 0.0
    still_s: float = 0.0
    longest_pause_s: float = 0.0
    ticks: int = 0

    def advance(self, states: Sequence[RankState], elapsed_s: float) -> None:
        if any(state.reading.stage == Stage.START_UP for state in states):
            self.start_up_s += elapsed_s
        elif any(state.reading.compiling for state in states):
            self.compile_s += elapsed_s
        else:
            self.run_s += elapsed_s
            self.still_s += elapsed_s
        ticks = sum(state.reading.ticks for state in states)
        if ticks != self.ticks:
            if all(state.reading.stage > Stage.FIRST_STEP for state in states):
                self.longest_pause_s = max(self.longest_pause_s, self.still_s)
            self.ticks, self.still_s = ticks, 0.0

    @property
    def moving(self) -> bool:
        """Whether the present pause is no longer than those that the ranks came back from."""
        return self.still_s <= 2 * self.longest_pause_s + 3 * POLL_S


def watch(ranks: Watched, limits: Timeouts, on_progress: OnProgress) -> Failure | None:
    """None once every rank is done, or else the reason why that will not happen."""
    clocks, suspect_s, step, last = Clocks(), 0.0, 0, time.monotonic()
    compared_at = -1
    while True:
        launcher_failure = ranks.launcher_failure()
        states = ranks.poll()
        on_progress(states)
        if limits.for_each_step and states[0].reading.step != step:
            clocks, step = Clocks(), states[0].reading.step
        if all(state.done for state in states):
            return None
        if failure := blame.first_cause(states):
            return _mismatch(ranks, states, failure, ask_workers=False) or failure
        if launcher_failure:
            return Failure("crashed", launcher_failure)
        now = time.monotonic()
        # After Ctrl-Z or a suspended machine, the ranks have not really had all that time.
        elapsed_s, last = min(now - last, 10 * POLL_S), now
        if failure := blame.any_cause(states):
            suspect_s += elapsed_s
            if suspect_s > GRACE_S or len(states) == 1:
                return _mismatch(ranks, states, failure, ask_workers=True) or failure
        else:
            clocks.advance(states, elapsed_s)
            if failure := _overdue(ranks, states, clocks, limits):
                return _mismatch(ranks, states, failure, ask_workers=True) or failure
            if clocks.still_s > SUSPECT_S and not clocks.moving and compared_at != clocks.ticks:
                compared_at = clocks.ticks
                if failure := _mismatch(ranks, states, Failure("error", ""), ask_workers=False):
                    return failure
        time.sleep(POLL_S)


def _overdue(
    ranks: Watched, states: Sequence[RankState], clocks: Clocks, limits: Timeouts
) -> Failure | None:
    if clocks.compile_s > limits.compile_timeout_s:
        first = next(state for state in states if state.reading.compiling)
        limit = f"compile_timeout_s={limits.compile_timeout_s:g}"
        return Failure("timeout", f"{first.name} was still compiling at {limit}.", first.rank)
    if clocks.start_up_s > START_UP_S:
        limit = f"start-up took over {START_UP_S:g} s"
    elif limits.timeout_s is None and clocks.still_s > STALL_S:
        limit = f"no progress for {STALL_S:g} s; timeout_s sets another limit"
    elif limits.timeout_s is not None and clocks.run_s > limits.timeout_s:
        limit = f"timeout_s={limits.timeout_s:g}"
        if clocks.moving:
            return blame.too_slow(states, limit)
    else:
        return None
    return blame.hang(states, ranks.stacks(), limit)


def _mismatch(
    ranks: Watched, states: Sequence[RankState], symptom: Failure, ask_workers: bool
) -> Failure | None:
    """If the ranks disagree on their collectives, that is the cause of whatever followed."""
    if len(states) == 1 or symptom.status == "oom":
        return None
    if (found := disagreement(ranks.collectives(ask_workers), states)) is None:
        return None
    reason = joined(found.reason, symptom.status == "timeout" and symptom.reason)
    return replace(symptom, reason=reason, rank=found.rank)
