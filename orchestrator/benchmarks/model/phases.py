"""The phases. Each says what one step is, and which part of it is timed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import Tensor
from torch.profiler import record_function

from ...measure.loop import Step
from ...parallel import precision
from ...parallel.mesh import World
from ...parallel.strategies import strategy_of
from ...results.case import Case
from ...settings.training import ACCUMULATING_PHASES
from ...workloads.base import Batch, WorkloadError
from .generate import Generation
from .optimizers import make_optimizer
from .parallelise import Parallel

# "gradients" is the moment at which they are complete and reduced. A zero-bubble schedule has an
# "input_backward", and later a "backward" for the weights.
StepPart = Literal["forward", "input_backward", "backward", "gradients", "optimizer", "other"]


class Passes:
    """The parts from which the phases are put together."""

    def __init__(
        self, parallel: Parallel, case: Case, backward: Callable[[Tensor], None] = Tensor.backward
    ) -> None:
        self.parallel, self.batches, self.case = parallel, parallel.batches, case
        self.scaler = precision.loss_scaler(case)
        self._backward, self._strategy = backward, strategy_of(case)
        self.to_loss = parallel.to_loss
        self.optimizer: torch.optim.Optimizer | None = None
        self.generation: Generation | None = None
        self.inputs_with_gradients = _inputs_with_gradients(self.batches)
        self._leaves = [*parallel.module.parameters(), *self.inputs_with_gradients]
        self._first = True
        # Each is told whenever another part of a step begins.
        self.observers: list[Callable[[StepPart], None]] = []
        if parallel.pipeline is not None:
            parallel.pipeline.announce_to(self.announce)

    def announce(self, part: StepPart) -> None:
        for observer in self.observers:
            observer(part)

    def forward(self, batch: Batch) -> Tensor | None:
        if self.parallel.hooks.before_call is not None:
            self.parallel.hooks.before_call()
        self.announce("forward")
        with precision.autocast(self.case):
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
            return self.parallel.pipeline.run()
        if len(self.batches) == 1:
            return self.backward(self.forward(self.batches[0]))
        always, self._first = self._strategy.reduces_micro_batches(self._first), False
        shares = []
        for number, batch in enumerate(self.batches, start=1):
            with self.parallel.gradient_sync(always or number == len(self.batches)):
                shares.append(self.backward(self.forward(batch)))
        return sum(shares[1:], shares[0])

    def clear_gradients(self) -> None:
        # A gradient that is a CUDA graph's output would not survive the next micro-batch.
        keep = self.parallel.hooks.reuses_outputs and len(self.batches) > 1
        for leaf in self._leaves:
            if not keep or not leaf.requires_grad:
                leaf.grad = None
            elif leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
            else:
                leaf.grad.zero_()

    @contextmanager
    def warmed_up(self) -> Iterator[None]:
        """For a CUDA graph's capture: after what a strategy does only at first, and unobserved."""
        observers, self.observers = self.observers, []
        if self.case.phase in ACCUMULATING_PHASES:
            for _ in range(self._strategy.passes_before_capture):
                self.clear_gradients()
                self.accumulate()
            self.clear_gradients()
        yield
        self.observers = observers

    @contextmanager
    def named_parts(self) -> Iterator[None]:
        """Names forward, backward and optimizer in a profile."""
        with ExitStack() as current:

            def enter(part: StepPart) -> None:
                current.close()
                if part not in ("gradients", "other"):
                    current.enter_context(record_function(part))

            self.observers.append(enter)
            yield
            self.observers.remove(enter)


def make_step(passes: Passes, world: World) -> Step:
    case = passes.case

    def forward() -> Tensor | None:
        with torch.set_grad_enabled(case.phase != "inference"):
            loss = passes.forward(passes.batches[0])
        return None if loss is None else loss.detach()

    def generate() -> Step:
        passes.generation = Generation(
            passes.parallel, case, world, lambda own: passes.to_loss(own)
        )
        return passes.generation.step

    steps: dict[str, Callable[[], Step]] = {
        "inference": lambda: Step(forward),
        "forward": lambda: Step(forward, passes.parallel.reshard),
        "backward": lambda: _backward(passes, world),
        "forward_backward": lambda: Step(passes.accumulate, passes.clear_gradients),
        "train": lambda: _train(passes),
        "generate": generate,
    }
    return steps[case.phase]()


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
    scaler, clip = passes.scaler, passes.case.grad_clip
    optimizer = passes.optimizer = make_optimizer(passes.parallel, passes.case)
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    passes.clear_gradients()

    def run() -> Tensor | None:
        loss = passes.accumulate()
        passes.announce("optimizer")
        if clip is not None:
            scaler.unscale_(optimizer)
            passes.parallel.clip(parameters, clip, optimizer)
        scaler.step(optimizer)
        scaler.update()
        passes.parallel.after_update()
        passes.clear_gradients()
        passes.announce("other")
        return loss

    return Step(run)


def _inputs_with_gradients(batches: list[Batch]) -> list[Tensor]:
    values = [value for batch in batches for value in (*batch.args, *batch.kwargs.values())]
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]
