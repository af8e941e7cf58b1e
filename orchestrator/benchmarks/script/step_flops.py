"""Counts the FLOPs of some untimed steps of a script, without its loading and its optimizers."""

from contextlib import ExitStack

from ... import torch_internals
from ...measure.flops import FlopCounter
from .merge import CountedStep


class StepCounter:
    """Of one step. It stays on between forward and backward, where a head or a loss may run."""

    def __init__(self) -> None:
        self._counters = {grad: FlopCounter() for grad in (True, False)}
        self._stack, self._lasts = ExitStack(), False

    def start(self, with_gradients: bool = True, may_recompute: bool = False) -> None:
        self.stop()
        # A mode of the script's own would be left before ours.
        self._lasts = with_gradients and not torch_internals.has_dispatch_mode()
        counter = self._counters[with_gradients]
        counter.in_backward = may_recompute
        self._stack.enter_context(counter)

    def after_pass(self) -> None:
        self._counters[True].in_backward = False
        if not self._lasts:
            self.stop()

    def stop(self) -> None:
        self._stack.close()

    def result(self, size: int | None, inferences: int) -> CountedStep:
        self.stop()
        training, other = self._counters[True], self._counters[False]
        return CountedStep(
            flops=training.forward + training.backward,
            inference_flops=other.forward // max(1, inferences),
            size=size,
            dtype=training.matmul_dtype,
            unknown=sorted(training.unknown | other.unknown),
        )
