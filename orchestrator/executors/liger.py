"""Liger's kernels in a model. Its weights and their names stay as they are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from ..parallel.strategies import StrategySpec
from ..results.case import Case
from ..settings.parser import refuse_empty
from ..settings.training import TrainingConfig
from ..workloads.base import setting
from .base import Hooks
from .compile import KernelPatcher, fused_kernel_conflicts

LigerKernel = Literal["norm", "activation", "rope", "loss"]


@dataclass(frozen=True, kw_only=True)
class Liger(KernelPatcher):
    kernels: tuple[LigerKernel, ...] = setting(
        get_args(LigerKernel), "What Liger replaces, where the model has it."
    )

    requires = ("liger",)
    gpu_only = True

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        refuse_empty(self, "kernels", prefix="executor.")
        for kernel, why in fused_kernel_conflicts(config, strategy):
            if kernel in self.kernels:
                yield f"Liger's {kernel} {why}. Leave {kernel} out of executor.kernels."
        yield from super().conflicts(config, strategy)

    def hooks(self, case: Case) -> Hooks:
        from .liger_patches import patched

        return patched(self.kernels, self.base_hooks(case))
