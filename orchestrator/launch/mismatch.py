"""Finds ranks that disagree on their collectives, which hangs them or mixes up their data."""

import os
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ..display.text import abridged, joined, ranges
from ..measure.call_ring import read_ring
from ..results.files import read_json
from ..results.records import Failure
from ..results.stats import grouped
from .blame import RankState
from .protocol import Scratch

# For each process group: a rank's latest collectives, each with its number in that group.
Calls = dict[str, list[tuple[int, str]]]
ANSWER_S = 2.0
_MOST_SIDES = 3
_ADVICE = "Every rank must run the same modules and collectives, in the same order."


def read_calls(scratch: Scratch, ranks: Collection[int], ask_workers: bool) -> dict[int, Calls]:
    """FSDP's calls come first, since only they have the names of modules."""
    asked = [rank for rank in ranks if ask_workers and _ask(scratch, rank)]
    answers, deadline = [scratch.of_rank(r, "recorded") for r in asked], time.monotonic() + ANSWER_S
    while not all(file.exists() for file in answers) and time.monotonic() < deadline:
        time.sleep(0.02)
    return {
        rank: read_ring(scratch.of_rank(rank, "fsdp"))
        | (read_json(scratch.of_rank(rank, "recorded"), Calls) or {})
        for rank in ranks
    }


def _ask(scratch: Scratch, rank: int) -> bool:
    """A thread of the worker waits for a writer of this named pipe, unless the worker is dead."""
    with suppress(OSError):
        os.close(os.open(scratch.of_rank(rank, "ask"), os.O_WRONLY | os.O_NONBLOCK))
        return True
    return False


def disagreement(calls: Mapping[int, Calls], states: Sequence[RankState]) -> Failure | None:
    """About the first collective for which two ranks of a group made different calls."""
    for group in dict.fromkeys(group for own in calls.values() for group in own):
        made = {rank: dict(own[group]) for rank, own in sorted(calls.items()) if group in own}
        for number in sorted({number for own in made.values() for number in own}):
            callers = (rank for rank, own in made.items() if number in own)
            sides = grouped(callers, lambda rank: made[rank][number])  # noqa: B023
            if len(sides) > 1:
                return _described(sorted(sides.items(), key=lambda side: len(side[1])), states)
    return None


def _described(sides: Sequence[tuple[str, list[int]]], states: Sequence[RankState]) -> Failure:
    told = []
    for call, ranks in sides:
        hosts = abridged([*dict.fromkeys(filter(None, (states[r].host for r in ranks)))], 3)
        who = (
            f"ranks {abridged(ranges(ranks).split(','), 6, ',')}"
            if ranks[1:]
            else f"rank {ranks[0]}"
        )
        told.append(joined(who, hosts and f"on {hosts}", f"reached {call}"))
    reason = f"The ranks disagree on a collective: {abridged(told, _MOST_SIDES, '; ')}. {_ADVICE}"
    odd_one = len(sides[0][1]) == 1 < len(sides[1][1])
    return Failure("error", reason, sides[0][1][0] if odd_one else None)
