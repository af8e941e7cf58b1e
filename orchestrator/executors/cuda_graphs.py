"""A whole step as one CUDA graph: executor=cudagraphs, or executor.cudagraphs on top of another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from .eager import Eager

if TYPE_CHECKING:
    from torch import Tensor

    from ..measure.loop import Step


@dataclass(frozen=True, kw_only=True)
class CudaGraphs(Eager):
    gpu_only = True

    @property
    def captures_step(self) -> bool:
        return True


@contextmanager
def capture_stream() -> Iterator[None]:
    """The default stream cannot be captured, and autograd stays with the stream of its set-up."""
    import torch

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def captured(step: Step, warmed_up: Callable[[], AbstractContextManager[None]]) -> Step:
    """The first step runs as usual. It is then captured inside `warmed_up`, and later replayed."""
    import torch

    graph = torch.cuda.CUDAGraph()
    losses: list[Tensor | None] = []

    def prepare() -> None:
        # A replay writes its gradients anew, into the tensors that it was captured with.
        if not losses and step.prepare is not None:
            step.prepare()

    def run() -> Tensor | None:
        if losses:
            graph.replay()
            return losses[0]
        loss = step.run()
        loss = None if loss is None else loss.clone()
        with warmed_up():
            prepare()
            # NCCL's watchdog queries events meanwhile, from a thread of its own.
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                losses.append(step.run())
        return loss

    return replace(step, run=run, prepare=prepare if step.prepare else None)
