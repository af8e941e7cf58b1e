"""Works out, from the calls of a script's modules, which batches a step has trained on."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...measure.inputs import BatchCount, count_inputs, first_tensor

UNKNOWN = BatchCount(None, None, None)


class StepBatches:
    """Of one step. `loads` and `backwards` count its calls of a loader and of backward."""

    def __init__(self) -> None:
        self.loads = self.backwards = 0
        # For each module, its calls in eval mode and those in training mode.
        self.calls: dict[nn.Module, tuple[list[BatchCount], list[BatchCount]]] = {}
        self._last: Any = lambda: None

    def add(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        """An outermost call, with gradients, of a module that has weights."""
        first = first_tensor(args, kwargs)
        # A loaded batch that passes again, as under SAM or L-BFGS, is still one batch.
        if self.loads and module in self.calls and first is not None and first is self._last():
            return
        self._last = self._last if first is None else weakref.ref(first)
        in_eval, in_training = self.calls.setdefault(module, ([], []))
        (in_training if module.training else in_eval).append(count_inputs(module, args, kwargs))

    def evaluations(self) -> int:
        """The calls in eval mode of modules that the step also calls in training mode."""
        return sum(len(in_eval) for in_eval, in_training in self.calls.values() if in_training)

    def counts(self) -> list[BatchCount]:
        """Those of the first of the modules that were called least often.

        A GAN's discriminator sees a batch three times, and its generator once. Calls that outnumber
        both backwards and loads may be views or time steps of one batch, or several batches.
        """
        trained = (in_training or in_eval for in_eval, in_training in self.calls.values())
        own = min(trained, key=len, default=[])
        if len(own) > max(1, self.loads, self.backwards):
            return [UNKNOWN._replace(size=count.size) for count in own]
        return own
