"""A cluster's network: what a forecast assumes, and what a preflight expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from ..errors import RequestError
from ..workloads.base import setting


def _as_paths(value: Any, key: str) -> str | tuple[str, ...]:
    if isinstance(value, dict) or value in ([], ""):
        raise RequestError(f"{key} takes a file, a folder or a list of them.")
    return tuple(map(str, value)) if isinstance(value, list | tuple) else str(value)


@dataclass(frozen=True, kw_only=True)
class Network:
    name: str = setting("custom", "The network.")
    results: str | tuple[str, ...] | None = setting(
        None,
        "The results of +suite=preflight or of collectives, or the output of nccl-tests.",
        parse=_as_paths,
        takes="a file, a folder or a list of them",
    )
    ranks_per_node: int | None = setting(None, "null: as in `results`, or else 8.", minimum=1)
    intra_gb_per_s: float | None = setting(None, "Bus bandwidth within a node.", above=0)
    intra_latency_us: float | None = setting(None, "Latency per hop within a node.", minimum=0)
    inter_gb_per_s: float | None = setting(
        None, "What each GPU can send to another node: 50 for a 400 Gb/s port.", above=0
    )
    inter_latency_us: float | None = setting(None, "Latency per hop between nodes.", minimum=0)
    node_gb_per_s: float | None = setting(
        None, "What all the NICs of a node can send together. null: a port for each GPU.", above=0
    )
    nvls_efficiency: float | None = setting(
        None,
        "The share of NVLink at which a switch reduces. null or 0: none.",
        minimum=0,
        maximum=1,
    )
    contention: float | None = setting(
        None, "What compute loses beside a collective. null: 0.15; 0 on CPU.", minimum=0, maximum=1
    )
    jitter: float | None = setting(
        None, "Standard deviation of the GPUs' speeds. null: 0.01; 0 on CPU.", minimum=0, maximum=1
    )
    gpu: str | None = setting(None, "A word in the name of the cluster's GPUs, such as H100.")
    memory_gib: float | None = setting(None, "The memory of one of them.", above=0)

    def node_gb_per_s_at(self, port_gb_per_s: float, base: "Network | None" = None) -> float | None:
        """A typed `node_gb_per_s` holds at any port speed, and a preset's scales with it.

        `base` has the speeds to scale from, if they are no longer the preset's.
        """
        preset = type(self)()
        if self.node_gb_per_s != preset.node_gb_per_s:
            return self.node_gb_per_s
        base = base or preset
        if base.node_gb_per_s is None or base.inter_gb_per_s is None:
            return None
        return base.node_gb_per_s * port_gb_per_s / base.inter_gb_per_s


def _preset(**values: Any) -> type[Network]:
    known = {item.name: item for item in fields(Network)}
    own = [
        (key, known[key].type, field(default=value, metadata=known[key].metadata))
        for key, value in values.items()
    ]
    return make_dataclass("Network", own, bases=(Network,), frozen=True, kw_only=True)


# conf/network has their sources.
_HOPPER = {"intra_gb_per_s": 350.0, "intra_latency_us": 4.0, "nvls_efficiency": 0.85}
_IB400 = {"inter_gb_per_s": 48.0, "inter_latency_us": 25.0, "node_gb_per_s": 325.0}
_H100 = _HOPPER | {"gpu": "H100", "memory_gib": 79.6}
NETWORKS: Mapping[str, type[Network]] = {
    "custom": Network,
    "h100_ib400": _preset(**_H100, **_IB400),
    "h100_efa": _preset(**_H100, inter_gb_per_s=45.0, inter_latency_us=60.0, node_gb_per_s=260.0),
    "h200_ib400": _preset(**_HOPPER, **_IB400, gpu="H200", memory_gib=140.4),
    "b200_ib400": _preset(
        **_IB400,
        intra_gb_per_s=650.0,
        intra_latency_us=6.0,
        nvls_efficiency=0.74,
        gpu="B200",
        memory_gib=179.0,
    ),
    "a100_efa": _preset(
        intra_gb_per_s=215.0,
        intra_latency_us=6.0,
        inter_gb_per_s=11.5,
        inter_latency_us=100.0,
        node_gb_per_s=46.0,
        gpu="A100",
        memory_gib=80.0,
    ),
}
