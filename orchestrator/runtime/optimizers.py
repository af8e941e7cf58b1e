"""Makes the optimizer that a case names."""

import torch
from torch import nn

from ..records.case import Case
from ..workloads.base import WorkloadError


def make_optimizer(module: nn.Module, case: Case) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise WorkloadError("The model has no trainable parameters. Use phase=inference.")
    name = next(name for name in torch.optim.__all__ if name.lower() == case.optimizer)
    impl = case.optimizer_impl
    choice = {"fused": True} if impl == "fused" else {"foreach": impl == "foreach"}
    return getattr(torch.optim, name)(parameters, lr=case.lr, **choice)
