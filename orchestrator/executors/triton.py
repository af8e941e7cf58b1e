"""The project's own Triton kernels in a model. Its weights and their names stay as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from ..parallel.strategies import Fsdp, StrategySpec, strategy_of
from ..results.case import Case
from ..results.machine import Machine, asks_for_interpreter
from ..results.warnings import Notice, warning
from ..settings.parser import refuse_empty
from ..settings.training import TrainingConfig
from ..workloads.base import Model, WorkloadError, setting
from ..workloads.models.specs import DecoderSpec, TransformerSpec
from .base import Hooks
from .compile import KernelPatcher, fused_kernel_conflicts

OwnKernel = Literal[
    "norm", "activation", "rope", "loss", "linear", "attention", "optimizer", "copies"
]
NO_TRITON_DEVICE = "needs a GPU, or TRITON_INTERPRET=1 to check its results without timing it."
# A patched place may never be reached, so a kind counts only if one of these was launched.
LAUNCH_NAMES = {
    "norm": {"norm_forward_kernel"},
    "activation": {"activation_forward_kernel"},
    "rope": {"rope_kernel", "normed_rope_kernel", "attention_rope_kernel"},
    "loss": {"entropy_and_gradient_kernel"},
    "linear": {"joined_linear", "column_sums_kernel"},
    "attention": {"attention_forward_kernel"},
    "optimizer": {"adamw_kernel"},
    "copies": {"adamw_kernel"},
    "fp8": {"fp8_cast_kernel"},
}


@dataclass(frozen=True, kw_only=True)
class Triton(KernelPatcher):
    kernels: tuple[OwnKernel, ...] | None = setting(
        None, "What to replace, where the model has it. null: all that the case allows."
    )
    fp8: bool = setting(True, "Under precision=fp8, use the project's FP8 layers, not torchao's.")
    coalesce: bool = setting(
        False, "Under FSDP, gather and reduce each weight in place, without a flat buffer."
    )

    requires = ("triton",)
    shares_workers = True

    @property
    def uses_torch_parallelism(self) -> bool:
        return not self.coalesce

    def resolved(self, config: TrainingConfig, strategy: StrategySpec) -> Self:
        if self.kernels is not None:
            return self
        excluded = dict(_kernel_conflicts(config, strategy))
        return replace(self, kernels=tuple(k for k in get_args(OwnKernel) if k not in excluded))

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        refuse_empty(self, "kernels", prefix="executor.")
        yield from super().conflicts(config, strategy)
        named, excluded = set[str](self.kernels or ()), list(_kernel_conflicts(config, strategy))
        rope = ["rope"] if isinstance(config.model, DecoderSpec) else []
        required = {"copies": ["linear", "optimizer"], "attention": ["linear", *rope]}
        for kernel, needs in required.items():
            absent = [each for each in needs if each not in named]
            if kernel in named and kernel not in dict(excluded) and absent:
                yield f"Add {' and '.join(absent)} to executor.kernels, which {kernel} requires."
        for kernel, why in excluded:
            if kernel in named:
                yield f"Triton's {kernel} {why}. Leave {kernel} out of executor.kernels."
        for why in self._coalescing_conflicts(config, strategy) if self.coalesce else ():
            yield f"executor.coalesce=true {why}."

    def _coalescing_conflicts(
        self, config: TrainingConfig, strategy: StrategySpec
    ) -> Iterator[str]:
        layout = strategy.known_layout(config.world_size)
        alone = layout and layout.size == 1 and strategy.shards_weights(1)
        unsharded = layout and layout.shard * layout.context == 1 and not alone
        if not isinstance(strategy, Fsdp) or unsharded:
            yield "needs FSDP2 to shard the weights"
        excluded = {
            "a pipeline": layout and layout.pipeline > 1,
            "strategy.expert": layout and layout.expert > 1,
            "strategy.cpu_offload": strategy.offloads,
            "strategy.wrap=size": strategy.wraps_by_size,
            "precision.all_gather": config.gathers_fp8,
            "executor.compile": self.compile,
        }
        yield from (f"does not go with {what}" for what, used in excluded.items() if used)

    def takes_tensor_parallelism(self, config: TrainingConfig) -> bool:
        return isinstance(config.model, TransformerSpec)

    def runs_fp8(self, case: Case) -> bool:
        """Whether its own layers take the place of torchao's."""
        by_size = strategy_of(case).wraps_by_size
        plain = case.fp8_recipe == "tensorwise" and not case.fp8_all_gather and not by_size
        return self.fp8 and plain and "activation" in (self.kernels or ())

    def missing(self, config: TrainingConfig, machine: Machine) -> Iterator[str]:
        if not triton_has_a_device(config.device, config.env, machine):
            yield f"executor=triton {NO_TRITON_DEVICE}"
        yield from super().missing(config, machine)

    def hooks(self, case: Case) -> Hooks:
        from ..parallel.fp8 import convertible
        from ..workloads.kernels.adamw import AdamW
        from ..workloads.kernels.launching import LAUNCHED
        from . import triton_hf
        from .patches import Patch, undone_afterwards
        from .triton_builtin import Fuser
        from .triton_layers import use_fp8

        base, kernels, replaced = self.base_hooks(case), self.kernels or (), Counter[str]()
        undo, optimizers = list[Patch](), list[AdamW]()
        before, fuser = LAUNCHED.copy(), Fuser(kernels, case, self.coalesce)
        roots, gathered = list[Any](), set[str]()

        @contextmanager
        def context() -> Iterator[None]:
            with undone_afterwards(undo), ExitStack() as stack:
                if self.coalesce:
                    from ..parallel.coalesced_fsdp import coalesced

                    stack.enter_context(coalesced(roots[0], gathered))
                yield

        def rewrite(model: Model) -> None:
            roots.append(model.module)
            if self.runs_fp8(case):
                use_fp8(layers := convertible(model.module))
                replaced["fp8"] = len(layers)
            replaced.update(fuser.apply(model.module))
            # A user's own file may read the logits, or what a layer hands to the next.
            own = [name for name in kernels if name != "loss" or not case.is_own_model]
            carries = fuser.carries and not case.is_own_model
            replaced.update(triton_hf.apply(model.module, own, undo, carries=carries))
            if not (replaced or self.coalesce or "optimizer" in kernels):
                among = ", ".join(kernels)
                raise WorkloadError(f"Triton has nothing to replace in this model: {among}")
            if base.rewrite is not None:
                base.rewrite(model)

        def optimizer(*args: Any, **settings: Any) -> AdamW:
            optimizers.append(AdamW(*args, **settings))
            if "copies" in kernels:
                parts = [weights.make_copy() for weights in fuser.weights]
                optimizers[-1].copies = {weight: p[weight] for p in parts for weight in p}
                replaced["copies"] = len(optimizers[-1].copies)
            return optimizers[-1]

        def stats() -> dict[str, int]:
            places = replaced + Counter(optimizer=sum(each.taken for each in optimizers))
            launched = set(LAUNCHED - before)
            ran = {kind: count for kind, count in places.items() if LAUNCH_NAMES[kind] & launched}
            return ran | ({"coalesced": len(gathered)} if gathered else {})

        def warnings() -> list[Notice]:
            idle = "No kernel of executor=triton ran, so this measured torch's own kernels."
            ran = stats().keys() & LAUNCH_NAMES
            return base.warnings() + ([] if ran else [warning("executor_idle", idle)])

        return replace(
            base,
            rewrite=rewrite,
            optimizer=optimizer if "optimizer" in kernels else None,
            context=context,
            builds_kernels=True,
            stats=stats,
            warnings=warnings,
        )


