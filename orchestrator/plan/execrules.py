"""What an executor or fp8 does not go with."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from ..errors import RequestError, suggest
from ..records.machine import Machine
from ..workloads.models.specs import FileSpec
from ..workloads.ops.packages import how_to_install
from ..workloads.userfiles import locate
from . import degrees, kernelrules
from .execschema import Compile, FileExecutor, FlagGems, Liger, Thunder, Triton
from .schema import Config, Ddp, Fsdp, Sharded, Single
from .settings import settings_of
from .userfile import check_defined

TORCH_BACKENDS = (
    "inductor", "cudagraphs", "eager", "aot_eager", "aot_eager_decomp_partition",
    "aot_eager_default_partitioner", "aot_ts", "ts", "openxla", "tvm",
)  # fmt: skip
# What Thunder's transforms have a counterpart of.
_THUNDER_TAKES = ("name", "bucket_cap_mb", "reshard_after_forward", "sync_each_micro_batch")


def faults(config: Config) -> Iterator[str]:
    """Those that hold on every machine."""
    executor, layout = config.executor, degrees.layout_so_far(config)
    if isinstance(executor, Compile):
        yield from _compile(config, executor)
    if isinstance(executor, Liger | Triton):
        yield from kernelrules.faults(config, executor, layout)
    compiles = isinstance(executor, Compile) or getattr(executor, "compile", False)
    if compiles and (getattr(config.strategy, "bucket_cap_mb", None) or 1) < 1:
        yield "torch.compile cannot split its graph at buckets below strategy.bucket_cap_mb=1."
    if isinstance(executor, Thunder):
        yield from _thunder(config, executor)
    if isinstance(executor, FlagGems) and executor.include == ():
        raise RequestError("executor.include is an empty list.")
    if isinstance(executor, FlagGems) and executor.include and executor.exclude:
        yield "FlagGems would ignore executor.exclude beside executor.include. Give one of them."
    if executor.tune_matmuls:
        yield from _tuning(config)
    if isinstance(executor, FileExecutor):
        check_defined(executor.path)
        if layout.pipeline > 1:
            yield "Your own executor cannot stand in for a stage of a pipeline."
    if executor.captures_step:
        yield from _capture(config)
    if executor.uses_cuda_graphs and (config.breakdown or config.emulate):
        asked = "emulate" if config.emulate else "breakdown"
        yield f"{asked}=true has to see inside a step, which the replay of a CUDA graph hides."
    if config.device == "cpu" and executor.needs_gpu:
        what = "executor.cudagraphs" if getattr(executor, "cudagraphs", False) else None
        what = what or ("executor.executors" if executor.name.startswith("thunder") else None)
        yield f"{what or f'executor={executor.name}'} needs a GPU, and this run is on the CPU."
    if config.device == "cpu" and config.precision.name == "fp8":
        yield "precision=fp8 needs a GPU, and this run is on the CPU."


def lacks(machine: Machine, config: Config) -> Iterator[str]:
    executor, cuda = config.executor, config.device == "cuda"
    needs = dict.fromkeys(executor.packages, f"executor={executor.name}")
    if config.precision.name == "fp8":
        needs["torchao"] = "precision=fp8"
        if machine.gpus and machine.gpus[0].capability < (8, 9):
            yield f"precision=fp8 needs an Ada GPU or a later one, not a {machine.gpus[0].name}."
    if isinstance(executor, Triton) and not kernelrules.triton_has_a_device(
        config.device, config.env, machine
    ):
        yield f"executor=triton {kernelrules.NO_TRITON_DEVICE}"
    if executor.tune_matmuls and cuda and not machine.versions.get("cuda"):
        yield "executor.tune_matmuls needs an NVIDIA GPU, and this torch was not built for CUDA."
    for name, asker in needs.items():
        if not machine.versions.get(name):
            yield f"{asker} needs {name}. To install it, {how_to_install(name)}"
    if getattr(executor, "backend", None) == "inductor" or getattr(executor, "compile", False):
        asker = "executor=compile" if isinstance(executor, Compile) else "executor.compile"
        if cuda and machine.versions["triton"] is None:
            yield f"{asker} needs Triton on a GPU. Install it: pip install triton"
        if config.device == "cpu" and machine.cpp_compiler is None:
            yield f"{asker} needs a C++ compiler on the CPU. Install g++, or set CXX."


def _compile(config: Config, executor: Compile) -> Iterator[str]:
    if executor.backend not in TORCH_BACKENDS and not _named_in_model_file(
        config, executor.backend
    ):
        known = [*TORCH_BACKENDS, *entry_points(group="torch_dynamo_backends").names]
        if executor.backend not in known:
            hint = suggest(executor.backend, known)
            raise RequestError(f"executor.backend={executor.backend} is unknown. {hint}")
    if executor.mode != "default" and executor.backend != "inductor":
        yield f"executor.mode={executor.mode} is Inductor's; {executor.backend} would ignore it."
    if executor.fullgraph and executor.scope == "model" and isinstance(config.strategy, Sharded):
        yield (
            "executor.fullgraph=true cannot hold for a whole model under FSDP, whose hooks break "
            "the graph. Add executor.scope=block."
        )
    if executor.has_own_cuda_graphs and (config.device == "cpu" or executor.cudagraphs):
        why = (
            "which cannot be captured again"
            if executor.cudagraphs
            else "and this run is on the CPU"
        )
        yield (
            f"executor.mode={executor.mode} with executor.backend={executor.backend} uses CUDA "
            f"graphs, {why}. Use the default mode and back end, or "
            "executor.mode=max-autotune-no-cudagraphs."
        )


def _tuning(config: Config) -> Iterator[str]:
    if config.device not in ("cuda", "auto"):
        yield f"executor.tune_matmuls needs an NVIDIA GPU, and this run has device={config.device}."
    if isinstance(config.executor, FlagGems):
        yield "executor.tune_matmuls would take the matrix products away from FlagGems."


def _named_in_model_file(config: Config, backend: str) -> bool:
    """Whether the user's file may register this back end when it is imported."""
    if not isinstance(config.model, FileSpec):
        return False
    return backend.encode() in locate(config.model.path)[0].read_bytes()


