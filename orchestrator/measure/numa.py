"""Binds a rank to the CPUs of its GPU's NUMA node, and tells where a process runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..settings.env import NUMA_BINDING

NODES, PCI_DEVICES = Path("/sys/devices/system/node"), Path("/sys/bus/pci/devices")
# For a rank's main thread, its backward thread and NCCL's.
ENOUGH_CPUS = 4


def bind_near(gpu: int, peers: Sequence[int], usual_threads: int) -> None:
    """`peers` are the local ranks on this process's CPUs. A user's own thread count stays."""
    nodes, allowed = _nodes(), os.sched_getaffinity(0)
    if os.getenv(NUMA_BINDING) == "0" or len(nodes) < 2 or (node := _node_of(gpu)) is None:
        return
    sharing = sum(_node_of(rank % torch.cuda.device_count()) == node for rank in peers)
    each = len(allowed & nodes.get(node, set())) // sharing
    # A job that shares its machine may have most of its CPUs on another node.
    if each < max(1, min(ENOUGH_CPUS, len(allowed) // len(peers))):
        return
    from ..torch_internals import bind_to_numa_node

    bind_to_numa_node(gpu)
    if os.getenv("OMP_NUM_THREADS") == str(usual_threads):
        torch.set_num_threads(min(torch.get_num_threads(), each))


def own_node() -> int | None:
    """The NUMA node that has all CPUs of this process, on a machine with several."""
    nodes, own = _nodes(), os.sched_getaffinity(0)
    return next((node for node, cpus in nodes.items() if own <= cpus and len(nodes) > 1), None)


def _nodes() -> dict[int, set[int]]:
    """Those with CPUs. A Grace Hopper's GPU memory is a node too."""
    nodes: dict[int, set[int]] = {}
    for cpu in NODES.glob("node[0-9]*/cpu[0-9]*"):
        nodes.setdefault(int(cpu.parent.name[4:]), set()).add(int(cpu.name[3:]))
    return nodes


def _node_of(gpu: int) -> int | None:
    """A virtual machine may not say, and torch would then bind every rank to node 0."""
    own: Any = torch.cuda.get_device_properties(gpu)
    address = f"{own.pci_domain_id:04x}:{own.pci_bus_id:02x}:{own.pci_device_id:02x}.0"
    with suppress(OSError):
        if (node := int((PCI_DEVICES / address / "numa_node").read_text())) >= 0:
            return node
    return None
