"""Observes ranks from outside, and finds the one that failed first. The others only waited."""

import os
import re
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ..display.text import joined, named_ranks, plural
from ..measure.exceptions import Raised
from ..measure.heartbeat import HeartbeatReading, Stage, read_heartbeat
from ..results.files import read_json
from ..results.records import Failure, Result
from ..results.stats import grouped
from .protocol import Scratch

STACK_SIGNAL = signal.SIGUSR2
STACK_WAIT_S = 2.0


@dataclass(frozen=True)
class Exit:
    code: int
    oom_killed: bool = False


@dataclass(frozen=True)
class RankState:
    rank: int
    reading: HeartbeatReading = field(default_factory=HeartbeatReading)
    raised: Raised | None = None
    exit: Exit | None = None
    # None where all ranks are on one node.
    host: str | None = None

    @property
    def name(self) -> str:
        return joined(f"Rank {self.rank}", self.host and f"on {self.host}")

    @property
    def done(self) -> bool:
        return self.reading.stage == Stage.DONE


@dataclass(frozen=True)
class StackDump:
    """The innermost-first frames of a rank's main thread, and the dump of all its threads."""

    frames: Sequence[str] = ()
    dump: str = ""
    stopped: bool = False


def observe(scratch: Scratch, rank: int) -> RankState:
    # In this order, a rank seen to have exited is seen with everything that it wrote before.
    ended = read_json(scratch.of_rank(rank, "exit"), Exit)
    raised = read_json(scratch.of_rank(rank, "error"), Raised)
    return RankState(rank, read_heartbeat(scratch.of_rank(rank, "heartbeat")), raised, ended)


def capture_stack(scratch: Scratch, rank: int) -> StackDump:
    """Asks a worker on this node where it is. It can answer even from inside a C call."""
    state, path = observe(scratch, rank), scratch.of_rank(rank, "stack")
    if state.exit is not None or not state.reading.pid:
        return StackDump()
    with suppress(psutil.Error, OSError):
        if psutil.Process(state.reading.pid).status() == psutil.STATUS_STOPPED:
            return StackDump(stopped=True)
        os.kill(state.reading.pid, STACK_SIGNAL)
        deadline, size = time.monotonic() + STACK_WAIT_S, 0
        while time.monotonic() < deadline and (size == 0 or path.stat().st_size != size):
            size = path.stat().st_size
            time.sleep(0.02)
        dump = path.read_text(errors="replace")
        # faulthandler lists the newest thread first, so the main thread comes last.
        main = dump.strip().split("\n\n")[-1].splitlines()
        return StackDump([line.strip() for line in main if line.startswith("  File")], dump)
    return StackDump()


_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")
FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\S+) in (?P<function>.*)')
MAX_PLACES, MAX_FRAMES = 6, 5
# Every module call passes through these, and they say nothing.
_PLUMBING = ("_call_impl", "_wrapped_call_impl", "inner", "wrapper", "decorate_context")


def first_cause(states: Sequence[RankState]) -> Failure | None:
    """A failure that no other rank can have brought about."""
    for state in states:
        if state.exit is not None and state.exit.oom_killed:
            cause = "ran out of host memory and was killed by the kernel"
            return Failure("oom", f"{state.name} {cause} {_when(state.reading)}.", state.rank)
    raisers = [state for state in states if state.raised and not state.raised.communication]
    if raisers:
        return _raised(min(raisers, key=lambda state: state.reading.ticks))
    # gloo and NCCL abort a process whose peer is gone, so an abort is weak evidence.
    dead = (state for state in _dead(states) if state.exit != Exit(-signal.SIGABRT))
    return next(map(_died, dead), None)


def any_cause(states: Sequence[RankState]) -> Failure | None:
    """An abort or a failure of communication, for when no better cause turns up."""
    raised = (_raised(state) for state in states if state.raised)
    return next(map(_died, _dead(states)), None) or next(raised, None)


def _dead(states: Sequence[RankState]) -> list[RankState]:
    return [state for state in states if state.exit and not state.raised and not state.done]


def hang(states: Sequence[RankState], stacks: Mapping[int, StackDump], limit: str) -> Failure:
    """The failure for ranks that have stopped moving. `limit` says which limit they passed."""
    frames = {rank: list(map(_unescaped, own.frames)) for rank, own in stacks.items()}
    title = "\nStacks of rank {} at the time limit:\n{}\n"
    dumps = {rank: title.format(rank, own.dump or "no answer") for rank, own in stacks.items()}
    return replace(_hang(states, stacks, limit), stacks=frames, dumps=dumps)