def _thunder(config: Config, executor: Thunder) -> Iterator[str]:
    strategy = config.strategy
    if type(strategy) not in (Single, Ddp, Fsdp):
        yield f"Thunder has no transform for strategy={strategy.name}. Use executor=thunderfx."
    for name, item in settings_of(type(strategy)).items():
        if name not in _THUNDER_TAKES and getattr(strategy, name) != item.default:
            yield f"Thunder's own {strategy.name} has no strategy.{name}. Use executor=thunderfx."
    if executor.bucketing != "none" and strategy.name != "fsdp":
        yield "executor.bucketing is for strategy=fsdp. Under ddp, use strategy.bucket_cap_mb."
    if config.grad_accum not in ("auto", 1) and not getattr(strategy, "sync_each_micro_batch", 1):
        yield "Thunder reduces after each micro-batch. Add strategy.sync_each_micro_batch=true."
    if strategy.name == "fsdp" and (config.grad_clip or config.precision.name == "fp16-mixed"):
        yield "The shards of Thunder's fsdp agree neither on a gradient norm nor on a loss scale."


def _capture(config: Config) -> Iterator[str]:
    cannot = "A CUDA graph cannot capture"
    if config.phase == "backward":
        yield f"{cannot} a backward without its forward. Use phase=forward_backward."
    if getattr(config.strategy, "cpu_offload", False):
        yield f"{cannot} what strategy.cpu_offload leaves to the host."
    if config.strategy.name == "fsdp1":
        yield f"{cannot} strategy=fsdp1, whose host waits for the device. Use strategy=fsdp."
    if getattr(config.strategy, "find_unused_parameters", False):
        yield f"{cannot} strategy.find_unused_parameters, for which the host waits for the device."
    if config.phase == "train" and config.optimizer == "adagrad":
        yield f"{cannot} torch's adagrad, which counts its steps on the host."
    scaled = config.phase == "train" and config.precision.name == "fp16-mixed"
    if scaled and config.optimizer_impl not in ("auto", "fused"):
        yield f"{cannot} loss scaling unless the optimizer is fused."