def triton_has_a_device(
    device: str, env: Mapping[str, str] | None, machine: Machine | None
) -> bool:
    """True while the machine is unknown, since its environment may ask for the interpreter."""
    if device in ("cuda", "auto"):
        return True
    if env and "TRITON_INTERPRET" in env:
        return asks_for_interpreter(env)
    return machine is None or machine.interprets_triton


def _kernel_conflicts(config: TrainingConfig, strategy: StrategySpec) -> Iterator[tuple[str, str]]:
    """Each kernel that does not go with the case, and why."""
    fused = list(fused_kernel_conflicts(config, strategy))
    yield from fused
    if "linear" in dict(fused):
        yield "attention", "requires linear"
    if config.numerics.compute == "float32" and not strategy.gathered_dtype:
        yield "attention", "requires bfloat16 or float16"
    if strategy.layout_so_far(config.world_size).tensor > 1:
        yield "loss", "requires the whole vocabulary, which strategy.tensor splits"
    if strategy.layout_so_far(config.world_size).context > 1:
        yield "attention", "requires whole sequences, which strategy.context splits"
    for why in _optimizer_conflicts(config, strategy):
        yield from [("optimizer", why), ("copies", f"requires optimizer, which {why}")]
    if config.precision.name != "bf16-mixed":
        yield "copies", "requires precision=bf16-mixed"
    if strategy.communicates or config.grad_clip is not None:
        yield "copies", "leaves gradients in bfloat16, too coarse for a strategy or grad_clip"


def _optimizer_conflicts(config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
    if (config.phase, config.optimizer, config.optimizer_impl) != ("train", "adamw", "fused"):
        yield "replaces the fused adamw of phase=train"
    if (config.optimizer_args or {}).keys() - {"betas", "eps", "weight_decay"}:
        yield "takes only betas, eps and weight_decay"
    if config.numerics.weights != "float32" or config.numerics.loss_scaling:
        yield "requires float32 weights and no loss scaling"
    if config.gathers_fp8:
        yield "cannot reach into the weights that precision.all_gather wraps"
    if strategy.offloads:
        yield "does not run on the host, as strategy.cpu_offload needs"
