"""Pipeline parallelism: runs this rank's stages of a model on torch's schedules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..workloads.base import Batch

SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


def keep_stages(module: nn.Module, stages: Sequence[nn.Module]) -> dict[str, str]:
    """Empties the layers of other ranks. Returns the first names of tied weights that remain."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    kept = {own for stage in stages for own in stage.modules()}
    for layer in set(module.modules()) - kept:
        for name, _ in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, None)
    return {name: first_names[id(parameter)] for name, parameter in module.named_parameters()}


class Pipeline:
    """`between` is like what one stage hands the next. `tied` is a weight that both ends have."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        mesh: DeviceMesh,
        schedule: str,
        batches: Sequence[Batch],
        between: Tensor,
        tied: nn.Parameter | None,
    ) -> None:
        self._mesh, self._tied = mesh, tied
        rank, ranks = mesh.get_local_rank(), mesh.size()
        self._first, self._last, count = rank == 0, rank == ranks - 1, ranks * len(modules)
        self.counted_elsewhere = None if self._first else tied
        self.take(batches)
        loss = torch.empty((), device="meta", requires_grad=True)
        self._stages = [
            pipelining.PipelineStage(
                module,
                number,
                count,
                self._tokens.device,
                input_args=(between if number else batches[0].args[0].to("meta"),),
                output_args=(loss if number == count - 1 else between,),
                group=mesh.get_group(),
            )
            for number, module in zip(range(rank, count, ranks), modules, strict=True)
        ]
        share: Callable[..., Tensor] = lambda loss, _: loss / len(batches)  # noqa: E731
        own = self._stages[0] if schedule in ("1f1b", "gpipe") else self._stages
        self._schedule = SCHEDULES[schedule](own, len(batches), share, scale_grads=False)

    def take(self, batches: Sequence[Batch]) -> None:
        self._tokens, self._targets = map(torch.cat, zip(*(b.args for b in batches), strict=True))

    def announce_to(self, announce: Callable[[Any], None]) -> None:
        """Has each pass of a micro-batch through a stage say when it begins and ends."""

        def announced(part: str, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            announce(part if kwargs.get("full_backward", True) else "input_backward")
            result = inner(*args, **kwargs)
            announce("other")
            return result

        parts = {"forward": "forward", "backward": "backward", "backward_weight": "backward"}
        for stage in self._stages:
            for method, part in parts.items():
                name = f"{method}_one_chunk"
                setattr(stage, name, partial(announced, part, getattr(stage, name)))

    def run(self) -> Tensor | None:
        """Forward and backward of all micro-batches. The last stage returns their mean loss."""
        shares: list[Tensor] = []
        self._schedule.step(
            *([self._tokens] if self._first else []),
            targets=self._targets,
            target=self._targets if self._last else None,
            losses=shares if self._last else None,
            return_outputs=False,
        )
        if self._tied is not None:
            self._add_other_end(self._tied)
        return torch.stack(shares).sum().detach() if self._last else None

    def _add_other_end(self, weight: nn.Parameter) -> None:
        assert weight.grad is not None
        with torch.no_grad():
            own = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
            other, peer = torch.empty_like(own), self._mesh.size() - 1 if self._first else 0
            exchange = [
                dist.P2POp(operation, tensor, group=self._mesh.get_group(), group_peer=peer)
                for operation, tensor in ((dist.isend, own), (dist.irecv, other))
            ]
            for work in dist.batch_isend_irecv(exchange):
                work.wait()
            own.add_(other)
