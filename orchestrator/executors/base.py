"""What an executor declares: its options, rules and traits, and the hooks that a worker calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ..parallel.strategies import Ddp, Mesh, StrategySpec
from ..results.case import Case
from ..results.machine import Machine
from ..results.warnings import Notice
from ..settings.training import TrainingConfig
from ..workloads.base import REQUIRED, Model, setting
from ..workloads.ops.packages import how_to_install

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from ..parallel.mesh import World

# These options mean the same under every executor that has them.
SWITCHES = ("cudagraphs", "tune_matmuls")


@dataclass(frozen=True)
class Hooks:
    """Each hook is optional."""

    # Changes the plain model in place, before anything else does.
    rewrite: Callable[[Model], None] | None = None
    # Changes a block in place, after checkpointing.
    block: Callable[[nn.Module], None] | None = None
    # Wraps the module, or for a stage of a pipeline its forward.
    model: Callable[[Any], Any] | None = None
    # Its own data parallelism, in place of the strategy's and of `model`. It also materialises.
    distribute: Callable[[Model, World], nn.Module] | None = None
    # Takes the place of the optimizer's class.
    optimizer: Callable[..., Optimizer] | None = None
    # Around all steps. When it ends, nothing of the executor is left in the process.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    before_call: Callable[[], None] | None = None
    after_first_step: Callable[[], None] | None = None
    # Its outputs, gradients among them, are overwritten by the next call.
    reuses_outputs: bool = False
    # Whether it calls torch.compile. None if it may or may not.
    uses_dynamo: bool | None = False
    # Its first step compiles or tunes kernels that torch does not tell of, and is no hang.
    builds_kernels: bool = False
    # Asked after the last step: what it did, and where that is less than its name says.
    stats: Callable[[], dict[str, Any]] = dict
    warnings: Callable[[], list[Notice]] = list


@dataclass(frozen=True, kw_only=True)
class ExecutorSpec(ABC):
    name: str = setting(REQUIRED, "The executor.")
    tune_matmuls: bool = setting(False, "Autotune cuBLASLt's algorithm for each large matmul.")

    # The optional packages that it needs, by their names in workloads/ops/packages.py.
    requires: ClassVar[tuple[str, ...]] = ()
    gpu_only: ClassVar[bool] = False
    # It leaves nothing behind in a process, so its cases can reuse the workers of others.
    shares_workers: ClassVar[bool] = False
    # torch.compile can capture the model under it, as graphs=true needs.
    has_graphs: ClassVar[bool] = True
    # It leaves the model's attention as it is, so that a KV cache can go in.
    generates: ClassVar[bool] = False

    @abstractmethod
    def hooks(self, case: Case) -> Hooks:
        """Runs in a worker. torch and optional packages are imported here, not at the top."""

    @property
    def uses_torch_parallelism(self) -> bool:
        """Whether it leaves data parallelism to the strategy, whose waits can then be marked."""
        return True

    @property
    def captures_step(self) -> bool:
        """Whether the whole step is replayed as one CUDA graph."""
        return False

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.captures_step

    @property
    def compiler(self) -> str | None:
        """The back end that it gives torch.compile, if it calls that."""
        return None

    @property
    def graph_executor(self) -> str | None:
        """Under graphs=true, the executor that does to one graph what this one does to all."""
        return "compile" if self.compiler == "inductor" else None

    @property
    def cold_cache(self) -> bool:
        return False

    @property
    def packages(self) -> tuple[str, ...]:
        return self.requires

    @property
    def worker_key(self) -> str | None:
        """Cases share workers only if this is equal."""
        return None if self.shares_workers else self.name

    def resolved(self, config: TrainingConfig, strategy: StrategySpec) -> Self:
        return self

    def for_graph_capture(self) -> ExecutorSpec | None:
        """What graphs=true runs to see its graphs. None stands for executor=compile."""
        return self

    def conflicts(self, config: TrainingConfig, strategy: StrategySpec) -> Iterator[str]:
        """Why the case cannot run on any machine. An override also yields from this one."""
        if (self.gpu_only or self.uses_cuda_graphs) and config.device != "cuda":
            what = f"executor={self.name}" if self.gpu_only else "A CUDA graph"
            yield f"{what} needs a GPU with CUDA, not device={config.device}."
        if self.tune_matmuls and config.device != "cuda":
            yield f"executor.tune_matmuls needs an NVIDIA GPU, not device={config.device}."
        if self.compiler and isinstance(strategy, Ddp) and (strategy.bucket_cap_mb or 1) < 1:
            yield "torch.compile cannot split its graph at buckets below strategy.bucket_cap_mb=1."
        if self.uses_cuda_graphs and strategy.layout_so_far(config.world_size).pipeline > 1:
            yield "CUDA graphs would overwrite the outputs that a pipeline keeps for backward."
        if self.captures_step:
            for what in (*strategy.uncapturable(), *_uncapturable(config)):
                yield f"A CUDA graph cannot capture {what}"
        if self.uses_cuda_graphs and (
            not self.captures_step if config.emulate else config.breakdown
        ):
            asked = "emulate" if config.emulate else "breakdown"
            hint = " executor.cudagraphs=true can be emulated." * config.emulate
            yield f"{asked}=true has to see inside a step, which a CUDA graph's replay hides.{hint}"
        if isinstance(strategy, Mesh):
            staged = strategy.layout_so_far(config.world_size).pipeline > 1
            if staged and strategy.schedule == "zero_bubble" and self.name != "eager":
                yield (
                    "strategy.schedule=zero_bubble splits each backward in two, which the fused "
                    f"ones of executor={self.name} do not allow. Use interleaved_1f1b."
                )
            if strategy.expert > 1 and (self.uses_cuda_graphs or getattr(self, "fullgraph", False)):
                yield "strategy.expert reads its counts on the host, so one graph cannot hold it."
            if strategy.async_tensor and self.compiler != "inductor":
                yield "strategy.async_tensor=true is a pass of Inductor. Add executor=compile."

    def missing(self, config: TrainingConfig, machine: Machine) -> Iterator[str]:
        """What this machine lacks for it."""
        asker, cuda = f"executor={self.name}", config.device == "cuda"
        if self.tune_matmuls and not machine.versions.get("cuda"):
            yield "executor.tune_matmuls needs an NVIDIA GPU, and this torch is built without CUDA."
        for name in self.packages:
            if not machine.versions.get(name):
                yield f"{asker} needs {name}. To install it, {how_to_install(name)}"
        if self.compiler == "inductor" and cuda and machine.versions["triton"] is None:
            yield f"{asker} needs Triton for Inductor on a GPU. Install it: pip install triton"
        if self.compiler == "inductor" and config.device == "cpu" and not machine.cpp_compiler:
            yield f"{asker} needs a C++ compiler for Inductor on the CPU. Install g++, or set CXX."


@dataclass(frozen=True, kw_only=True)
class Capturable(ExecutorSpec):
    cudagraphs: bool = setting(False, "Capture the whole step as a CUDA graph, and replay it.")

    @property
    def captures_step(self) -> bool:
        return self.cudagraphs


def _uncapturable(config: TrainingConfig) -> Iterator[str]:
    if config.phase == "backward":
        yield "a backward without its forward. Use phase=forward_backward."
    if config.phase == "train" and config.optimizer == "adagrad":
        yield "torch's adagrad, which counts its steps on the host."
    if config.phase == "train" and not config.has_implementations:
        yield f"optimizer={config.optimizer_name}, which may count its steps on the host."
    if config.gathers_fp8:
        yield "precision.all_gather, whose scales torchao keeps in new tensors after each step."
    scales_loss = config.phase == "train" and config.numerics.loss_scaling
    if scales_loss and (config.optimizer_impl != "fused" or config.optimizer == "muon"):
        yield "loss scaling unless the optimizer is fused."
