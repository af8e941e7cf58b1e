"""The five phases. Each says what one step is, and which part of it is timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..records.case import Case
from ..workloads.base import Batch, WorkloadError
from . import numerics
from .optimizers import make_optimizer
from .parallel import Parallel
from .world import World

# "gradients" is the moment at which they are complete and reduced.
Part = Literal["forward", "backward", "gradients", "optimizer", "other"]


@dataclass(frozen=True)
class Step:
    """`run` is timed and returns this rank's loss. `prepare`, if any, comes untimed before it."""

    run: Callable[[], Tensor | None]
    prepare: Callable[[], None] | None = None


class Passes:
    """The parts from which the phases are put together."""

    def __init__(
        self,
        parallel: Parallel,
        case: Case,
        backward: Callable[[Tensor], None] = Tensor.backward,
    ) -> None:
        self.parallel, self.batches, self.case = parallel, parallel.batches, case
        self.scaler = numerics.loss_scaler(case)
        self._backward = backward
        self.to_loss = parallel.to_loss
        self.optimizer: torch.optim.Optimizer | None = None
        self.inputs_with_gradients = _inputs_with_gradients(self.batches)
        self._leaves = [*parallel.module.parameters(), *self.inputs_with_gradients]
        self._first = True
        # Each is told whenever another part of a step begins.
        self.observers: list[Callable[[Part], None]] = []
        if parallel.pipeline is not None:
            parallel.pipeline.announce_to(self.announce)

    def announce(self, part: Part) -> None:
        for observer in self.observers:
            observer(part)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        observers, self.observers = self.observers, []
        yield
        self.observers = observers

    def forward(self, batch: Batch) -> Tensor | None:
        if self.parallel.executor.before_call is not None:
            self.parallel.executor.before_call()
        self.announce("forward")
        with numerics.autocast(self.case), self.parallel.scope():
            loss = self.to_loss(self.parallel.module(*batch.args, **batch.kwargs))
        self.announce("other")
        return loss

    def backward(self, loss: Tensor | None) -> Tensor:
        """Backward from one micro-batch's share of the step's loss, which it returns."""
        if loss is None or not loss.requires_grad:
            raise WorkloadError(
                f"phase={self.case.phase} needs gradients, and the model's output has no floating "
                "tensor that depends on a parameter. Return the loss, or use phase=inference."
            )
        if len(self.batches) > 1:
            loss = loss / len(self.batches)
        self.announce("backward")
        with self.parallel.scope():
            self._backward(self.scaler.scale(loss))
        self.announce("other")
        return loss.detach()

    def accumulate(self) -> Tensor | None:
        """Forward and backward of every micro-batch. Returns their mean loss, if it has one."""
        loss = self._accumulate()
        self.complete_gradients()
        return loss

    def complete_gradients(self) -> None:
        self.parallel.after_backward()
        self.announce("gradients")

    def _accumulate(self) -> Tensor | None:
        if self.parallel.pipeline is not None:
            with self.parallel.scope():
                return self.parallel.pipeline.run()
        if len(self.batches) == 1:
            return self.backward(self.forward(self.batches[0]))
        options = self.case.strategy_args
        # DDP learns a static graph from the first backward, and fails if that one does not reduce.
        always = options.get("sync_each_micro_batch") or (
            self._first and options.get("static_graph")
        )
        self._first = False
        shares = []
        for number, batch in enumerate(self.batches, start=1):
            with self.parallel.gradient_sync(bool(always) or number == len(self.batches)):
                shares.append(self.backward(self.forward(batch)))
        return sum(shares[1:], shares[0])

    def clear_gradients(self) -> None:
        # A gradient that is a CUDA graph's output would not survive the next micro-batch.
        keep = self.parallel.executor.reuses_outputs and len(self.batches) > 1
        for leaf in self._leaves:
            if not keep or not leaf.requires_grad:
                leaf.grad = None
            elif leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
            else:
                leaf.grad.zero_()


def make_step(passes: Passes, world: World) -> Step:
    case, batch = passes.case, passes.batches[0]

    def forward() -> Tensor | None:
        with torch.set_grad_enabled(case.phase != "inference"):
            loss = passes.forward(batch)
        return None if loss is None else loss.detach()

    if case.phase == "inference":
        return Step(forward)
    if case.phase == "forward":
        return Step(forward, passes.parallel.reshard)
    if case.phase == "backward":
        return _backward(passes, world)
    if case.phase == "forward_backward":
        return Step(passes.accumulate, passes.clear_gradients)
    return _train(passes)


def _backward(passes: Passes, world: World) -> Step:
    pending: list[Tensor | None] = []

    def prepare() -> None:
        passes.clear_gradients()
        pending.append(passes.forward(passes.batches[0]))
        # Otherwise a rank with a slow forward would lengthen the backward of the others.
        world.align()

    def run() -> Tensor:
        loss = passes.backward(pending.pop())
        passes.complete_gradients()
        return loss

    return Step(run, prepare)


def _train(passes: Passes) -> Step:
    module, scaler, clip = passes.parallel.module, passes.scaler, passes.case.grad_clip
    optimizer = passes.optimizer = make_optimizer(
        module, passes.case, passes.parallel.executor.optimizer
    )
    parameters = optimizer.param_groups[0]["params"]
    passes.clear_gradients()

    def run() -> Tensor | None:
        loss = passes.accumulate()
        passes.announce("optimizer")
        if clip is not None:
            scaler.unscale_(optimizer)
            passes.parallel.clip(parameters, clip)
        scaler.step(optimizer)
        scaler.update()
        passes.clear_gradients()
        passes.announce("other")
        return loss

    return Step(run)


def _inputs_with_gradients(batches: tuple[Batch, ...]) -> list[Tensor]:
    values = [value for batch in batches for value in (*batch.args, *batch.kwargs.values())]
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]
