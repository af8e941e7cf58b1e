"""Expert parallelism: a rank holds some experts, and all-to-alls bring them their tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from .collectives import AllToAll, Group
from .dtensors import compute_locally, distribute


def split_experts(mixtures: Sequence[Any], mesh: DeviceMesh) -> None:
    for mixture in mixtures:
        for layer in mixture.expert_layers():
            distribute(layer, "weight", mesh, Shard(0))
            compute_locally(layer)
        mixture.compute = _dispatching(mixture.compute, Group.of(mesh))


def _dispatching(
    compute: Callable[[Tensor, Tensor], Tensor], group: Group
) -> Callable[..., Tensor]:
    # Its sizes change with every step, and each piece between two graph breaks would recompile.
    @torch.compiler.disable
    def dispatched(rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert, and `counts` says how many each one gets."""
        one_each, leaving = [1] * group.size, counts.view(group.size, -1)
        arriving = group.all_to_all(leaving, one_each, one_each)
        # The host has to wait here: an all-to-all is told its sizes.
        sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
        mine = AllToAll.apply(rows, group, sent, received)
        if (experts := arriving.shape[1]) == 1:
            return AllToAll.apply(compute(mine, arriving.sum(0)), group, received, sent)
        # They arrive sorted by the rank that sent them.
        owners = torch.arange(experts, device=rows.device).repeat(group.size)
        order = owners.repeat_interleave(arriving.flatten(), output_size=len(mine)).argsort(
            stable=True
        )
        outputs = compute(mine[order], arriving.sum(0))
        return AllToAll.apply(outputs[order.argsort()], group, received, sent)

    return dispatched


class ExpertLoad:
    """Has each mixture note how many tokens its experts got in the latest micro-batch."""

    def __init__(
        self, mixtures: Sequence[Any], mesh: DeviceMesh | None, device: torch.device
    ) -> None:
        self._group, self._counts = Group.of(mesh) if mesh else None, list[Tensor]()
        for mixture in mixtures:
            mixture.load = torch.zeros(mixture.experts, dtype=torch.long, device=device)
            self._counts.append(mixture.load)

    def metrics(self, emulated: bool) -> dict[str, Any]:
        """The busiest one's tokens over the mean, as the mean over the layers."""
        if not self._counts:
            return {}
        counts, by_rank = torch.stack(self._counts), None
        if self._group is not None and not emulated:
            counts = self._group.all_reduce(counts)
            by_rank = _busiest(counts.unflatten(1, (self._group.size, -1)).sum(2))
        return {"expert_load": _busiest(counts), "expert_rank_load": by_rank}


def _busiest(counts: Tensor) -> float:
    return (counts.amax(1) / counts.double().mean(1)).mean().item()
