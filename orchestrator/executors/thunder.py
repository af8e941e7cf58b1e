"""Lightning Thunder: as `thunder.jit`, or as the back end of torch.compile."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..parallel.strategies import Ddp, Fsdp, Single, StrategySpec
from ..results.case import Case
from ..settings.parser import changed
from ..settings.training import TrainingConfig
from ..workloads.base import setting
from .base import Capturable, Hooks

ThunderPart = Literal[
    "sdpa", "cudnn", "cudnn_layernorm", "nvfuser", "apex", "transformer_engine", "torch_compile",
    "torch_compile_cat", "torch_compile_cross_entropy", "triton_cross_entropy",
]  # fmt: skip
_PACKAGE_OF_PART = {
    "cudnn": "cudnn_frontend", "cudnn_layernorm": "cudnn_frontend", "nvfuser": "nvfuser",
    "apex": "apex", "transformer_engine": "transformer_engine",
}  # fmt: skip
_THUNDERS_NAMES = {
    "torch_compile": "torchcompile",
    "torch_compile_cat": "torchcompile_cat",
    "torch_compile_cross_entropy": "torchcompile_xentropy",
    "triton_cross_entropy": "triton",
}


# The options of a strategy that Thunder's own transforms have a counterpart of.
_TRANSFORM_OPTIONS = ("name", "bucket_cap_mb", "reshard_after_forward", "sync_each_micro_batch")


@dataclass(frozen=True, kw_only=True)
class ThunderFx(Capturable):
    executors: tuple[ThunderPart, ...] | None = setting(
        None, "Thunder's own executors, by priority. null: its defaults."
    )
    cache_mode: Literal["constant_values", "same_input", "symbolic_values", "no_caching"] = setting(
        "constant_values", "When Thunder may use a trace again."
    )

    @property
    def packages(self) -> tuple[str, ...]:
        return ("thunder", *filter(None, map(_PACKAGE_OF_PART.get, self.executors or ())))

    @property
    def worker_key(self) -> str:
        return "thunder"

    @property
    def graph_executor(self) -> str | None:
        return "thunderfx" if self.has_graphs else None

    @property
    def jit_options(self) -> dict[str, Any]:
        names = self.executors and [_THUNDERS_NAMES.get(name, name) for name in self.executors]
        return {"executors": names, "cache": self.cache_mode.replace("_", " ")}

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        on_gpu = [name for name in self.executors or () if not name.startswith("torch_compile")]
        if on_gpu and config.device != "cuda":
            yield f"executor.executors needs a GPU for {on_gpu[0]}, not device={config.device}."
        yield from super().conflicts(config, strategy)

    def hooks(self, case: Case) -> Hooks:
        from .thunder_hooks import as_backend

        return as_backend(self.jit_options, case)


@dataclass(frozen=True, kw_only=True)
class Thunder(ThunderFx):
    bucketing: Literal["none", "layer", "block"] = setting(
        "none", "What shares one collective under strategy=fsdp."
    )

    has_graphs = False

    @property
    def uses_torch_parallelism(self) -> bool:
        return False

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        instead, fsdp = "Use executor=thunderfx.", type(strategy) is Fsdp
        if type(strategy) not in (Single, Ddp, Fsdp):
            yield f"Thunder has no transform for strategy={strategy.name}. {instead}"
        for name in changed(strategy, but=_TRANSFORM_OPTIONS):
            yield f"Thunder's own {strategy.name} has no strategy.{name}. {instead}"
        if self.bucketing != "none" and not fsdp:
            yield "executor.bucketing is for strategy=fsdp. Under ddp, use strategy.bucket_cap_mb."
        accumulates = strategy.communicates and config.grad_accum not in ("auto", 1)
        if accumulates and not strategy.reduces_micro_batches(first_step=False):
            yield "Thunder reduces after each micro-batch. Add strategy.sync_each_micro_batch=true."
        if fsdp and (config.grad_clip or config.numerics.loss_scaling):
            yield "Thunder's fsdp supports neither grad_clip nor loss scaling."
        yield from super().conflicts(config, strategy)

    def hooks(self, case: Case) -> Hooks:
        from .thunder_hooks import as_jit

        return as_jit(self.jit_options, self.bucketing, case)
