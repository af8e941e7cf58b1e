"""Marks the parts of a step in which a rank communicates or waits for the others.

Collectives give every rank the same step time. What is left without these parts is the rank's own
work, and that is where a straggler shows.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..launch.beacon import Beacon
from ..records.case import Case
from ..records.layout import Layout
from ..runtime import internals
from .clock import Clock


def has_marked_waits(case: Case) -> bool:
    """Only DDP and FSDP wait at known places. Other ranks wait inside every layer, or by design."""
    if case.strategy == "fsdp1" or case.executor == "thunder" or case.captures_step:
        return False
    # The wall clock of another vendor's device would stop at every mark.
    return (
        case.device != "accelerator"
        and case.processes > 1
        and Layout.of(case).data == case.world_size
    )


class Waits:
    def __init__(self, clock: Clock, beacon: Beacon) -> None:
        self._clock, self._beacon = clock, beacon
        self._marks: list[Any] = []
        self._depth = 0

    def watch(self, module: nn.Module) -> None:
        internals.wrap_blocking_calls(module, self._around)

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, with the wait for the reduced gradients at its end marked."""
        # A node of our own, whose hook runs before any that the strategy put on the output.
        root = loss.view_as(loss)
        root.register_hook(lambda _: internals.after_backward_compute(self._begin))
        self._beacon.tick()
        root.backward()
        self._end()

    def take(self) -> list[Any]:
        """The marks since the last call: start, end, start, end and so on."""
        marks, self._marks = self._marks, []
        return marks

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._begin()
            try:
                return function(*args, **kwargs)
            finally:
                self._end()

        return marked

    def _begin(self) -> None:
        self._beacon.tick()
        self._depth += 1
        if self._depth == 1:
            self._marks.append(self._clock.mark())

    def _end(self) -> None:
        self._beacon.tick()
        self._depth -= 1
        if self._depth == 0:
            self._marks.append(self._clock.mark())
