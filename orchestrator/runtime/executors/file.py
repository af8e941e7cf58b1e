"""An executor from the user's own file."""

import functools

from torch import nn

from ...workloads.base import WorkloadError
from ...workloads.userfiles import load_function, locate
from .base import Executor
from .patches import Patch, patches_by, undone_afterwards


def from_file(path: str) -> Executor:
    """What it patches is put back after the case, or the check would hold it against itself."""
    patches: list[Patch] = []

    def apply(module: nn.Module) -> nn.Module:
        at_import, made = _at_import(str(locate(path)[0])), list[object]()
        at_import += patches_by(lambda: load_function(path), module)
        for patch in at_import:
            setattr(patch.owner, patch.name, patch.new)
        function = load_function(path)
        patches.extend(at_import + patches_by(lambda: made.append(function(module)), module))
        if made[0] is not None and not isinstance(made[0], nn.Module):
            raise WorkloadError(
                f"{path} must return a module or None, but it returned a {type(made[0]).__name__}"
            )
        return module if made[0] is None else made[0]

    return Executor(model=apply, context=lambda: undone_afterwards(patches))


@functools.cache
def _at_import(file: str) -> list[Patch]:
    """Kept for later cases, since a file is imported only once."""
    return []
