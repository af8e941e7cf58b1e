"""Expands a collective benchmark into a case for each size."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from ..errors import RequestError, Unfit
from ..records.case import ITEM_BYTES, Case
from ..workloads.collectives.specs import DEVICE_TESTS
from .collschema import CollectiveConfig
from .rules import given
from .seating import Allocation

MAX_BYTES = 2**40
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:([kmg])(i?b)?|b)?", re.IGNORECASE)
# For each kind of test, on a GPU and on the CPU. A matrix of 128 MiB in bfloat16 is 8192 wide.
_DEFAULT_BYTES = {"matmul": ([2**27], [2**22]), "copy": ([2**30], [2**26])}
_LADDERS = ([4**n for n in range(5, 16)], [4**n for n in range(5, 13)])


@dataclass(frozen=True)
class CollectivePlan:
    config: CollectiveConfig
    cases: tuple[Case, ...]
    shared_device: bool = False


def as_bytes(text: str) -> int:
    """K, M and G are binary, as in nccl-tests, and so are KiB, MiB and GiB. KB is 1000."""
    match = _SIZE.fullmatch(text.strip())
    if match is not None:
        base = 1000 if (match[3] or "").lower() == "b" else 1024
        amount = float(match[1]) * base ** " kmg".index((match[2] or " ").lower())
        if 1 <= amount <= MAX_BYTES:
            return round(amount)
    raise RequestError(f"sizes has {text}, which is no size from 1 byte to 1024GiB. Write 64MiB.")


def plan_collective(
    config: CollectiveConfig, allocation: Allocation | None = None
) -> CollectivePlan:
    """Without an allocation, all that can be refused anywhere is, and `auto` stays."""
    for name in ("sizes", "dtypes"):
        if getattr(config, name) == ():
            raise RequestError(f"{name} is an empty list.")
    spec, sizes = config.collective, [as_bytes(text) for text in config.sizes or ()]
    alone = spec.kind in DEVICE_TESTS
    if alone and spec.span != "world":
        raise Unfit(f"collective.span means nothing to {spec.name}, in which no rank talks.")
    if not alone and config.world_size == 1:
        raise Unfit("A collective needs two ranks or more, not world_size=1.")
    template, ranks, shared = blank_case(config), 1, False
    if allocation is not None:
        config = _with_hardware(config, allocation)
        template, shared = _seated(config, allocation)
        ranks = template.workload_args["ranks"]
    cpu = config.device == "cpu"
    old = allocation is not None and any(g.capability < (8, 0) for g in allocation.machine.gpus)
    dtypes = config.dtypes or ("float32" if cpu else "float16" if old else "bfloat16",)
    cases = (
        replace(template, dtype=dtype, shape=(_elements(spec.kind, size, dtype, ranks),))
        for dtype in dtypes
        for size in sizes or _DEFAULT_BYTES.get(spec.kind, _LADDERS)[cpu]
    )
    return CollectivePlan(config, tuple({case.id: case for case in cases}.values()), shared)


def blank_case(config: CollectiveConfig) -> Case:
    """What the cases of `config` have in common, as far as it says."""
    spec = config.collective
    return Case(
        workload=spec.name or spec.kind,
        workload_args={"family": spec.family, "kind": spec.kind, "span": spec.span},
        strategy="single",
        executor="eager",
        phase="forward",
        device=config.device,
        world_size=given(config.world_size) or 1,
        precision="fp32",
        dtype="auto",
        shape=None,
        warmup=5 if config.warmup == "auto" else config.warmup,
        steps=given(config.steps) or 20,
        seed=config.seed,
        env=config.env,
    )


def sketch(config: CollectiveConfig, allocation: Allocation) -> Case:
    """The case of a config that cannot run, for the record that says so."""
    return blank_case(_with_hardware(config, allocation))


def _with_hardware(config: CollectiveConfig, allocation: Allocation) -> CollectiveConfig:
    device: Any = allocation.device_for(config.device)
    fewest = 1 if config.collective.kind in DEVICE_TESTS or allocation.one_each else 2
    ranks = given(config.world_size) or max(fewest, allocation.usual_ranks(device))
    return replace(config, device=device, world_size=ranks)


def _seated(config: CollectiveConfig, allocation: Allocation) -> tuple[Case, bool]:
    """The case with the `ranks` and `nodes` of one group, and whether ranks share a GPU."""
    case, span, cuda = blank_case(config), config.collective.span, config.device == "cuda"
    seats = allocation.seats(cuda, case.world_size)
    allocation.refuse_crowding(config.device, case.world_size, config.oversubscribe)
    counts = list(Counter(seat.node for seat in seats).values())
    if span != "world" and len(set(counts)) > 1:
        raise Unfit(f"collective.span={span} needs the same number of ranks on every node.")
    ranks, nodes = {
        "world": (len(seats), len(counts)),
        "node": (counts[0], 1),
        "across": (len(counts), len(counts)),
    }[span]
    if config.collective.kind in DEVICE_TESTS:
        ranks = nodes = 1
    elif ranks == 1:
        lacking = {"node": "ranks on a node", "across": "nodes"}.get(span, "ranks")
        raise Unfit(f"collective.span={span} needs two {lacking} or more, and this run has one.")
    arguments = {**case.workload_args, "ranks": ranks, "nodes": nodes}
    return replace(case, workload_args=arguments), seats[0].shared_device


def _elements(kind: str, size_bytes: int, dtype: str, ranks: int) -> int:
    """Rounded down to what the ranks can divide, or to a square."""
    elements = max(1, size_bytes // ITEM_BYTES[dtype])
    if kind == "matmul":
        return math.isqrt(elements) ** 2
    parts = ranks if kind in ("all_gather", "reduce_scatter", "all_to_all") else 1
    return max(1, elements // parts) * parts
