"""The project's own kernels in one model. Its weights and their names stay as they are."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ...plan.execschema import Compile, Triton
from ...records.case import Case
from ...workloads.base import Model, WorkloadError
from ...workloads.kernels.adamw import AdamW
from ...workloads.kernels.launching import LAUNCHED
from . import fusedhf
from .base import Executor
from .compiled import compiled
from .fused import Fuser
from .patches import Patch, undone_afterwards

# A patched place may never be reached, so a kind counts only if one of its kernels was launched.
WITNESSES = {
    "norm": {"norm_forward_kernel"},
    "activation": {"activation_forward_kernel"},
    "rope": {"rope_kernel", "attention_turn_kernel"},
    "loss": {"entropy_and_gradient_kernel"},
    "linear": {"joined_linear", "column_sums_kernel"},
    "attention": {"attention_forward_kernel"},
    "optimizer": {"adamw_kernel"},
    "copies": {"adamw_kernel"},
}


def patched(options: Triton, case: Case) -> Executor:
    base = compiled(Compile()) if options.compile else Executor()
    kernels, replaced = options.kernels or (), Counter[str]()
    undo, optimizers = list[Patch](), list[AdamW]()
    before, fuser = LAUNCHED.copy(), Fuser(kernels, case)

    def rewrite(model: Model) -> None:
        replaced.update(fuser.apply(model.module))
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
        if "copies" in kernels:
            parts = [weights.make_copy() for weights in fuser.weights]
            optimizers[-1].copies = {weight: p[weight] for p in parts for weight in p}
            replaced["copies"] = len(optimizers[-1].copies)
        return optimizers[-1]

    def stats() -> dict[str, int]:
        places = replaced + Counter(optimizer=sum(each.taken for each in optimizers))
        launched = set(LAUNCHED - before)
        return {kind: count for kind, count in places.items() if WITNESSES[kind] & launched}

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
