"""Makes the optimizer that a case names."""

from collections.abc import Callable

import torch
from torch import nn

from ..records.case import Case
from ..workloads.base import WorkloadError
from ..workloads.ops.optimizers import implementation, optimizer_class


def make_optimizer(
    module: nn.Module, case: Case, kind: Callable[..., torch.optim.Optimizer] | None = None
) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise WorkloadError("The model has no trainable parameters. Use phase=inference.")
    choice = implementation(str(case.optimizer_impl))
    if case.captures_step and case.optimizer != "sgd":
        choice = {**choice, "capturable": True}
    return (kind or optimizer_class(str(case.optimizer)))(parameters, lr=case.lr, **choice)
