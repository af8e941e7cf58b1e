"""Refuses what cannot work, before any worker starts."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from ..errors import RequestError, Unfit, suggest
from ..records.machine import Machine
from ..workloads.models.specs import FileSpec
from ..workloads.ops.packages import how_to_install
from ..workloads.userfiles import locate
from . import degrees
from .batch import split_batch
from .precisions import PRECISIONS
from .runschema import Best
from .schema import Compile, Config, Fsdp, Fsdp1, Sharded, Single
from .userfile import signature_of

ACCUMULATING_PHASES = ("train", "forward_backward")
# Their fused kernels work on every device, in every precision and on FSDP's shards.
ALWAYS_FUSED = ("adam", "adamw")
TORCH_BACKENDS = (
    "inductor", "cudagraphs", "eager", "aot_eager", "aot_eager_decomp_partition",
    "aot_eager_default_partitioner", "aot_ts", "ts", "openxla", "tvm",
)  # fmt: skip
# A worker that has imported torch holds about this much of its own.
WORKER_BYTES = 200 * 2**20


def check(config: Config) -> None:
    """Refuses a config that is impossible on every machine."""
    signature_of(config.model)
    for rule in (_model, _ranks, degrees.faults, _optimizer, _fsdp, _compile, _cpu):
        for fault in rule(config):
            raise Unfit(fault)
    if config.global_batch_size is not None and (layout := degrees.layout_of(config)):
        split_batch(
            total=config.global_batch_size,
            ranks=layout.data,
            rows=given(config.batch_size),
            micro_batches=given(config.grad_accum),
            usual_rows=1,
        )


def check_search(config: Config) -> None:
    if config.search is None:
        return
    goal = config.search.objective if isinstance(config.search, Best) else "batch"
    needs = {
        "step_ms": (),
        "memory": (),
        "batch": ("batch_size",),
        "samples_per_s": ("batch_size",),
    }
    for name in needs.get(goal, ("batch_size", "seq_len")):
        if name not in signature_of(config.model).sizes:
            asked = "search=batch" if goal == "batch" else f"search.objective={goal}"
            raise RequestError(f"{asked} needs `{name}`, which the model does not take.")


def check_on(machine: Machine, config: Config, local_ranks: int) -> None:
    """Refuses a config, with its device and precision resolved, that `machine` cannot run."""
    for fault in _lacks(machine, config, local_ranks):
        raise Unfit(fault)


def given(value: int | str) -> int | None:
    """The number that the user gave, or None for `auto`."""
    return value if isinstance(value, int) else None


def _model(config: Config) -> Iterator[str]:
    model = config.model
    if fault := model.fault():
        yield fault
    if (longest := model.longest()) and (given(config.seq_len) or 1) > longest:
        yield (
            f"seq_len={config.seq_len} is beyond the model's {longest} positions. "
            f"Add model.max_seq_len={config.seq_len}."
        )
    if not model.has_weights and not isinstance(config.strategy, Single):
        yield f"This part of the model has no weights for strategy={config.strategy.name}."
    by_block = {
        f"checkpointing={config.checkpointing}": config.checkpointing != "none",
        "executor.scope=block": getattr(config.executor, "scope", None) == "block",
    }
    part = getattr(model, "part", "whole")
    for name in (name for name, asked in by_block.items() if asked):
        if part not in ("whole", "block", "blocks"):
            yield f"{name} works block by block, and model.part={part} has no blocks."


def _ranks(config: Config) -> Iterator[str]:
    if isinstance(config.strategy, Single) and (given(config.world_size) or 1) > 1:
        yield (
            f"strategy=single runs on one rank, not on world_size={config.world_size}. "
            "Add +strategy=ddp or +strategy=fsdp."
        )
    if config.phase not in ACCUMULATING_PHASES and (given(config.grad_accum) or 1) > 1:
        yield (
            f"phase={config.phase} cannot accumulate gradients over {config.grad_accum} "
            "micro-batches. Use phase=train or phase=forward_backward, or a larger batch_size."
        )


def _optimizer(config: Config) -> Iterator[str]:
    if config.phase != "train":
        return
    name, sharded = config.optimizer, isinstance(config.strategy, Fsdp)
    if name == "rprop" and sharded:
        yield "torch's rprop cannot update FSDP's sharded weights. Use strategy=ddp for it."
    if config.optimizer_impl != "fused" or name in ALWAYS_FUSED:
        return
    instead = "Use optimizer_impl=foreach."
    if name not in ("sgd", "adagrad"):
        yield f"torch has no fused {name}. {instead}"
    if sharded:
        yield f"torch's fused {name} cannot update FSDP's sharded weights. {instead}"
    if name == "sgd" and config.device == "cpu" and config.precision.name == "bf16":
        yield f"torch's fused sgd leaves bfloat16 weights unchanged on the CPU. {instead}"


def _fsdp(config: Config) -> Iterator[str]:
    strategy = config.strategy
    hybrid = isinstance(strategy, Fsdp1) and strategy.sharding == "hybrid" and strategy.replicas
    if hybrid and (given(config.world_size) or hybrid) % hybrid:
        yield f"strategy.replicas={hybrid} does not divide world_size={config.world_size}."
    if isinstance(strategy, Fsdp1) and config.precision.name == "fp16-mixed":
        yield "strategy=fsdp1 has no loss scaling here. Use precision=bf16-mixed, or strategy=fsdp."
    if not isinstance(strategy, Sharded) or config.precision.name == "auto":
        return
    compute = PRECISIONS[config.precision.name].compute
    if strategy.param_dtype is not None and compute not in ("float32", strategy.param_dtype):
        yield (
            f"strategy.param_dtype={strategy.param_dtype} contradicts precision="
            f"{config.precision.name}, which computes in {compute}."
        )


def _compile(config: Config) -> Iterator[str]:
    executor = config.executor
    if not isinstance(executor, Compile):
        return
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


def _named_in_model_file(config: Config, backend: str) -> bool:
    """Whether the user's file may register this back end when it is imported."""
    if not isinstance(config.model, FileSpec):
        return False
    return backend.encode() in locate(config.model.path)[0].read_bytes()


