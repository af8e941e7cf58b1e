"""How long one collective takes: as measured, or by the fastest of NCCL's algorithms for it.

The constants are those of NCCL's own model, in its src/graph/tuning.cc.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ...workloads.formulas import bus_factor
from .links import Curve, Link, Links

PAIRWISE = ("send", "recv", "send_recv")
_DIRECT = ("all_to_all", "gather", "scatter")
_MIRRORED = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


class Shape(NamedTuple):
    kind: str
    ranks: int
    nodes: int

    @property
    def local(self) -> float:
        return self.ranks / self.nodes


class _Protocol(NamedTuple):
    """Its hops and its bandwidth are shares of those of Simple."""

    launch_us: float
    intra_hop: float
    inter_hop: float
    bandwidth: float
    # Within one node, and between nodes.
    most_gb_per_s: tuple[float, float] = (math.inf, math.inf)


class _Cost(NamedTuple):
    latency_us: float
    us_per_byte: float


_GLOO = _Protocol(0.0, 1.0, 1.0, 1.0)
_SIMPLE = _Protocol(8.4, 1.0, 1.0, 1.0)
_LL = _Protocol(6.6, 0.6 / 3.4, 2.7 / 14, 0.5, (141, 35))
_LL128 = _Protocol(14.0, 1.9 / 3.4, 4 / 14, 0.92)
_INTRA_US, _INTER_US, _NVLS_US, _PAT_US_PER_RANK = 3.4, 14.0, 25.0, 2.8
_TREE_BANDWIDTH, _PAT_BANDWIDTH, HOPPER_NVLS = 0.92, 0.75, 0.85
# Where rings leave the node, every step waits for the proxy thread: this share of a network hop.
_PROXY = 0.5
# Beyond this, an all-reduce that beats the all-gather's bus bandwidth was reduced in the switch.
_BEATS_A_RING = 1.1
_LATENCY_FACTORS = [2 ** (n / 4) for n in range(-12, 21)]


def groups_side_by_side(stride: int, per_node: int) -> int:
    """The ranks between a group's members have groups of their own, which send at the same time."""
    return min(abs(stride) or 1, per_node)


def collective_ms(
    shape: Shape, size_bytes: float, links: Links, nccl: bool = True, groups: int = 1
) -> float:
    """Without `nccl`, everything is a plain ring or a direct transfer.

    So many `groups` do the same through the NICs of a node.
    """
    shape = shape._replace(kind="send_recv") if shape.kind in PAIRWISE else shape
    if (curve := _nearest(shape, links)) is None:
        shared = replace(links, node_gb_per_s=links.node_gb_per_s and links.node_gb_per_s / groups)
        return _fastest_us(_costs(shape, shared, nccl), size_bytes) / 1e3
    if shape == _shape_of(curve) and size_bytes >= curve.bytes[0]:
        return curve.at(size_bytes)
    modelled = fitted_ms(shape, size_bytes, curve, links, nccl)
    return min(modelled, curve.ms[0]) if shape == _shape_of(curve) else modelled


def fitted_ms(shape: Shape, size_bytes: float, like: Curve, links: Links, nccl: bool) -> float:
    """By the model, with latency and bandwidth scaled so that it fits `like`."""
    links = _nominal(links) if nccl else links
    return _fastest_us(_costs(shape, links, nccl), size_bytes, *_fit(like, links, nccl)) / 1e3


def _shape_of(curve: Curve) -> Shape:
    return Shape(curve.kind, curve.ranks, curve.nodes)


def _nearest(shape: Shape, links: Links) -> Curve | None:
    """Of this kind, or its mirror image, and also within one node or also across several."""

    def distance(curve: Curve) -> tuple[float, float, bool]:
        pairs = (curve.ranks / curve.nodes, shape.local), (curve.nodes, shape.nodes)
        local, nodes = (abs(math.log(one / other)) for one, other in pairs)
        return local, nodes, curve.kind != shape.kind

    kinds = shape.kind, _MIRRORED.get(shape.kind)
    alike = (c for c in links.curves if c.kind in kinds and (c.nodes > 1) == (shape.nodes > 1))
    return min(alike, key=distance, default=None)


@lru_cache
def _nominal(links: Links) -> Links:
    """With NCCL's own latencies, and with NVLS if the measurements show it."""
    peaks: dict[str, float] = {}
    for curve in (own for own in links.curves if own.nodes == 1):
        bus = bus_factor(curve.kind, curve.ranks) * curve.bytes[-1] / curve.ms[-1] / 1e6
        peaks[curve.kind] = max(bus, peaks.get(curve.kind, 0.0))
    switched = peaks.get("all_reduce", 0) > _BEATS_A_RING * peaks.get("all_gather", math.inf)
    shown = HOPPER_NVLS if switched else None
    return replace(
        links,
        intra=links.intra and Link(links.intra.gb_per_s, _INTRA_US),
        inter=links.inter and Link(links.inter.gb_per_s, _INTER_US),
        nvls_efficiency=shown if links.nvls_efficiency is None else links.nvls_efficiency,
    )


