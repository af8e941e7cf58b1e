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
        self.calls: dict[nn.Module, list[BatchCount]] = {}
        self._last: Any = lambda: None

    def add(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        """An outermost call, with gradients, of a module that has weights."""
        first = first_tensor(args, kwargs)
        # A loaded batch that passes again, as under SAM or L-BFGS, is still one batch.
        if self.loads and module in self.calls and first is not None and first is self._last():
            return
        self._last = self._last if first is None else weakref.ref(first)
        self.calls.setdefault(module, []).append(count_inputs(module, args, kwargs))

    def counts(self) -> list[BatchCount]:
        """Those of the first of the modules that were called least often.

        A GAN's discriminator sees a batch three times, and its generator once. Calls that outnumber
        both backwards and loads may be views or time steps of one batch, or several batches.
        """
        own = min(self.calls.values(), key=len, default=[])
        if len(own) > max(1, self.loads, self.backwards):
            return [UNKNOWN._replace(size=count.size) for count in own]
        return own