def _cpu(config: Config) -> Iterator[str]:
    if config.device != "cpu":
        return
    if config.precision.name == "tf32":
        yield "precision=tf32 needs an NVIDIA GPU, and this run is on the CPU. Use precision=fp32."
    if isinstance(config.strategy, Sharded) and config.strategy.cpu_offload:
        yield "strategy.cpu_offload=true needs a GPU to offload from, and this run is on the CPU."
    if isinstance(config.executor, Compile) and config.executor.uses_cuda_graphs:
        yield (
            f"executor.mode={config.executor.mode} with executor.backend={config.executor.backend} "
            "uses CUDA graphs, and this run is on the CPU. Use the default mode and back end, or "
            "executor.mode=max-autotune-no-cudagraphs."
        )


def _lacks(machine: Machine, config: Config, local_ranks: int) -> Iterator[str]:
    cuda = config.device == "cuda"
    for name in config.model.packages:
        if not machine.versions.get(name):
            yield f"This model needs {name}. To install it, {how_to_install(name)}"
    if cuda and not machine.gpus:
        yield f"device=cuda needs a GPU, and {machine.why_no_gpu}. Use device=cpu."
    if cuda and machine.gpus[0].capability < (8, 0):
        numerics = PRECISIONS[config.precision.name]
        if numerics.tf32 or numerics.compute == "bfloat16":
            yield (
                f"precision={config.precision.name} needs an Ampere GPU or a later one, not a "
                f"{machine.gpus[0].name}. Use precision=fp16-mixed."
            )
    if isinstance(config.executor, Compile) and config.executor.backend == "inductor":
        if cuda and machine.versions["triton"] is None:
            yield "executor=compile needs Triton on a GPU. Install it: pip install triton"
        if not cuda and machine.cpp_compiler is None:
            yield "executor=compile needs a C++ compiler on the CPU. Install g++, or set CXX."
    if local_ranks * WORKER_BYTES > machine.memory_bytes:
        yield (
            f"world_size={local_ranks} would start more workers than the "
            f"{machine.memory_bytes / 2**30:.0f} GiB of this machine can hold."
        )
