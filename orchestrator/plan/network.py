"""Turns the `network` settings into links: as they are given, or from measured collectives."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..errors import RequestError, Unfit
from ..records import journal
from ..records.network import Curve, Link, Links
from ..workloads.formulas import bus_factor
from ..workloads.userfiles import user_path
from .netschema import Network

RANKS_PER_NODE = 8
FULL_SPEED_BYTES = 15 * 2**20
# The kinds that say how fast a link is, the most telling first.
_RINGS = ("all_gather", "reduce_scatter", "all_reduce", "send_recv")


def is_described(network: Network) -> bool:
    return bool(network.results or network.intra_gb_per_s or network.inter_gb_per_s)


def describe(network: Network, device: str, world_size: int | None) -> dict[str, Any]:
    """A case's `emulation`. Its `network` is None if the user has described none."""
    curves, per_node = _measured(network.results, device) if network.results else ([], None)
    if None not in (per_node, network.ranks_per_node) and per_node != network.ranks_per_node:
        # Links carry over to other nodes, but the time of a whole group does not.
        kept: Sequence[Curve] = ()
    else:
        kept = curves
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


def cautions(network: Network, device: str) -> tuple[str, ...]:
    curves = _measured(network.results, device)[0] if network.results else []
    largest = min((curve.bytes[-1] for curve in curves), default=FULL_SPEED_BYTES)
    text = (
        f"network.results has a collective that goes only to {largest:,} bytes, where latency "
        "counts for much. The forecast of larger ones is too slow."
    )
    return (text,) if largest < FULL_SPEED_BYTES else ()


def _uses(curve: Curve, link: str) -> bool:
    return curve.nodes > 1 if link == "inter" else curve.ranks > curve.nodes


def _refuse_gaps(links: dict[str, Link | None], per_node: int, world_size: int) -> None:
    needed = {"intra": min(per_node, world_size) > 1, "inter": world_size > per_node}
    for name, where, span in (("intra", "within", "node"), ("inter", "between", "across")):
        if needed[name] and links[name] is None:
            raise Unfit(
                f"{world_size} ranks at {per_node} a node talk {where} nodes, which the network "
                f"does not describe. Add network.{name}_gb_per_s, or measure all_gather with "
                f"collective.span={span}."
            )


def _measured(results: str, device: str) -> tuple[list[Curve], int | None]:
    """The curves in a results folder or file, and how many ranks its nodes had."""
    records = [
        record
        for record in journal.read(user_path(results))
        if record["status"] == "ok" and record["summary"].get("bus_gb_per_s") is not None
    ]
    usable = [record for record in records if not record.get("shared_device")]
    if not usable:
        why = "has only ranks that shared a GPU" if records else "has no collective that ran"
        raise RequestError(f"network.results={results} {why}, so it describes no network.")
    times: dict[tuple[str, int, int], dict[int, list[float]]] = defaultdict(dict)
    try:
        usable = [r for r in usable if device in ("auto", r["case"]["device"])]
        for record in usable:
            own, summary = record["case"]["workload_args"], record["summary"]
            sizes = times[own["kind"], own["ranks"], own["nodes"]]
            sizes.setdefault(summary["bytes_per_step"], []).append(summary["step_ms_mean"])
        settings = {repr(record["case"].get("env")) for record in usable}
        counts = [r["case"]["world_size"] // r["environment"]["topology"]["nodes"] for r in usable]
        curves = [
            Curve(
                *key, tuple(sorted(sizes)), tuple(statistics.fmean(sizes[s]) for s in sorted(sizes))
            )
            for key, sizes in sorted(times.items())
        ]
    except (LookupError, TypeError, ZeroDivisionError) as error:
        raise RequestError(f"network.results={results} has a damaged record: {error!r}.") from None
    if not usable:
        raise Unfit(f"network.results={results} was not measured on device={device}.")
    if len(settings) > 1:
        raise RequestError(
            f"network.results={results} mixes runs with different `env`. Keep the lines of one."
        )
    return curves, max(counts)


def _fit(curves: Sequence[Curve], intra: Link | None) -> Link | None:
    """The bandwidth of the largest size, and the latency that is left in the smallest."""
    rings = [curve for curve in curves if curve.kind in _RINGS]
    if not rings:
        return None
    # Between nodes, a group with one rank on each shows the port and nothing else.
    curve = min(
        rings,
        key=lambda c: (c.nodes > 1 and c.ranks > c.nodes, -c.bytes[-1], _RINGS.index(c.kind)),
    )
    ring = curve.kind != "send_recv"
    factor, rounds = bus_factor(curve.kind, curve.ranks), 1 + (curve.kind == "all_reduce")
    extra_ms, extra_bytes = curve.ms[-1] - curve.ms[0], curve.bytes[-1] - curve.bytes[0]
    # With sizes too close for a slope, all of the time is put down to bandwidth.
    sloped = extra_ms > curve.ms[0]
    ms_per_byte = extra_ms / extra_bytes if sloped else curve.ms[-1] / curve.bytes[-1]
    round_us = max(0.0, curve.ms[0] - curve.bytes[0] * ms_per_byte) * 1e3 * sloped / rounds
    ports = curve.ranks / curve.nodes if ring and curve.nodes > 1 else 1
    hops = curve.ranks - 1 if ring else 1
    if ring and curve.nodes > 1 and intra is not None:
        round_us = max(0.0, round_us - (curve.ranks - curve.nodes) * intra.latency_us)
        hops = curve.nodes - 1
    return Link(factor / ms_per_byte / 1e6 / ports, round_us / hops)
