"""Pipeline parallelism: runs this rank's stages of a model on torch's schedules."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import torch_internals
from ..workloads.base import Batch

SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


_PLAIN = ("1f1b", "gpipe")
_PARTS = {"F": "forward", "I": "input_backward", "W": "backward", "B": "backward"}
# Its part, and which of the rank's stages it goes through.
Pass = tuple[str, int]


def receive_leads(schedule: str, ranks: int, chunks: int, micro_batches: int) -> list[list[int]]:
    """For each pass of each rank, how many passes earlier the rank asks for its input."""
    if schedule in _PLAIN:
        return [[0] * 2 * micro_batches] * ranks
    found = []
    for actions in _actions(schedule, ranks, chunks, micro_batches):
        asked, leads = dict[tuple[str, int, int], int](), list[int]()
        for kind, stage, number in actions:
            if kind in _PARTS:
                wanted = {"F": "RECV_F", "W": ""}.get(kind, "RECV_B")
                leads.append(len(leads) - asked.get((wanted, stage, number), len(leads)))
            asked[kind, stage, number] = len(leads)
        found.append(leads)
    return found


@cache
def _actions(schedule: str, *sizes: int) -> list[list[tuple[str, int, int]]]:
    return torch_internals.schedule_actions(SCHEDULES[schedule], *sizes)


def pass_orders(schedule: str, ranks: int, chunks: int, micro_batches: int) -> list[list[Pass]]:
    """For each rank."""
    if schedule not in _PLAIN:
        return [
            [(_PARTS[kind], stage // ranks) for kind, stage, _ in own if kind in _PARTS]
            for own in _actions(schedule, ranks, chunks, micro_batches)
        ]
    forward, backward = [("forward", 0)], [("backward", 0)]
    ahead = (micro_batches if schedule == "gpipe" else ranks - rank for rank in range(ranks))
    return [forward * n + (backward + forward) * (micro_batches - n) + backward * n for n in ahead]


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
        self._mesh, self._tied, self.handed_bytes = mesh, tied, between.nbytes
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
        own = self._stages[0] if schedule in _PLAIN else self._stages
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
