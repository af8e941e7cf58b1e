"""A whole step as one CUDA graph, on top of any executor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..records.case import Case
from .phases import Passes, Step

# DDP times its first ten passes with events that it waits for, which a capture forbids.
DDP_PASSES = 10


@contextmanager
def own_stream(case: Case) -> Iterator[None]:
    """The default stream cannot be captured, and autograd stays with the stream of its set-up."""
    if not case.captures_step:
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def captured(step: Step, passes: Passes) -> Step:
    """The first step runs as usual and is then captured, so later ones see the same weights."""
    graph, losses = torch.cuda.CUDAGraph(), list[Tensor | None]()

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
        with passes.unobserved():
            _settle(prepare, passes)
            # NCCL's watchdog asks the device about events meanwhile, from a thread of its own.
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                losses.append(step.run())
        return loss

    return Step(run, prepare if step.prepare else None)


def _settle(prepare: Callable[[], None], passes: Passes) -> None:
    """Runs what a strategy does only at first. No weight changes."""
    if passes.case.phase in ("train", "forward_backward"):
        for _ in range(DDP_PASSES if passes.case.strategy == "ddp" else 1):
            passes.clear_gradients()
            passes.accumulate()
        passes.clear_gradients()
    prepare()
