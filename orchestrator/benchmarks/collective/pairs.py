"""collective.span=pairs: who meets whom in which round, and what explains the slow pairs."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...results.stats import grouped

Pair = tuple[int, int]


class Culprit(NamedTuple):
    """A whole node, one rank's GPU or NIC, or the link between two ranks. `ms` is its median."""

    scope: str
    ranks: tuple[int, ...]
    between_nodes: bool
    ms: float


def tournament(count: int, most: int | None = None) -> Iterator[list[Pair]]:
    """Everyone meets everyone once, by the circle method, unless `most` rounds end it first.

    With an odd count, one sits out each round, so it takes two for everyone to have a partner.
    """
    turning = count - 1 + count % 2
    if most == 1 and count % 2:
        most = 2
    for fixed in range(turning if count > 1 else 0)[:most]:
        pairs = [
            ((fixed - at) % turning, (fixed + at) % turning) for at in range(1, -(-count // 2))
        ]
        yield pairs + [(fixed, turning)] * (turning < count)


def rounds(nodes: int, per_node: int, most: int | None) -> Iterator[list[Pair]]:
    """Of ranks: first within all nodes at once, then each local rank with its like on another."""
    for pairs in tournament(per_node, most):
        yield [(n * per_node + a, n * per_node + b) for n in range(nodes) for a, b in pairs]
    for pairs in tournament(nodes, most):
        yield [(a * per_node + n, b * per_node + n) for n in range(per_node) for a, b in pairs]


def culprits(
    times: Mapping[Pair, float],
    node_of: Sequence[object],
    is_slow: Callable[[float, float, bool], bool],
) -> Iterator[Culprit]:
    """The fewest causes of the slow pairs. `is_slow` takes a time, the usual one, and `between`.

    A node or a rank is to blame if it is slow with each of at least two partners.
    """
    for between, pairs in grouped(times, lambda own: node_of[own[0]] != node_of[own[1]]).items():
        # Of three members, a bad one is in two thirds of the pairs, and so sets the median.
        members = {node_of[rank] if between else rank for own in pairs for rank in own}
        usual = sorted(times[own] for own in pairs)[
            (len(pairs) - 1) // (6 if len(members) == 3 else 2)
        ]
        slow = {own for own in pairs if is_slow(times[own], usual, between)}
        left = set(slow)
        for scope, owner in (("node", node_of.__getitem__), ("rank", int)):
            ends = [(owner(one), other, own) for own in pairs for one, other in (own, own[::-1])]
            for name, found in grouped(ends, lambda end: end[0]).items():
                own = {pair for _, _, pair in found}
                partners = {node_of[other] if between else other for _, other, _ in found}
                if own <= slow and own & (left if scope == "rank" else slow) and len(partners) > 1:
                    ranks = tuple(
                        sorted({rank for pair in own for rank in pair if owner(rank) == name})
                    )
                    yield Culprit(
                        scope, ranks, between, statistics.median(map(times.__getitem__, own))
                    )
                    left -= own
        yield from (Culprit("link", own, between, times[own]) for own in sorted(left))
