"""Pipeline parallelism: cuts a model into stages, and runs one of them on torch's schedules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor

from ..workloads.base import Batch, Splits

SCHEDULES = {"1f1b": Schedule1F1B, "gpipe": ScheduleGPipe}


class Elsewhere(nn.Module):
    """Holds the place of another stage's block, so that the names of parameters stay."""

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        return x


def keep_stage(module: Any, splits: Splits, stage: int, stages: int) -> dict[str, str]:
    """Removes the other stages' parts. Returns the first names of tied weights that remain."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    count = len(module.blocks)
    for number in range(count):
        if number * stages // count != stage:
            module.blocks[number] = Elsewhere()
    if stage > 0:
        module.embed = lambda x: x
        for name in splits.entry:
            delattr(module, name)
    if stage < stages - 1:
        module.loss = lambda x, targets: x
        for name in splits.exit:
            delattr(module, name)
    return {name: first_names[id(parameter)] for name, parameter in module.named_parameters()}


class Pipeline:
    """`between` is like what one stage hands the next. `tied` is a weight that both ends have."""

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        schedule: str,
        batches: Sequence[Batch],
        between: Tensor,
        tied: nn.Parameter | None,
    ) -> None:
        self._mesh, self._tied = mesh, tied
        number, stages = mesh.get_local_rank(), mesh.size()
        self._first, self._last = number == 0, number == stages - 1
        self.take(batches)
        loss = torch.empty((), device="meta", requires_grad=True)
        self._stage = stage = PipelineStage(
            module,
            number,
            stages,
            self._tokens.device,
            input_args=(batches[0].args[0].to("meta") if self._first else between,),
            output_args=(loss if self._last else between,),
            group=mesh.get_group(),
        )
        share: Callable[..., Tensor] = lambda loss, _: loss / len(batches)  # noqa: E731
        self._schedule = SCHEDULES[schedule](stage, len(batches), share, scale_grads=False)

    def take(self, batches: Sequence[Batch]) -> None:
        self._tokens, self._targets = map(torch.cat, zip(*(b.args for b in batches), strict=True))

    def announce_to(self, announce: Callable[[Any], None]) -> None:
        """Has each micro-batch's forward and backward say when it begins and ends."""

        def announced(part: str, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            announce(part)
            result = inner(*args, **kwargs)
            announce("other")
            return result

        for part in ("forward", "backward"):
            name = f"{part}_one_chunk"
            setattr(self._stage, name, partial(announced, part, getattr(self._stage, name)))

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

    def clip(self, parameters: Sequence[Tensor], limit: float) -> None:
        counted = [p for p in parameters if p is not self._tied or self._first]
        norm = torch.nn.utils.get_total_norm([p.grad for p in counted if p.grad is not None])
        square = (norm.full_tensor() if isinstance(norm, DTensor) else norm).square()
        dist.all_reduce(square, group=self._mesh.get_group())
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, square.sqrt())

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
