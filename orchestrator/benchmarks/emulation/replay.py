"""Replays the timelines of a job's pipeline ranks together, on a network."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import RequestError
from ...results.timeline import Message, Moment, StepPiece, StepTimeline

BUBBLE, CONTENTION, JITTER = "pipeline bubble", "slower beside collectives", "the slowest GPU"
WAITING = "waiting"


class Span(NamedTuple):
    """`what` is the part that computes, WAITING or BUBBLE."""

    start: float
    end: float
    what: str


@dataclass(frozen=True)
class Conditions:
    """`contention` is the share of its speed that compute loses while a collective runs."""

    message_ms: Callable[[Message], float]
    label: Callable[[Message], str]
    # From one pipeline rank to another, for so many bytes.
    hand_over_ms: Callable[[int, int, int], float]
    contention: float = 0.0
    slowest_gpu: float = 1.0


@dataclass
class Replayed:
    """One rank's step. `lost` has all its time that is not the measured compute, by cause."""

    timeline: StepTimeline
    conditions: Conditions
    now: float = 0.0
    compute_ms: float = 0.0
    spans: list[Span] = field(default_factory=list)
    lost: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _ends: dict[int, tuple[float, Message | None]] = field(default_factory=dict)
    _lanes: dict[object, float] = field(default_factory=lambda: defaultdict(float))
    _busy_until: float = 0.0

    def run(self, piece: StepPiece) -> None:
        for moment in piece.moments:
            self._compute(moment.ms, piece.part)
            if moment.message is None:
                self._wait(moment)
            else:
                self._start(moment, self.timeline.messages[moment.message])

    def idle_until(self, time: float, cause: str) -> None:
        if time > self.now:
            self.lost[cause] += time - self.now
            self.spans.append(Span(self.now, time, BUBBLE if cause == BUBBLE else WAITING))
            self.now = time

    def finish(self) -> None:
        self._wait(Moment(0.0, -1, None, tuple(self._ends)))

    def _compute(self, ms: float, part: str) -> None:
        share, needed = self.conditions.contention, ms * self.conditions.slowest_gpu
        beside = max(0.0, self._busy_until - self.now)
        beside = min(beside, needed / (1 - share) if share < 1 else math.inf if ms else 0.0)
        self.compute_ms += ms
        self.lost[JITTER] += needed - ms
        self.lost[CONTENTION] += share * beside
        self.spans.append(Span(self.now, self.now + needed + share * beside, part))
        self.now = self.spans[-1].end

    def _start(self, moment: Moment, message: Message) -> None:
        """A group does one thing at a time, but two neighbours can send each other at once."""
        self._ends[moment.id] = self.now, None
        lane = message[1:4], message.kind == "recv"
        known = (self._ends[own][0] for own in moment.after if own in self._ends)
        start = max(self._lanes[lane], *known, 0.0)
        end = self._lanes[lane] = start + self.conditions.message_ms(message)
        self._ends[moment.id] = end, message
        # The host was ahead, so this has already slowed the compute that was replayed last.
        past = max(0.0, min(end, self.now) - max(start, self._busy_until))
        self._busy_until = max(self._busy_until, end)
        self.idle_until(self.now + self.conditions.contention * past, CONTENTION)

    def _wait(self, moment: Moment) -> None:
        known = [self._ends[own] for own in moment.after if own in self._ends]
        end, message = max(known, key=lambda own: own[0], default=(0.0, None))
        if message is not None:
            self.idle_until(end, self.conditions.label(message))
        self._ends[moment.id] = self.now, None


def replay(timelines: Sequence[StepTimeline], conditions: Conditions) -> list[Replayed]:
    """A rank for each of the pipeline's, in its order. They all end at the same time."""
    owners = {int(number): own for own in timelines for number in own.orders}
    ranks = [Replayed(owners[number], conditions) for number in range(len(owners))]
    sent: dict[tuple[bool, int, int], float] = {}
    running = {number: _steps(ranks, number, sent) for number in range(len(ranks))}
    while running:
        before = len(sent), len(running)
        running = {number: own for number, own in running.items() if next(own, False)}
        if before == (len(sent), len(running)):
            raise RequestError(
                "The stored timelines are damaged: their stages wait for each other."
            )
    end = max(rank.now for rank in ranks)
    for rank in ranks:
        rank.idle_until(end, BUBBLE)
    return ranks


def _steps(
    ranks: Sequence[Replayed], number: int, sent: dict[tuple[bool, int, int], float]
) -> Iterator[bool]:
    """Yields while it waits. `sent` has when a stage passed on a micro-batch, forward or back."""
    rank, count = ranks[number], len(ranks)
    timeline, taken = rank.timeline, Counter[tuple[bool, int]]()
    stages = count * (1 + max(piece.chunk for piece in timeline.pieces))
    split = any(piece.part == "input_backward" for piece in timeline.pieces)
    passing = ("forward", "input_backward" if split else "backward") if count > 1 else ()
    # When the rank was ready for each pass so far.
    leads, turns = timeline.leads.get(str(number), ()), list[float]()
    for piece in (timeline.pieces[at] for at in timeline.orders[str(number)]):
        if piece.part not in ("optimizer", "other"):
            turns.append(rank.now)
        if piece.part not in passing:
            rank.run(piece)
            continue
        forward, stage = piece.part == "forward", number + count * piece.chunk
        source, micro_batch = stage - 1 if forward else stage + 1, taken[forward, stage]
        taken[forward, stage] += 1
        if 0 <= source < stages:
            while (ready := sent.get((forward, source, micro_batch))) is None:
                yield True
            ready = max(ready, turns[-1 - leads[len(turns) - 1]])
            sending_ms = rank.conditions.hand_over_ms(source % count, number, timeline.handed_bytes)
            rank.idle_until(ready + sending_ms, BUBBLE)
        rank.run(piece)
        sent[forward, stage, micro_batch] = rank.now
    rank.finish()
