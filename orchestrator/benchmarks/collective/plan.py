"""The settings of a collective benchmark, and the case that each size becomes."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...errors import Infeasible, RequestError
from ...launch.placement import Allocation, RankPlacement
from ...results.case import Case
from ...results.plan import CaseGroup, Point
from ...settings.case_options import stored_options
from ...settings.common import BURN_IN, Auto, CommonConfig
from ...settings.network import Network
from ...settings.parser import given, refuse_empty
from ...workloads.base import setting
from ...workloads.collectives.specs import DEVICE_TESTS, CollectiveSpec
from ..base import plain_case

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class CollectiveConfig(CommonConfig):
    collective: CollectiveSpec

    world_size: int | Auto = setting(
        "auto", "Ranks. auto: one for each GPU, and 2 on CPU or on a lone GPU.", minimum=1
    )
    oversubscribe: bool = setting(True, "Allow more ranks than GPUs, or on CPU than cores.")
    sizes: tuple[str, ...] | None = setting(
        None, "Bytes, such as [4096,64MiB]. null: 1 KiB to 1 GiB, on CPU to 16 MiB, in steps of 4x."
    )
    dtypes: tuple[Literal["bfloat16", "float16", "float32"], ...] | None = setting(
        None, "null: bfloat16 on a GPU, float32 on CPU."
    )
    warmup: int | Auto = setting("auto", "Untimed calls after the checked one. auto: 5.", minimum=0)
    steps: int | Auto = setting("auto", "Timed calls. auto: 20.", minimum=1, maximum=500)
    duration_s: float | None = setting(None, BURN_IN, above=0)
    network: Network = field(default_factory=Network)
    gate: bool = setting(False, "End with exit status 1 if a node or a link fails.")


# Their buffer has a part for each rank.
_DIVIDED = ("all_gather", "reduce_scatter", "all_to_all")
MAX_BYTES = 2**40
# Below this, a collective measures latency more than bandwidth.
LATENCY_BYTES = 2**24
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmg])(i?b)?|b)?", re.IGNORECASE)
# For each kind of test, on a GPU and on the CPU. A matrix of 128 MiB in bfloat16 is 8192 wide.
_DEFAULT_BYTES = {"matmul": ([2**27], [2**22]), "copy": ([2**30], [2**26])}
_DEFAULT_BYTES["pairs"] = ([2**28], [2**22])
_LADDERS = ([4**n for n in range(5, 16)], [4**n for n in range(5, 13)])


def as_bytes(text: str) -> int:
    """K, M and G are binary, as in nccl-tests, and so are KiB, MiB and GiB. KB is 1000."""
    match = _SIZE.fullmatch(text.strip())
    if match is not None:
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        amount = float(match[1]) * base ** " kmg".index((match[2] or " ").lower())
        if 1 <= amount <= MAX_BYTES:
            return round(amount)
    raise RequestError(f"sizes has {text}, but takes 1 byte to 1024GiB, such as 64MiB.")


def plan_collective(
    config: CollectiveConfig, allocation: Allocation | None = None
) -> tuple[CollectiveConfig, Point]:
    """Without an allocation it refuses all that it can, and `auto` stays."""
    refuse_empty(config, "sizes", "dtypes")
    spec, sizes = config.collective, [as_bytes(text) for text in config.sizes or ()]
    alone = spec.kind in DEVICE_TESTS
    if alone and spec.span != "world":
        raise Infeasible(f"collective.span does not apply to {spec.name}, which is a device test.")
    if spec.rounds and spec.span != "pairs":
        raise Infeasible("collective.rounds is for collective.span=pairs.")
    if config.duration_s and spec.span == "pairs":
        raise Infeasible("duration_s keeps the same groups busy, so it is not for span=pairs.")
    if config.network.results:
        raise RequestError("A preflight expects a preset's bandwidths or typed ones, not results.")
    if not alone and config.world_size == 1:
        raise Infeasible("A collective needs two ranks or more, not world_size=1.")
    template, ranks, shared, per_node = blank_case(config), 1, False, 1
    if allocation is not None:
        config = on_hardware(config, allocation)
        template, first = _placed(config, allocation)
        shared, per_node = first.shared_device, first.local_ranks
        ranks = template.workload_args["ranks"]
    cpu = config.device == "cpu"
    old = allocation is not None and any(g.capability < (8, 0) for g in allocation.machine.gpus)
    dtypes = config.dtypes or ("float32" if cpu else "float16" if old else "bfloat16",)
    usual = _DEFAULT_BYTES.get(spec.kind if alone else spec.span, _LADDERS)[cpu]
    expected = _expected(config.network, per_node)
    if expected and spec.span == "pairs":
        usual = [max(*usual, LATENCY_BYTES)]
    cases = (
        template.replace(dtype=dtype, shape=(_elements(spec.kind, size, dtype, ranks),))
        for dtype in dtypes
        for size in sizes or (usual[-1:] if config.duration_s else usual)
    )
    groups = tuple({case.id: CaseGroup(case) for case in cases}.values())
    return config, Point(groups=groups, shared_device=shared, expected=expected, gate=config.gate)


def _expected(network: Network, per_node: int) -> dict[str, float]:
    """The ranks of a node all send at once, and so share its NICs."""
    port = network.inter_gb_per_s
    if port and (node := network.node_gb_per_s_at(port)):
        port = min(port, node / per_node)
    speeds = {"intra": network.intra_gb_per_s, "inter": port}
    return {link: speed for link, speed in speeds.items() if speed}


def blank_case(config: CollectiveConfig) -> Case:
    """What the cases of `config` have in common, as far as it says."""
    return plain_case(
        "collective",
        config,
        workload=config.collective.name or config.collective.kind,
        workload_args=stored_options("collective", config.collective),
        world_size=given(config.world_size) or 1,
        warmup=5 if config.warmup == "auto" else config.warmup,
        steps=given(config.steps) or 20,
        duration_s=config.duration_s,
    )


def size_bytes(case: Case) -> int:
    """Of its buffer. A skipped case has none."""
    return aligned_elements(case) * ITEM_BYTES.get(case.dtype, 0)


def on_hardware(config: CollectiveConfig, allocation: Allocation) -> CollectiveConfig:
    device: Any = allocation.device_for(config.device)
    fewest = 1 if config.collective.kind in DEVICE_TESTS or allocation.one_each else 2
    ranks = given(config.world_size) or max(fewest, allocation.usual_ranks(device))
    return replace(config, device=device, world_size=ranks)


def _placed(config: CollectiveConfig, allocation: Allocation) -> tuple[Case, RankPlacement]:
    """The case with the `ranks` and `nodes` of one group, and where its first rank runs."""
    case, span = blank_case(config), config.collective.span
    placements = allocation.place(config.device == "cuda", case.world_size)
    allocation.refuse_oversubscription(config.device, case.world_size, config.oversubscribe)
    counts = list(Counter(placement.node for placement in placements).values())
    if span != "world" and len(set(counts)) > 1:
        raise Infeasible(f"collective.span={span} needs the same number of ranks on every node.")
    ranks, nodes, lacking = {
        "world": (len(placements), len(counts), "ranks"),
        "node": (counts[0], 1, "ranks on a node"),
        "across": (len(counts), len(counts), "nodes"),
        "pairs": (min(2, len(placements)), min(2, len(counts)), "ranks"),
    }[span]
    if config.collective.kind in DEVICE_TESTS:
        ranks = nodes = 1
    elif ranks == 1:
        raise Infeasible(f"collective.span={span} needs two {lacking} or more, and there is one.")
    arguments = {**case.workload_args, "ranks": ranks, "nodes": nodes}
    return case.replace(workload_args=arguments), placements[0]


def _elements(kind: str, size_bytes: int, dtype: str, ranks: int) -> int:
    """Rounded down to what the ranks can divide, or to a square."""
    elements = max(1, size_bytes // ITEM_BYTES[dtype])
    if kind == "matmul":
        return math.isqrt(elements) ** 2
    parts = ranks if kind in _DIVIDED else 1
    return max(1, elements // parts) * parts


def aligned_elements(case: Case) -> int:
    """As in nccl-tests, each rank's part is cut to a multiple of 16 bytes, which NCCL moves faster.

    The case's shape stays as it is, and so does its id.
    """
    elements, own = case.shape[0] if case.shape else 0, case.workload_args
    if own.get("kind") not in _DIVIDED:
        return elements
    unit = own.get("ranks", 1) * 16 // ITEM_BYTES.get(case.dtype, 16)
    return elements // unit * unit or elements
