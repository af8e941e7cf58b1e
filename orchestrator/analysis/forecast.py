"""The arithmetic of a forecast. docs/emulation.md gives the model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..records.network import Links
from ..workloads.formulas import bus_factor

Message = Mapping[str, Any]
_PAIRWISE = ("send", "recv")


def message_ms(message: Message, links: Links) -> float:
    """One collective: as it was measured in a group of that shape, or else as a ring."""
    kind, ranks, nodes, size = (message[key] for key in ("kind", "ranks", "nodes", "bytes"))
    for curve in links.curves:
        if (curve.kind, curve.ranks, curve.nodes) == (kind, ranks, nodes):
            return curve.at(size)
    # For each link: the hops over it, and the bytes that one rank's port has to carry.
    local = ranks / nodes
    if kind in _PAIRWISE:
        loads = [(nodes == 1, size), (nodes > 1, size)]
    elif kind in ("all_to_all", "gather", "scatter"):
        loads = [(local > 1, size * (local - 1) / ranks), (nodes > 1, size * (1 - local / ranks))]
    else:
        rounds, carried = 1 + (kind == "all_reduce"), size * bus_factor(kind, ranks)
        # The group's ranks on a node each lead a ring of their own out of it.
        loads = [(rounds * (ranks - nodes), carried), (rounds * (nodes - 1), carried / local)]
    latency_us = transfer_ms = 0.0
    for link, (hops, load) in zip((links.intra, links.inter), loads, strict=True):
        if hops:
            assert link is not None
            latency_us += hops * link.latency_us
            transfer_ms = max(transfer_ms, load / link.gb_per_s / 1e6)
    return latency_us / 1e3 + transfer_ms


def lanes_ms(messages: Sequence[Message], links: Links) -> list[float]:
    """How long each group is busy in a step. Groups work side by side, as do directions."""
    lanes: dict[tuple[Any, ...], float] = defaultdict(float)
    for message in messages:
        lane = message["ranks"], message["stride"], message["kind"] in _PAIRWISE and message["kind"]
        lanes[lane] += message["count"] * message_ms(message, links)
    return list(lanes.values())


def schedule_ms(busy_ms: Sequence[float], once_ms: Sequence[float], micro_batches: int) -> float:
    """A step, from how long each stage is busy in it, and how much of that is not per micro-batch.

    The first micro-batch passes all stages, and the others follow at the pace of the slowest.
    """
    each = [(busy - once) / micro_batches for busy, once in zip(busy_ms, once_ms, strict=True)]
    return sum(each) + (micro_batches - 1) * max(each) + max(once_ms)
