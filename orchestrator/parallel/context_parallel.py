"""Context parallelism: each rank has a part of every sequence, and ring attention joins them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .. import torch_internals
from ..workloads.base import Batch


def own_positions(seq_len: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    """An early piece and a late one, so that a causal mask leaves all ranks the same work."""
    positions = torch.arange(seq_len, device=device)
    if ranks == 1:
        return positions
    pieces = positions.view(2 * ranks, -1)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def own_share(batch: Batch, positions: Tensor) -> Batch:
    return Batch(tuple(tensor[:, positions] for tensor in batch.args))


def attend_across(attentions: list[Any], mesh: DeviceMesh) -> None:
    torch_internals.enable_ring_attention()
    for attention in attentions:
        attention.attend = _across(attention.attend, mesh)


def _across(attend: Callable[..., Any], mesh: DeviceMesh) -> Callable[..., Tensor]:
    def across(*tensors: Tensor) -> Tensor:
        whole = (DTensor.from_local(own, mesh, [Shard(2)], run_check=False) for own in tensors)
        return attend(*whole).to_local()

    return across
