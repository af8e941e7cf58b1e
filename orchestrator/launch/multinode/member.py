"""One of several processes that run the same command. They meet, and the first leads."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import torch.distributed as dist

from ...errors import RequestError
from ...measure.machine import probe_machine, unknown_function
from ...results.machine import Machine
from ...results.records import Outcome
from ..context import LaunchContext
from ..placement import Allocation, Member
from ..pool import Site, Work
from ..protocol import Scratch, new_scratch
from .follower import Follower, beating
from .leader import ClusterSite, Followers
from .local_ranks import Address
from .rendezvous import Mailbox, Rendezvous, interface_towards, is_loopback, join_run, resolved

PARTING_S = 10.0


def take_part(place: LaunchContext, work: Work) -> Outcome:
    """Only the leader calls `work`. Every process gets the same outcome, or the same refusal."""
    try:
        rendezvous = join_run(place)
        if rendezvous.number >= place.size:
            raise RequestError(f"All {place.size} nodes of this run have joined already.")
        mailbox = Mailbox(rendezvous)
        with new_scratch() as scratch:
            if rendezvous.number == 0:
                return _lead(place, rendezvous, mailbox, scratch, work)
            return _follow(place, rendezvous, mailbox, scratch)
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise ConnectionError(f"Lost contact with the leading node: {cause}") from None


def _introduction(place: LaunchContext, rendezvous: Rendezvous) -> dict[str, Any]:
    return {
        "order": [rendezvous.number if place.node is None else place.node, place.local],
        "machine": probe_machine(),
        "cpus": sorted(os.sched_getaffinity(0)),
        "sees_store_at": resolved(rendezvous.host),
    }


def _address(rendezvous: Rendezvous, store_at: str | None) -> Address:
    interface = store_at and interface_towards(store_at)
    return Address(store_at or rendezvous.host, rendezvous.port, interface)


def _follow(
    place: LaunchContext, rendezvous: Rendezvous, mailbox: Mailbox, scratch: Scratch
) -> Outcome:
    with beating(mailbox, rendezvous.number):
        mailbox.put(f"member {rendezvous.number}", _introduction(place, rendezvous))
        # A `get` that waits would hold up the beat.
        while not mailbox.has("store at"):
            time.sleep(0.05)
        address = _address(rendezvous, mailbox.get("store at"))
        last = Follower(mailbox, rendezvous.number, scratch, address).follow()
    if "refusal" in last:
        raise RequestError(last["refusal"])
    if "outcome" not in last:
        raise ConnectionError(f"The leading node has stopped: {last['cause']}")
    return replace(msgspec.convert(last["outcome"], Outcome), leads=False)


def _lead(
    place: LaunchContext, rendezvous: Rendezvous, mailbox: Mailbox, scratch: Scratch, work: Work
) -> Outcome:
    mailbox.put("member 0", _introduction(place, rendezvous))
    keys = [f"member {number}" for number in range(place.size)]
    deadline = time.monotonic() + place.join_timeout_s
    # Not a `get` that waits, which no signal could interrupt.
    while not mailbox.has(*keys):
        if time.monotonic() > deadline:
            absent = sum(not mailbox.has(key) for key in keys)
            raise TimeoutError(f"{absent} of the {place.size} processes never reported.")
        time.sleep(0.05)
    entries = mailbox.get_all(keys)
    numbers = sorted(range(place.size), key=lambda number: entries[number]["order"])
    members = tuple(
        Member(entry["order"][0], msgspec.convert(entry["machine"], Machine), tuple(entry["cpus"]))
        for entry in (entries[number] for number in numbers)
    )
    # On its own node, the store's host may well resolve to loopback.
    seen = [entry["sees_store_at"] for entry in entries if entry["sees_store_at"]]
    store_at = min(seen, key=is_loopback, default=None)
    mailbox.put("store at", store_at)
    followers = Followers(mailbox, {n: entries[n]["machine"]["host"] for n in numbers[1:]})
    allocation, address = Allocation(members, place.one_each), _address(rendezvous, store_at)
    site = ClusterSite(allocation, followers, numbers, scratch, address, rendezvous.prefix)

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
        while time.monotonic() < deadline and set(followers.mailbox.get_all(keys)) - {None}:
            time.sleep(0.05)
