"""torch.compile, on the whole model or block by block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Literal, Self

from ..errors import RequestError, suggest
from ..parallel.strategies import Sharded, StrategySpec
from ..results.case import Case
from ..results.warnings import Notice, warning
from ..settings.training import TrainingConfig
from ..workloads.base import setting
from ..workloads.models.base import ModelSpec
from ..workloads.models.specs import FileSpec
from ..workloads.userfiles import locate
from .base import Capturable

if TYPE_CHECKING:
    from torch import nn


from ..workloads.base import Model
from .base import Hooks

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
TORCH_BACKENDS = (
    "inductor", "cudagraphs", "eager", "aot_eager", "aot_eager_decomp_partition",
    "aot_eager_default_partitioner", "aot_ts", "ts", "openxla", "tvm",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Compile(Capturable):
    scope: Literal["model", "block"] = setting("model", "Compile the model, or each block.")
    mode: CompileMode = setting("default", "Inductor's mode.")
    backend: str = setting("inductor", "Any back end that torch.compile knows.")
    fullgraph: bool = setting(False, "Fail at a graph break.")
    cache: Literal["warm", "cold"] = setting(
        "warm", "Use this node's compiler cache, or start from an empty one."
    )

    shares_workers = True
    generates = True

    @property
    def has_own_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune") or self.backend == "cudagraphs"

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.captures_step or self.has_own_cuda_graphs

    @property
    def compiler(self) -> str:
        return self.backend

    @property
    def graph_executor(self) -> str | None:
        if self.backend == "aot_eager":
            return "aot_eager"
        return "max-autotune" if self.mode.startswith("max-autotune") else super().graph_executor

    @property
    def cold_cache(self) -> bool:
        return self.cache == "cold"

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        self._check_backend(config.model)
        if self.mode != "default" and self.backend != "inductor":
            yield f"executor.mode={self.mode} is Inductor's; {self.backend} would ignore it."
        if self.scope == "block" and not config.model.has_blocks:
            yield "executor.scope=block needs blocks, and this model.part has none."
        if self.fullgraph and self.scope == "model" and isinstance(strategy, Sharded):
            yield (
                "executor.fullgraph=true cannot hold for a whole model under FSDP, whose hooks "
                "break the graph. Add executor.scope=block."
            )
        if self.has_own_cuda_graphs and (config.device == "cpu" or self.cudagraphs):
            why = "which cannot be captured again" if self.cudagraphs else "which need a GPU"
            yield (
                f"executor.mode={self.mode} with executor.backend={self.backend} uses CUDA graphs, "
                f"{why}. Use the default mode and back end, or "
                "executor.mode=max-autotune-no-cudagraphs."
            )
        yield from super().conflicts(config, strategy)

    def _check_backend(self, model: ModelSpec) -> None:
        if self.backend in TORCH_BACKENDS:
            return
        # The user's file may register the back end when it is imported.
        source = locate(model.path)[0].read_bytes() if isinstance(model, FileSpec) else b""
        known = [*TORCH_BACKENDS, *entry_points(group="torch_dynamo_backends").names]
        if self.backend not in known and self.backend.encode() not in source:
            hint = suggest(self.backend, known)
            raise RequestError(f"executor.backend={self.backend} is unknown. {hint}")

    def hooks(self, case: Case, backend: Any = None) -> Hooks:
        """`backend` stands in for the one that the options name."""
        import torch

        from .. import torch_internals

        eager_blocks: set[nn.Module] = set()
        mode, graphed = None if self.mode == "default" else self.mode, self.has_own_cuda_graphs
        options: dict[str, Any] = {"mode": mode, "fullgraph": self.fullgraph}
        compile_one = partial(torch.compile, backend=backend or self.backend, **options)

        def rewrite(model: Model) -> None:
            # Blocks of different shapes each count as a recompile of the forward that they share.
            torch_internals.allow_more_compiles(len(model.structure.blocks))
            for block in model.structure.blocks:
                _note_eager_calls(block, eager_blocks)

        def compile_block(block: nn.Module) -> None:
            block.forward = compile_one(block.forward)

        def warnings() -> list[Notice]:
            text = (
                f"{len(eager_blocks)} of the model's blocks ran outside compiled graphs, wholly or "
                "in part. TORCH_LOGS=graph_breaks puts the causes in the log."
            )
            return [warning("eager_blocks", text, blocks=len(eager_blocks))] if eager_blocks else []

        return Hooks(
            rewrite=rewrite,
            warnings=warnings,
            block=compile_block if self.scope == "block" else None,
            model=compile_one if self.scope == "model" else None,
            before_call=torch.compiler.cudagraph_mark_step_begin if graphed else None,
            reuses_outputs=graphed,
            uses_dynamo=True,
        )


@dataclass(frozen=True, kw_only=True)
class KernelPatcher(Capturable):
    """An executor that swaps kernels into a model, which can then be compiled as well."""

    compile: bool = setting(False, "Apply torch.compile to the patched model.")

    @property
    def compiler(self) -> str | None:
        return "inductor" if self.compile else None

    def for_graph_capture(self) -> Self:
        return replace(self, compile=True)

    def base_hooks(self, case: Case) -> Hooks:
        return Compile(name="compile").hooks(case) if self.compile else Hooks()

    def takes_tensor_parallelism(self, config: TrainingConfig) -> bool:
        return False

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        split = strategy.layout_so_far(config.world_size).tensor > 1
        if split and not self.takes_tensor_parallelism(config):
            yield (
                f"executor={self.name} takes no DTensors, so it does not go with strategy.tensor "
                "for this model."
            )
        yield from super().conflicts(config, strategy)


def fused_kernel_conflicts(
    config: TrainingConfig, strategy: StrategySpec
) -> Iterator[tuple[str, str]]:
    """Which of a fused loss and fused linear layers do not go with the case, and why."""
    by_size = strategy.wraps_by_size
    unseen = "reads a layer's weights without calling it, so strategy.wrap=size misses them"
    if config.model.has_loss and config.phase in ("forward", "backward"):
        yield "loss", f"computes its gradients in forward, which would falsify phase={config.phase}"
    if config.model.has_loss and by_size:
        yield "loss", unseen
    if by_size:
        yield "linear", unseen
    if config.precision.name == "fp8":
        yield "linear", "would replace the float8 layers of precision=fp8"


def _note_eager_calls(block: nn.Module, eager_blocks: set[nn.Module]) -> None:
    """Has the block note when it runs eagerly. Once traced, nothing is left of the note.

    It also gives Dynamo a frame to start from, which the forward of torch's own layers does not.
    """
    import torch

    inner = block.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            eager_blocks.add(block)
        return inner(*args, **kwargs)

    block.forward = forward