def _hang(states: Sequence[RankState], stacks: Mapping[int, StackDump], limit: str) -> Failure:
    suspects = [state for state in states if stacks[state.rank].stopped]
    if not suspects:
        fewest = min(state.reading.ticks for state in states if not state.done)
        suspects = [state for state in states if state.reading.ticks == fewest]
    busy = [state for state in suspects if not _in_collective(stacks[state.rank])]
    suspects = busy or suspects
    first, stack = suspects[0], stacks[suspects[0].rank]
    where = _when(first.reading) + (", stopped by a signal" if stack.stopped else _place(stack))
    if len(suspects) == len(states) > 1:
        return Failure("timeout", f"All {len(states)} ranks hung {where} ({limit}).")
    others = len(states) - len(suspects)
    waited = f" {plural(others, 'other rank')} waited for it." if others else ""
    return Failure("timeout", f"{first.name} hung {where} ({limit}).{waited}", first.rank)


def too_slow(states: Sequence[RankState], limit: str) -> Failure:
    """The failure for ranks that are still moving when the time is up."""
    behind = min(states, key=lambda state: state.reading.ticks)
    cause = f"The case was still making progress {_when(behind.reading)} ({limit})."
    return Failure("timeout", f"{cause} Raise the limit or lower steps.")


def _raised(state: RankState) -> Failure:
    assert state.raised is not None
    raised, when = state.raised, _when(state.reading)
    place = f", at {raised.place}" if raised.place else ""
    if raised.out_of_memory:
        reason = f"{state.name} ran out of memory {when}{place}: {raised.text}"
        return Failure("oom", reason, state.rank)
    return Failure("error", f"{state.name} failed {when}{place}: {raised.text}", state.rank)


def _died(state: RankState) -> Failure:
    assert state.exit is not None
    code = state.exit.code
    if code >= 0:
        how = f"exited with status {code} before it had finished,"
    elif -code in set(signal.Signals):
        how = f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    else:
        how = f"was killed by signal {-code}"
    return Failure("crashed", f"{state.name} {how} {_when(state.reading)}.", state.rank)


def _when(reading: HeartbeatReading) -> str:
    stage = Stage(reading.stage)
    phrases = {Stage.OPERATOR: "while measuring it", Stage.FIRST_STEP: "in the first step"}
    if reading.step:
        phrases[Stage.WARM_UP] = f"in warm-up step {reading.step}"
        phrases[Stage.TIMED_STEPS] = f"in timed step {reading.step}"
    return phrases.get(stage, f"during {stage.label}")


def _in_collective(stack: StackDump) -> bool:
    return bool(stack.frames) and "/torch/distributed/" in stack.frames[0]


def _place(stack: StackDump) -> str:
    """The innermost frame outside the standard library and torch, or else the innermost."""
    frames = [match for frame in stack.frames if (match := FRAME.match(frame))]
    library = (str(Path(re.__file__).parents[1]), "/torch/")
    own = (frame for frame in frames if not any(part in frame["file"] for part in library))
    frame = next(own, frames[0] if frames else None)
    if frame is None:
        return ""
    return _unescaped(f", at {Path(frame['file']).name}:{frame['line']} in {frame['function']}")


def _unescaped(text: str) -> str:
    """faulthandler writes ASCII, with escapes for the rest."""
    return _ESCAPE.sub(lambda match: chr(int(match[0][2:], 16)), text)


def stack_rows(record: Result) -> Iterator[tuple[str, str]]:
    """After a hang: ranks with the same stack, and its innermost frames. The culprit is first."""
    hung = grouped((r for r in record.ranks if r.stack is not None), lambda r: tuple(r.stack or ()))
    places = [(stack, [rank.rank for rank in ranks]) for stack, ranks in hung.items()]
    places.sort(key=lambda place: (record.failed_rank not in place[1], len(place[1])))
    for stack, ranks in places[:MAX_PLACES]:
        frames = [m for m in map(FRAME.match, stack) if m and m["function"] not in _PLUMBING]
        lines = [
            f"{'/'.join(m['file'].split('/')[-2:])}:{m['line']} in {m['function']}"
            for m in frames[:MAX_FRAMES]
        ]
        label = named_ranks(ranks)
        label = label if len(label) <= 24 else f"{len(ranks)} ranks"
        yield label, "\n".join(lines) or "gave no stack"
    if rest := places[MAX_PLACES:]:
        yield "others", f"{sum(len(ranks) for _, ranks in rest)} more ranks; see their logs"
