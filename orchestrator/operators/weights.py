"""The weights that a user's variant holds beside its inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def find_weights(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The leaves that `outputs` depend on and that are no inputs, in a module or in a closure."""
    known, weights = set(map(id, inputs)), []
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [before for before, _ in node.next_functions]
        if hasattr(node, "variable") and id(node.variable) not in known:
            weights.append(node.variable)
    return weights


def match_weights(own: Sequence[Tensor], reference: Sequence[Tensor]) -> list[int | None]:
    """For each of `own`, the reference's weight that is the same tensor or has the same values."""
    places = {id(weight): index for index, weight in enumerate(reference)}
    matches = [places.get(id(weight)) for weight in own]
    for position, weight in enumerate(own):
        free = (index for index in range(len(reference)) if index not in matches)
        equal = (i for i in free if torch.equal(weight.to(reference[i]), reference[i]))
        if matches[position] is None:
            matches[position] = next(equal, None)
    return matches


@contextmanager
def preserved(functions: Sequence[Any]) -> Iterator["Snapshot"]:
    """Gives modules back as they were, running statistics included."""
    snapshot = Snapshot([function for function in functions if isinstance(function, nn.Module)])
    try:
        yield snapshot
    finally:
        snapshot.restore()


class Snapshot:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        together = nn.ModuleList(modules)
        self._weights = [(weight, weight.detach().clone()) for weight in together.parameters()]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in together.buffers()]

    def weights_changed(self) -> bool:
        return not all(torch.equal(weight, saved) for weight, saved in self._weights)

    def restore(self) -> None:
        for tensor, saved in (*self._weights, *self._buffers):
            tensor.data.copy_(saved)
