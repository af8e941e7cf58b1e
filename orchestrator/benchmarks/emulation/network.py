"""The network that a forecast assumes, from the `network` settings or measured collectives."""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from ...errors import Infeasible, RequestError
from ...results import journal
from ...results.warnings import Notice, warning
from ...workloads.formulas import bus_factor
from ...workloads.userfiles import user_path
from ..model.config import Network


@dataclass(frozen=True)
class Link:
    gb_per_s: float
    latency_us: float


@dataclass(frozen=True)
class Curve:
    """The measured times of one kind of collective in one shape of group, by rising size."""

    kind: str
    ranks: int
    nodes: int
    bytes: tuple[int, ...]
    ms: tuple[float, ...]

    def at(self, size_bytes: float) -> float:
        """Between the sizes in a straight line, and beyond them at the last bandwidth."""
        after = bisect.bisect_left(self.bytes, size_bytes)
        if after == len(self.bytes):
            return self.ms[-1] * size_bytes / self.bytes[-1]
        if after == 0:
            return self.ms[0]
        low, high = self.bytes[after - 1 : after + 1]
        share = (size_bytes - low) / (high - low)
        return (1 - share) * self.ms[after - 1] + share * self.ms[after]


@dataclass(frozen=True)
class Links:
    """`intra` joins the ranks of a node. `inter` is each rank's own port to other nodes."""

    intra: Link | None = None
    inter: Link | None = None
    curves: tuple[Curve, ...] = ()


RANKS_PER_NODE = 8
FULL_SPEED_BYTES = 15 * 2**20
# The kinds that say how fast a link is, the most telling first.
_RINGS = ("all_gather", "reduce_scatter", "all_reduce", "send_recv")


def is_described(network: Network) -> bool:
    return bool(network.results or network.intra_gb_per_s or network.inter_gb_per_s)


def describe(network: Network, device: str, world_size: int | None) -> dict[str, Any]:
    """A case's `emulation`. Its `network` is None if the user has described none."""
    curves, per_node = _measured(network.results, device) if network.results else ([], None)
    # Links carry over to nodes of another size, but the time of a whole group does not.
    kept = curves if network.ranks_per_node in (None, per_node) else []
    per_node = network.ranks_per_node or per_node or RANKS_PER_NODE
    links: dict[str, Link | None] = {}
    for name, crosses in (("intra", False), ("inter", True)):
        own = [curve for curve in curves if (curve.nodes > 1) == crosses]
        fitted = _fit(own, links.get("intra"))
        bandwidth, latency = (getattr(network, f"{name}_{k}") for k in ("gb_per_s", "latency_us"))
        if latency is not None and not (bandwidth or fitted):
            raise RequestError(f"network.{name}_latency_us needs network.{name}_gb_per_s.")
        if bandwidth is not None or latency is not None:
            kept = [curve for curve in kept if not _uses(curve, name)]
        if fitted is not None:
            bandwidth = bandwidth or fitted.gb_per_s
            latency = fitted.latency_us if latency is None else latency
        links[name] = Link(bandwidth, latency or 0.0) if bandwidth else None
    if not is_described(network):
        return {"ranks_per_node": per_node, "network": None}
    _refuse_gaps(links, per_node, world_size or 1)
    found = Links(links["intra"], links["inter"], tuple(kept))
    return {"ranks_per_node": per_node, "network": asdict(found)}


def _uses(curve: Curve, link: str) -> bool:
    return curve.nodes > 1 if link == "inter" else curve.ranks > curve.nodes


def _refuse_gaps(links: dict[str, Link | None], per_node: int, world_size: int) -> None:
    needed = {"intra": min(per_node, world_size) > 1, "inter": world_size > per_node}
    for name, where, span in (("intra", "within", "node"), ("inter", "between", "across")):
        if needed[name] and links[name] is None:
            raise Infeasible(
                f"{world_size} ranks at {per_node} per node communicate {where} nodes, which the "
                f"network does not describe. Add network.{name}_gb_per_s, or measure "
                f"all_gather with collective.span={span}."
            )


def _measured(results: str, device: str) -> tuple[list[Curve], int | None]:
    """The curves in a results folder or file, and how many ranks its nodes had."""
    records = journal.read(user_path(results))
    records = [r for r in records if r.status == "ok" and r.summary.bus_gb_per_s is not None]
    if not (usable := [record for record in records if not record.shared_device]):
        why = "has only ranks that shared a GPU" if records else "has no collective that ran"
        raise RequestError(f"network.results={results} {why}, so it describes no network.")
    if not (usable := [record for record in usable if device in ("auto", record.case.device)]):
        raise Infeasible(f"network.results={results} was not measured on device={device}.")
    if len({repr(record.case.env) for record in usable}) > 1:
        raise RequestError(f"network.results={results} mixes runs with different `env`. Keep one.")
    times: dict[tuple[str, int, int], dict[Any, list[Any]]] = defaultdict(dict)
    try:
        for record in usable:
            own, summary = record.case.workload_args, record.summary
            sizes = times[own["kind"], own["ranks"], own["nodes"]]
            sizes.setdefault(summary.bytes_per_step, []).append(summary.step_ms_mean)
        curves = [
            Curve(*key, tuple(sorted(own)), tuple(statistics.fmean(own[s]) for s in sorted(own)))
            for key, own in sorted(times.items())
        ]
    except (LookupError, TypeError) as error:
        raise RequestError(f"network.results={results} has a damaged record: {error!r}.") from None
    return curves, max(record.case.world_size // record.nodes for record in usable)


def links_of(emulation: Mapping[str, Any]) -> Links:
    return msgspec.convert(emulation["network"], Links)


def warnings(network: Network, device: str) -> Iterator[Notice]:
    curves = _measured(network.results, device)[0] if network.results else []
    if (largest := min((c.bytes[-1] for c in curves), default=FULL_SPEED_BYTES)) < FULL_SPEED_BYTES:
        text = (
            f"network.results has a collective that goes only to {largest:,} bytes, where latency "
            "dominates. The forecast of larger ones is too slow."
        )
        yield warning("small_collectives", text, largest_bytes=largest)


def _fit(curves: Sequence[Curve], intra: Link | None) -> Link | None:
    """The bandwidth of the largest size, and the latency that is left in the smallest."""
    rings = [curve for curve in curves if curve.kind in _RINGS]
    if not rings:
        return None
    # Between nodes, a group with one rank on each shows the port and nothing else.
    curve = min(rings, key=lambda c: (c.ranks > c.nodes > 1, -c.bytes[-1], _RINGS.index(c.kind)))
    ring = curve.kind != "send_recv"
    factor, rounds = bus_factor(curve.kind, curve.ranks), 1 + (curve.kind == "all_reduce")
    extra_ms, extra_bytes = curve.ms[-1] - curve.ms[0], curve.bytes[-1] - curve.bytes[0]
    # With sizes too close for a slope, all of the time is put down to bandwidth.
    sloped = extra_ms > curve.ms[0]
    ms_per_byte = extra_ms / extra_bytes if sloped else curve.ms[-1] / curve.bytes[-1]
    round_us = max(0.0, curve.ms[0] - curve.bytes[0] * ms_per_byte) * 1e3 / rounds if sloped else 0
    ports = curve.ranks / curve.nodes if ring and curve.nodes > 1 else 1
    hops = curve.ranks - 1 if ring else 1
    if ring and curve.nodes > 1 and intra is not None:
        round_us = max(0.0, round_us - (curve.ranks - curve.nodes) * intra.latency_us)
        hops = curve.nodes - 1
    return Link(factor / ms_per_byte / 1e6 / ports, round_us / hops)
