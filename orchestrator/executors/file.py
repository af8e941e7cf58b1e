"""An executor from the user's own file."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..parallel.strategies import StrategySpec
from ..results.case import Case
from ..settings.training import TrainingConfig
from ..settings.user_code import check_defined
from ..workloads.base import REQUIRED, WorkloadError, setting
from ..workloads.userfiles import load_function, locate
from .base import Capturable, Hooks

if TYPE_CHECKING:
    from .patches import Patch


@dataclass(frozen=True, kw_only=True)
class FileExecutor(Capturable):
    path: str = setting(
        REQUIRED, "FILE.py:FUNCTION, which takes the module and changes it or returns a new one."
    )

    @property
    def worker_key(self) -> str:
        return self.path

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        check_defined(self.path)
        if strategy.layout_so_far(config.world_size).pipeline > 1:
            yield "executor=file cannot wrap a stage of a pipeline."
        yield from super().conflicts(config, strategy)

    def hooks(self, case: Case) -> Hooks:
        """What it patches is put back after the case, or eager would be patched in the check."""
        from torch import nn

        from .patches import patches_by, undone_afterwards

        path = self.path
        patches: list[Patch] = []

        def apply(module: nn.Module) -> nn.Module:
            at_import, made = _at_import(str(locate(path)[0])), list[object]()
            at_import += patches_by(lambda: load_function(path), module)
            for patch in at_import:
                setattr(patch.owner, patch.name, patch.new)
            function = load_function(path)
            patches.extend(at_import + patches_by(lambda: made.append(function(module)), module))
            if made[0] is not None and not isinstance(made[0], nn.Module):
                got = type(made[0]).__name__
                raise WorkloadError(f"{path} must return a module or None, but it returned a {got}")
            return module if made[0] is None else made[0]

        return Hooks(model=apply, context=lambda: undone_afterwards(patches), uses_dynamo=None)


@functools.cache
def _at_import(file: str) -> list[Patch]:
    """Kept for later cases, since a file is imported only once."""
    return []
