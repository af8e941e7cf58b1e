"""One of several processes that run the same command. They meet, and the first leads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from ...errors import RequestError
from ...results.decode import LineDecoder
from ...results.files import to_json
from ...results.records import Outcome
from .. import torchrun
from ..addresses import is_loopback, resolved
from ..context import LaunchContext
from ..placement import Allocation
from ..pool import Site, SiteNeeds, Work
from .follower import Follower, beating, node_facts
from .identity import Identity, file_differences, refusal_of, version_differences
from .joining import Wait, admit, apply, find_store
from .leader import ClusterSite, Followers
from .messages import Introduction, Leave, NodeFacts, Open
from .store import Mailbox


def take_part(
    place: LaunchContext, work: Work, settings: Mapping[str, str], say: Callable[[str], None]
) -> Outcome:
    """Only the leader calls `work`. Every process gets the same outcome, or the same refusal."""
    wait, identity = Wait(place.join_timeout_s, say), Identity.of(settings)
    while True:
        mailbox, leads = find_store(place, wait)
        with closing(mailbox):
            own = Introduction(place.node, place.local, identity, resolved(mailbox.host))
            if leads:
                return _lead(place, own, Followers(mailbox), wait, work)
            if (number := apply(mailbox, own, wait)) is not None:
                return _follow(mailbox, number)
        if place.by == "torchrun":
            raise ConnectionError(f"The leading node, {mailbox.host}, has stopped.")


def _follow(mailbox: Mailbox, number: int) -> Outcome:
    with beating(mailbox, number):
        last = Follower(mailbox, number).follow()
    if last.refusal is not None:
        raise RequestError(last.refusal)
    if last.outcome is None:
        raise ConnectionError(f"The leading node, {mailbox.host}, has stopped: {last.cause}")
    decoder = LineDecoder()
    records = [decoder.decode(line, "a record of the leading node,") for line in last.lines]
    return replace(last.outcome, records=records, leads=False)


def _lead(
    place: LaunchContext, own: Introduction, followers: Followers, wait: Wait, work: Work
) -> Outcome:
    last = Leave()
    try:
        members = admit(place, own, followers, wait)
        outcome = work(lambda needs: _opened(needs, members, followers, place.one_each))
        last = Leave(
            replace(outcome, records=(), unwritten=()), list(map(to_json, outcome.records))
        )
        return outcome
    except RequestError as error:
        last = Leave(refusal=str(error))
        raise
    except Exception as error:
        last = Leave(cause=str(error))
        raise
    finally:
        with suppress(ConnectionError):
            followers.dismiss(last)


@contextmanager
def _opened(
    needs: SiteNeeds, members: Mapping[int, Introduction], followers: Followers, one_each: bool
) -> Iterator[Site]:
    numbers = list(members)
    followers.tell(Open(needs))
    with torchrun.started(needs) as local:
        first, others = node_facts(local, needs), followers.replies(numbers[1:], NodeFacts)
        found = [
            (
                own.member.machine.host,
                [
                    *version_differences(own.member.machine, first.member.machine),
                    *file_differences(own.file_hashes, first.file_hashes),
                ],
            )
            for own in others
        ]
        if refusal := refusal_of(first.member.machine.host, found):
            raise RequestError(refusal)
        placed = tuple(
            replace(own.member, node=members[numbers[at]].node or 0 if one_each else at)
            for at, own in enumerate([first, *others])
        )
        # On its own node, the store's host may well resolve to loopback.
        seen = [own.sees_store_at for own in members.values() if own.sees_store_at]
        store_at = min(seen, key=is_loopback, default=followers.mailbox.host)
        yield ClusterSite(Allocation(placed, one_each), local, followers, numbers, store_at)