@lru_cache
def _fit(curve: Curve, links: Links, nccl: bool) -> tuple[float, float]:
    """The factors on latency and on the time per byte that leave the least relative error."""
    costs, points = (
        _costs(_shape_of(curve), links, nccl),
        [*zip(curve.bytes, curve.ms, strict=True)],
    )

    def ratios(latency: float, per_byte: float) -> list[float]:
        return [1e3 * ms / _fastest_us(costs, size, latency, per_byte) for size, ms in points]

    def fitted(latency: float) -> tuple[float, float]:
        per_byte = 1.0
        for _ in range(8):
            per_byte *= statistics.median(ratios(latency, per_byte)[-3:])
        return latency, per_byte

    def error(factors: tuple[float, float]) -> float:
        # Where the sizes say nothing about latency, it stays NCCL's.
        return sum(math.log(own) ** 2 for own in ratios(*factors)) + 1e-4 * abs(
            math.log(factors[0])
        )

    return min(map(fitted, _LATENCY_FACTORS), key=error)


def _fastest_us(
    costs: list[_Cost], size_bytes: float, latency: float = 1.0, per_byte: float = 1.0
) -> float:
    return min(latency * own.latency_us + per_byte * own.us_per_byte * size_bytes for own in costs)


def _costs(shape: Shape, links: Links, nccl: bool) -> list[_Cost]:
    unused = Link(math.inf, 0.0)
    intra = links.intra or unused if shape.local > 1 else unused
    inter = links.inter or unused if shape.nodes > 1 else unused
    # The group's ranks on a node each lead a ring of their own out of it.
    senders = 1 if shape.kind in PAIRWISE else shape.local
    ports = min(senders * inter.gb_per_s, links.node_gb_per_s or math.inf)
    inter = Link(ports, inter.latency_us) if shape.nodes > 1 else unused
    if shape.kind in (*PAIRWISE, *_DIRECT):
        return [_direct(shape, intra, inter, _SIMPLE if nccl else _GLOO)]
    if not nccl:
        return [_ring(shape, intra, inter, _GLOO)]
    costs = [_ring(shape, intra, inter, own) for own in (_SIMPLE, _LL128, _LL)]
    return costs + list(_trees(shape, intra, inter, links.nvls_efficiency))


def _direct(shape: Shape, intra: Link, inter: Link, protocol: _Protocol) -> _Cost:
    if shape.kind in PAIRWISE:
        within, leaving = float(shape.nodes == 1), 1.0
    else:
        within, leaving = (shape.local - 1) / shape.ranks, shape.local * (1 - 1 / shape.nodes)
    ns_per_byte = max(within / intra.gb_per_s, leaving / inter.gb_per_s)
    return _Cost(protocol.launch_us + intra.latency_us + inter.latency_us, ns_per_byte / 1e3)


def _ring(shape: Shape, intra: Link, inter: Link, protocol: _Protocol) -> _Cost:
    inter_us = inter.latency_us * protocol.inter_hop
    proxy_us = 0.0 if protocol is _GLOO else _PROXY * inter_us
    intra_us = max(intra.latency_us * protocol.intra_hop, proxy_us)
    round_us = (shape.ranks - shape.nodes) * intra_us + (shape.nodes - 1) * inter_us
    bus = min(intra.gb_per_s, inter.gb_per_s) * protocol.bandwidth
    bus = min(bus, protocol.most_gb_per_s[shape.nodes > 1])
    rounds = 1 + (shape.kind == "all_reduce")
    carried = bus_factor(shape.kind, shape.ranks)
    return _Cost(protocol.launch_us + rounds * round_us, carried / bus / 1e3)


def _trees(shape: Shape, intra: Link, inter: Link, nvls: float | None) -> Iterator[_Cost]:
    depth = math.floor(math.log2(shape.nodes))
    if shape.kind in _MIRRORED and shape.local == 1:
        latency = _SIMPLE.launch_us + depth * inter.latency_us / 3.5
        per_byte = bus_factor(shape.kind, shape.ranks) / (_PAT_BANDWIDTH * inter.gb_per_s)
        yield _Cost(latency + shape.ranks * _PAT_US_PER_RANK, per_byte / 1e3)
    if shape.kind != "all_reduce":
        return
    # Up and down the tree. Each of two nodes sends the buffer only once.
    leaving = (2 if shape.nodes > 2 else 1) / inter.gb_per_s
    hops = 2 * depth * inter.latency_us
    latency = _SIMPLE.launch_us + 2 * (shape.local - 1) * intra.latency_us + hops
    yield _Cost(latency, max(2 / intra.gb_per_s, leaving) / _TREE_BANDWIDTH / 1e3)
    if nvls and shape.local > 2:
        within = (1 + 1 / shape.local) / (nvls * intra.gb_per_s)
        yield _Cost(_NVLS_US + hops, max(within, leaving) / 1e3)
