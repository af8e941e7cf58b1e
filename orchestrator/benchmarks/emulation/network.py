"""The network that a forecast assumes: what was typed, else measured, else the preset's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from ...errors import Infeasible, RequestError
from ...results.warnings import Notice, warning
from ...settings.network import Network
from ...workloads.formulas import bus_factor
from .links import Curve, Link, Links, links_of
from .measurements import RANKS_PER_NODE, UNKNOWN_GPU, Measured, measured

FULL_SPEED_BYTES = 15 * 2**20
# The codes of the warnings about network.results.
OF_THE_RESULTS = ("small_collectives", "results_of_other_devices")
# The kinds that say how fast a link is, the most telling first.
_RINGS = ("all_gather", "reduce_scatter", "all_reduce", "send_recv")
_LINKS = ("intra", "inter")
_OTHERS = [item.name for item in fields(Links) if item.name not in (*_LINKS, "curves")]


def is_described(network: Network) -> bool:
    return bool(network.results or network.intra_gb_per_s or network.inter_gb_per_s)


def describe(
    network: Network,
    device: str,
    world_size: int | None,
    stored: Mapping[str, Any] | None = None,
    nulls: Sequence[str] = (),
) -> dict[str, Any]:
    """A case's `emulation`. Its `network` is None if the user has described none.

    A `stored` one takes the place of the preset, without its values for the keys in `nulls`.
    """
    preset = type(network)()
    typed = {key: own for key, own in vars(network).items() if own != getattr(preset, key)}
    found = _measured(network, device)
    links, per_node = _of_the_preset(preset), found.per_node
    if stored is not None:
        per_node = stored["ranks_per_node"]
        links = links_of(stored) if stored["network"] else links
        if lost := [key for key in nulls if key not in _OTHERS]:
            raise RequestError(
                f"network.{lost[0]}=null cannot be applied to a stored network, which does not "
                "keep what that key replaced. Give a value, or start anew with network=NAME."
            )
        typed |= {key: None for key in nulls if getattr(links, key) is not None}
    elif network.results:
        gpu = links.gpu if found.gpu in (None, UNKNOWN_GPU) and links.gpu else found.gpu
        links = replace(links, curves=found.curves, gpu=gpu)
    # Links carry over to nodes of another size, but the time of a whole group of ours does not.
    if network.ranks_per_node not in (None, per_node) and links.gpu is None:
        links = replace(links, curves=())
    per_node = network.ranks_per_node or per_node or RANKS_PER_NODE
    if links.inter and (port := typed.get("inter_gb_per_s")):
        base = Network(inter_gb_per_s=links.inter.gb_per_s, node_gb_per_s=links.node_gb_per_s)
        links = replace(links, node_gb_per_s=network.node_gb_per_s_at(port, base))
    for name in _LINKS:
        own = [curve for curve in found.curves if (curve.nodes > 1) == (name == "inter")]
        fitted: Any = _fit(own, links.intra, found.gpu is not None) or getattr(links, name)
        if own and fitted and not fitted.latency_us:
            # The measurements leave no latency, as a tree's do when they are read as a ring.
            fitted = replace(fitted, latency_us=getattr(preset, f"{name}_latency_us") or 0.0)
        speed, latency = (typed.get(f"{name}_{key}") for key in ("gb_per_s", "latency_us"))
        links = _with_link(replace(links, **{name: fitted}), name, speed, latency)
    # What was measured would otherwise have the last word.
    curves = tuple(
        curve
        for curve in links.curves
        if not ("node_gb_per_s" in typed and curve.nodes > 1)
        and not ("nvls_efficiency" in typed and curve.kind == "all_reduce")
    )
    links = replace(links, curves=curves, **{key: typed[key] for key in _OTHERS if key in typed})
    if not (links.intra or links.inter or network.results):
        if unused := typed.keys() & _OTHERS:
            raise RequestError(
                f"network.{min(unused)} needs a network, such as network=h100_ib400."
            )
        return {"ranks_per_node": per_node, "network": None}
    _refuse_gaps({name: getattr(links, name) for name in _LINKS}, per_node, world_size or 1)
    values = {
        key: own for key, own in asdict(links).items() if key not in _OTHERS or own is not None
    }
    return {"ranks_per_node": per_node, "network": values}


def _measured(network: Network, device: str) -> Measured:
    return (
        measured(network.results, device, network.ranks_per_node) if network.results else Measured()
    )


def _of_the_preset(preset: Network) -> Links:
    own: dict[str, Any] = {key: getattr(preset, key) for key in _OTHERS}
    for name in _LINKS:
        if bandwidth := getattr(preset, f"{name}_gb_per_s"):
            own[name] = Link(bandwidth, getattr(preset, f"{name}_latency_us"))
    return Links(**own)


def _with_link(links: Links, name: str, bandwidth: float | None, latency: float | None) -> Links:
    if bandwidth is None and latency is None:
        return links
    if (old := getattr(links, name)) is None and bandwidth is None:
        raise RequestError(f"network.{name}_latency_us needs network.{name}_gb_per_s.")
    old = old or Link(bandwidth or 0.0, 0.0)
    new: Any = Link(bandwidth or old.gb_per_s, old.latency_us if latency is None else latency)
    curves = tuple(curve for curve in links.curves if not _uses(curve, name))
    return replace(links, curves=curves, **{name: new})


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


def warnings(network: Network, device: str) -> Iterator[Notice]:
    found = _measured(network, device)
    largest = min((curve.bytes[-1] for curve in found.curves), default=FULL_SPEED_BYTES)
    if largest < FULL_SPEED_BYTES:
        text = (
            f"network.results has a collective that goes only to {largest:,} bytes, where latency "
            "dominates. The forecast of larger ones is too slow."
        )
        yield warning("small_collectives", text, largest_bytes=largest)
    if found.device not in (None, device) and found.gpu is None:
        text = f"network.results was measured on device={found.device}, and not on {device}."
        yield warning("results_of_other_devices", text)


def _fit(curves: Sequence[Curve], intra: Link | None, logged: bool) -> Link | None:
    """The bandwidth of the largest size, and the latency that is left in the smallest."""
    rings = [curve for curve in curves if curve.kind in _RINGS]
    if not rings:
        return None
    # Between nodes, a group with one rank on each shows the port and nothing else.
    curve = min(rings, key=lambda c: (c.ranks > c.nodes > 1, -c.bytes[-1], _RINGS.index(c.kind)))
    ring = curve.kind != "send_recv"
    factor, rounds = bus_factor(curve.kind, curve.ranks), 1 + (curve.kind == "all_reduce")
    if logged and curve.kind == "all_reduce" and curve.nodes == 2:
        # NCCL takes a tree, in which each of two nodes sends the buffer only once.
        factor = 1.0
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
