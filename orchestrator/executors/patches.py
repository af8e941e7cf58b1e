"""Finds the functions and classes that other people's code replaces, to put them back."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Patch:
    owner: Any
    name: str
    old: Any
    new: Any


def put(owner: Any, name: str, new: Any) -> Patch:
    patch = Patch(owner, name, getattr(owner, name), new)
    setattr(owner, name, new)
    return patch


def patches_by(action: Callable[[], object], model: nn.Module) -> list[Patch]:
    """Runs `action`, and looks at every imported module and the classes of `model`."""
    owners: list[Any] = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    owners += {kind for part in model.modules() for kind in type(part).__mro__} | {Tensor}
    before = [(owner, dict(vars(owner))) for owner in owners]
    action()
    return [
        Patch(owner, name, old, new)
        for owner, values in before
        for name, old in values.items()
        if (new := vars(owner).get(name, old)) is not old and callable(old) and not _torchs(new)
    ]


def _torchs(function: Any) -> bool:
    """torch's compiler patches torch once and for all when it is first used."""
    return "/torch/_" in getattr(getattr(function, "__code__", None), "co_filename", "")


@contextmanager
def undone_afterwards(patches: Sequence[Patch]) -> Iterator[None]:
    yield
    for patch in reversed(patches):
        setattr(patch.owner, patch.name, patch.old)
