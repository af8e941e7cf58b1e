"""The project's own kernels in one model. Its weights and their names stay as they are."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ...plan.execschema import Compile, Triton
from ...records.case import Case
from ...workloads.base import Model, WorkloadError
from ...workloads.kernels.adamw import AdamW
from . import fusedhf
from .base import Executor
from .compiled import compiled
from .fused import Fuser
from .patches import Patch, undone_afterwards


def patched(options: Triton, case: Case) -> Executor:
    base = compiled(Compile()) if options.compile else Executor()
    kernels, replaced = options.kernels or (), Counter[str]()
    undo, optimizers = list[Patch](), list[AdamW]()

    def rewrite(model: Model) -> None:
        replaced.update(Fuser(kernels, case).apply(model.module))
        # The loss takes the logits away, which a user's own file may be there to return.
        own = [name for name in kernels if name != "loss" or not case.file]
        replaced.update(fusedhf.apply(model.module, own, undo))
        if not replaced and "optimizer" not in kernels:
            raise WorkloadError(
                f"executor=triton has nothing to replace in this model among: {', '.join(kernels)}"
            )
        if base.rewrite is not None:
            base.rewrite(model)

    def optimizer(*args: Any, **settings: Any) -> torch.optim.Optimizer:
        optimizers.append(AdamW(*args, **settings))
        return optimizers[-1]

    def stats() -> dict[str, int]:
        return dict(replaced + Counter(optimizer=sum(each.taken for each in optimizers)))

    def warnings() -> list[str]:
        idle = "No kernel of executor=triton ran, so these are torch's own figures."
        return base.warnings() + [idle] * (not stats())

    return replace(
        base,
        rewrite=rewrite,
        optimizer=optimizer if "optimizer" in kernels else None,
        context=lambda: undone_afterwards(undo),
        builds_kernels=True,
        stats=stats,
        warnings=warnings,
    )
