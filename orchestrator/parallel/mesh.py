"""The ranks of a job: their process groups, and the DeviceMesh of each parallel dimension."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .. import torch_internals
from .intercept import intercepted
from .layout import Layout
from .precision import device_type


@dataclass(frozen=True)
class Meshes:
    """None where the degree is 1. Weights are sharded over context ranks too."""

    data: DeviceMesh | None = None
    tensor: DeviceMesh | None = None
    context: DeviceMesh | None = None
    pipeline: DeviceMesh | None = None
    expert: DeviceMesh | None = None
    # The ranks with the same experts, which shard those as `data` shards the other weights.
    expert_data: DeviceMesh | None = None


def make_meshes(layout: Layout, device_type: str) -> Meshes:
    shards = layout.shard * layout.context
    whole = init_device_mesh(
        device_type,
        (layout.pipeline, layout.replicate, shards, layout.tensor),
        mesh_dim_names=("pipeline", "replicate", "shard", "tensor"),
    )
    context = None
    if layout.context > 1:
        sizes = (layout.pipeline * layout.data, layout.context, layout.tensor)
        names = ("outer", "context", "inner")
        context = init_device_mesh(device_type, sizes, mesh_dim_names=names)["context"]
    sparse, sharding = None, ("replicate", "shard") if layout.replicate > 1 else ("shard",)
    if layout.expert > 1:
        sparse = init_device_mesh(
            device_type,
            (layout.pipeline, layout.replicate, layout.sharers // layout.expert, layout.expert),
            mesh_dim_names=("pipeline", "replicate", "shard", "expert"),
        )
    data = whole[sharding]
    # A mesh's groups do not inherit the world's timeout, and NCCL's default is 10 minutes.
    for group in (
        own for mesh in (whole, context, sparse) if mesh for own in mesh.get_all_groups()
    ):
        if dist.get_backend(group) != "fake":
            group.set_timeout(NO_TIMEOUT)
    return Meshes(
        data=data if data.size() > 1 else None,
        tensor=whole["tensor"] if layout.tensor > 1 else None,
        context=context,
        pipeline=whole["pipeline"] if layout.pipeline > 1 else None,
        expert=sparse and sparse["expert"],
        expert_data=sparse and sparse[sharding],
    )


# The supervisor enforces the limits. A timeout here would blame the rank that waited.
NO_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class World:
    """`control` is a gloo group, which keeps bookkeeping off the group that is measured."""

    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh
    control: dist.ProcessGroup
    _meshes: dict[Layout, Meshes] = field(default_factory=dict)

    def meshes(self, layout: Layout) -> Meshes:
        """Kept for later cases, as each group holds a communicator and its buffers."""
        if layout not in self._meshes:
            self._meshes[layout] = make_meshes(layout, self.device.type)
        return self._meshes[layout]

    def barrier(self) -> None:
        """Returns when every rank's host and device have got here."""
        self.synchronize()
        dist.barrier(self.control)

    def align(self) -> None:
        """Has the devices start their next work together, without draining a GPU's queue."""
        if self.size == 1:
            return
        if self.device.type == "cuda":
            dist.all_reduce(torch.zeros(1, device=self.device))
        else:
            dist.barrier(self.control)

    def connect(self, communicates: bool) -> None:
        """The context and the communicator are made on first use, which is not the model's cost."""
        probe = torch.zeros(1, device=self.device)
        if communicates:
            dist.all_reduce(probe)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def gather(self, value: Any) -> list[Any] | None:
        """Every rank's `value` on rank 0, and None on the others."""
        values = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.control)
        return values

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def leave(self) -> None:
        dist.destroy_process_group()


def file_store(folder: Path) -> dist.Store:
    store = dist.FileStore(str(folder / "store"), int(os.environ["WORLD_SIZE"]))
    store.set_timeout(NO_TIMEOUT)
    return store


def tcp_store(address: str, port: int, prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=NO_TIMEOUT))


def own_device(device: str) -> torch.device:
    """This rank's, for a case's `device`."""
    if device == "cpu":
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(device_type(device), index)


def join(device: torch.device, store: dist.Store, offloaded: bool = False) -> World:
    """Joins the other ranks that torchrun started."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Offloaded gradients are on the CPU when their norm is reduced.
    backend = "cpu:gloo,cuda:nccl" if offloaded else dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NO_TIMEOUT)
    return _world(device, dist.new_group(backend="gloo", timeout=NO_TIMEOUT))


@contextmanager
def emulated_world(rank: int, size: int, device: torch.device) -> Iterator[World]:
    """A world in which this process is `rank`, and the others do not exist."""
    with torch_internals.fake_process_group(rank, size, device), intercepted(mute=True):
        yield _world(device, dist.group.WORLD)


def _world(device: torch.device, control: Any) -> World:
    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("data",))
    return World(dist.get_rank(), dist.get_world_size(), device, mesh, control)
