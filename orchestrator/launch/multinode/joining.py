"""Gathers the processes of a run at the store, and turns away those that do not belong to it."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...display.text import abridged, joined
from ...errors import RequestError
from ...settings.parser import show
from ..context import LaunchContext, address_of
from .identity import refusal_of
from .leader import Followers
from .messages import ARRIVALS, FULL, RUN, Introduction
from .store import Mailbox, connect, host_store, in_background, torchruns_store

POLL_S = 0.05
# A wait is reported once it has lasted this long, and no more often.
QUIET_S = 5.0
# How long a node that was turned away has to come back, if nobody else is awaited.
SECOND_TRY_S = 10.0
_MOST_NAMED = 8


@dataclass
class Wait:
    limit_s: float
    say: Callable[[str], None]
    _began: float = field(default_factory=time.monotonic)
    _said: tuple[str, float] = ("", 0.0)

    def pause(self, what: str, detail: str) -> None:
        """Raises TimeoutError at the limit."""
        waited_s, text = time.monotonic() - self._began, joined(f"{what}.", detail)
        if waited_s > self.limit_s:
            raise TimeoutError(f"Gave up after {self.limit_s:g} s of waiting for {text}")
        if text != self._said[0] and waited_s > self._said[1] + QUIET_S:
            self._said = text, waited_s
            self.say(f"Waiting for {text}")
        time.sleep(POLL_S)


def find_store(place: LaunchContext, wait: Wait) -> tuple[Mailbox, bool]:
    """The store of a run that still takes nodes, and whether this process leads that run."""
    if place.by == "torchrun":
        return torchruns_store(), not place.known_to_follow
    host = place.host
    if place.by == "srun":
        host = "127.0.0.1" if place.nodes == 1 else address_of(host)
    attempts: dict[int, Future[Mailbox | None]] = {}
    while True:
        if not place.known_to_follow and (mailbox := host_store(place, host)):
            mailbox.put(RUN, place.token)
            return mailbox, True
        detail = ""
        for port in place.ports:
            if port not in attempts:
                attempts[port] = in_background(partial(connect, host, port))
            if not attempts[port].done():
                continue
            with suppress(ConnectionError):
                if (mailbox := attempts[port].result()) is not None:
                    if not (taken := _taken(mailbox, place)):
                        return mailbox, False
                    detail = taken
                    continue
            if stale := attempts.pop(port).result():
                stale.close()
        wait.pause(f"the leading node at {host}:{place.ports[0]}", detail)


def _taken(mailbox: Mailbox, place: LaunchContext) -> str | None:
    """Why this process cannot join there now."""
    if not mailbox.has(RUN):
        return "Another program has that port."
    if mailbox.has(FULL):
        return "A run that has all its nodes is still under way there."
    if (token := mailbox.get(RUN, str)) != place.token and place.by == "hand":
        raise RequestError(
            f"{mailbox.host}:{mailbox.port} is the endpoint of run '{token}', and this is run "
            f"'{place.token}'. Check launcher.rdzv_id and launcher.nodes, or the port."
        )
    return None if token == place.token else "Another job has that port."


def apply(mailbox: Mailbox, own: Introduction, wait: Wait) -> int | None:
    """This follower's number, or None if the run has filled up or ended without it."""
    with suppress(ConnectionError):
        number = mailbox.add(ARRIVALS, 1)
        mailbox.put(f"beat {number}", 0)
        mailbox.put(f"member {number}", own)
        while not (mailbox.has(FULL) or mailbox.has(f"answer {number}")):
            wait.pause(f"an answer from the leading node, {mailbox.host}", "")
        if mailbox.has(f"answer {number}"):
            if refusal := mailbox.get(f"answer {number}", str | None):
                mailbox.put(f"beat {number}", "was turned away")
                raise RequestError(refusal)
            return number
    return None


def admit(
    place: LaunchContext, own: Introduction, followers: Followers, wait: Wait
) -> dict[int, Introduction]:
    """Every process by its number, in the order of the ranks. The leader has the number 0."""
    mailbox, members, answered = followers.mailbox, {0: own}, set[int]()
    refused, refuse_at = list[tuple[str, list[str]]](), 0.0
    try:
        while len(members) < place.size:
            for number in sorted(set(range(1, mailbox.add(ARRIVALS, 0) + 1)) - answered):
                if len(members) == place.size or not mailbox.has(f"member {number}"):
                    continue
                answered.add(number)
                new = mailbox.get(f"member {number}", Introduction)
                found = [(new.identity.host, [*new.identity.differences(own.identity)])]
                refusal = refusal_of(own.identity.host, found)
                # Only by hand can another process come in its place.
                if refusal and place.by == "hand":
                    mailbox.put(f"answer {number}", refusal)
                    wait.say(f"Turned away {found[0][0]}, which {abridged(found[0][1], 4, '; ')}.")
                    refused, refuse_at = refused + found, time.monotonic() + SECOND_TRY_S
                else:
                    mailbox.put(f"answer {number}", None)
                    members[number], followers.hosts[number] = new, new.identity.host
            # A process that was left over from another command shares its host with a member.
            unmatched = [
                entry for entry in dict(refused).items() if entry[0] not in followers.hosts.values()
            ]
            if len(members) < place.size:
                if len(members) + len(unmatched) >= place.size and time.monotonic() > refuse_at:
                    raise RequestError(refusal_of(own.identity.host, unmatched))
                followers.check()
                wait.pause(*_awaited(place, [*members.values()], [host for host, _ in refused]))
    finally:
        mailbox.put(FULL, True)
    _check([*members.values()])
    return {0: members.pop(0)} | dict(sorted(members.items(), key=lambda item: _order(item[1])))


def _awaited(
    place: LaunchContext, members: Sequence[Introduction], refused: Sequence[str]
) -> tuple[str, str]:
    hosts = [own.identity.host for own in sorted(members, key=_order)]
    nodes = {own.node for own in members}
    names = place.node_names or [f"node rank {number}" for number in range(place.nodes)]
    absent = [name for at, name in enumerate(names) if at not in nodes and None not in nodes]
    lists = {"Missing": absent, "Joined": hosts, "Turned away": refused}
    told = (f"{k}: {abridged([*dict.fromkeys(v)], _MOST_NAMED)}." for k, v in lists.items() if v)
    unit = "processes" if place.one_each else "nodes"
    return f"{place.size - len(members)} of {place.size} {unit}", " ".join(told)


def _order(own: Introduction) -> tuple[Any, ...]:
    """By the node's number, or else by host name, with node2 before node10."""
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), own.identity.host)
    return own.node or 0, own.local, name


def _check(members: Sequence[Introduction]) -> None:
    leader, *others = (own.identity for own in members)
    if refusal := refusal_of(leader.host, [(o.host, [*o.differences(leader)]) for o in others]):
        raise RequestError(refusal)
    places = [(own.node, own.local) for own in members]
    if set(places) != {(None, 0)} and (len(set(places)) < len(places) or (None, 0) in places):
        told = abridged([f"{own.identity.host} has {show(own.node)}" for own in members], 8)
        raise RequestError(f"Give each node its own launcher.node_rank, or omit it: {told}.")
