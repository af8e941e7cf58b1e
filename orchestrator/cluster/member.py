"""One of several processes that run the same command. They meet, and the first leads."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ..errors import RequestError
from ..launch.crew import Site
from ..launch.place import Place
from ..launch.run import OpenSite
from ..launch.scratch import Scratch, new_scratch
from ..measure.probe import probe_machine, unknown_function
from ..plan.seating import Allocation, Member
from ..records.machine import Machine
from ..records.outcome import Outcome
from .board import Board
from .follower import Follower, beating
from .keepers import Address
from .leader import ClusterSite, Followers
from .meeting import Meeting, interface_towards, is_loopback, meet, resolved

PARTING_S = 10.0


def take_part(place: Place, work: Callable[[OpenSite], Outcome]) -> Outcome:
    """Only the leader calls `work`. Every process gets the same outcome, or the same refusal."""
    try:
        meeting = meet(place)
        if meeting.number >= place.size:
            raise RequestError(f"All {place.size} nodes of this run have joined already.")
        board = Board(meeting)
        with new_scratch() as scratch:
            if meeting.number == 0:
                return _lead(place, meeting, board, scratch, work)
            return _follow(place, meeting, board, scratch)
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise ConnectionError(f"Lost contact with the leading node: {cause}") from None


def _introduction(place: Place, meeting: Meeting) -> dict[str, Any]:
    return {
        "order": [meeting.number if place.node is None else place.node, place.local],
        "machine": probe_machine(),
        "cpus": sorted(os.sched_getaffinity(0)),
        "sees_store_at": resolved(meeting.host),
    }


def _address(meeting: Meeting, store_at: str | None) -> Address:
    return Address(store_at or meeting.host, meeting.port, store_at and interface_towards(store_at))


def _follow(place: Place, meeting: Meeting, board: Board, scratch: Scratch) -> Outcome:
    with beating(board, meeting.number):
        board.put(f"member {meeting.number}", _introduction(place, meeting))
        # A `get` that waits would hold up the beat.
        while not board.has("store at"):
            time.sleep(0.05)
        address = _address(meeting, board.get("store at"))
        last = Follower(board, meeting.number, scratch, address).follow()
    if "refusal" in last:
        raise RequestError(last["refusal"])
    if "outcome" not in last:
        raise ConnectionError(f"The leading node has stopped: {last['cause']}")
    return replace(Outcome(**last["outcome"]), leads=False)


def _lead(
    place: Place,
    meeting: Meeting,
    board: Board,
    scratch: Scratch,
    work: Callable[[OpenSite], Outcome],
) -> Outcome:
    board.put("member 0", _introduction(place, meeting))
    keys = [f"member {number}" for number in range(place.size)]
    deadline = time.monotonic() + place.join_timeout_s
    # Not a `get` that waits, which no signal could interrupt.
    while not board.has(*keys):
        if time.monotonic() > deadline:
            absent = sum(not board.has(key) for key in keys)
            raise TimeoutError(f"{absent} of the {place.size} processes never reported.")
        time.sleep(0.05)
    entries = board.get_all(keys)
    numbers = sorted(range(place.size), key=lambda number: entries[number]["order"])
    members = tuple(
        Member(entry["order"][0], Machine.from_json(entry["machine"]), tuple(entry["cpus"]))
        for entry in (entries[number] for number in numbers)
    )
    # On its own node, the store's host may well resolve to loopback.
    seen = [entry["sees_store_at"] for entry in entries if entry["sees_store_at"]]
    store_at = min(seen, key=is_loopback, default=None)
    board.put("store at", store_at)
    followers = Followers(board, {n: entries[n]["machine"]["host"] for n in numbers[1:]})
    site = ClusterSite(
        Allocation(members, place.one_each),
        followers,
        numbers,
        scratch,
        _address(meeting, store_at),
        meeting.prefix,
    )

    @contextmanager
    def open_site(cpu_only: bool, functions: Sequence[str]) -> Iterator[Site]:
        if refusal := unknown_function(functions):
            raise RequestError(refusal)
        yield site

    last: dict[str, Any] = {"cause": "it was interrupted."}
    try:
        outcome = work(open_site)
        last = {"outcome": outcome}
        return outcome
    except RequestError as error:
        last = {"refusal": str(error)}
        raise
    except Exception as error:
        last = {"cause": str(error)}
        raise
    finally:
        _part(followers, last)


def _part(followers: Followers, last: dict[str, Any]) -> None:
    """The leader leaves last, since the store may live in its process."""
    with suppress(dist.DistError):
        followers.command(do="leave", **last)
        keys = [f"beat {number}" for number in followers.hosts]
        deadline = time.monotonic() + PARTING_S
        while time.monotonic() < deadline and set(followers.board.get_all(keys)) - {None}:
            time.sleep(0.05)
