"""Refuses what cannot work, before any worker starts."""

from collections.abc import Iterator

from ..errors import RequestError, Unfit
from ..records.machine import Machine
from ..workloads.ops.packages import how_to_install
from . import degrees, execrules, graphrules, network
from .batch import split_batch
from .netschema import Network
from .precisions import PRECISIONS
from .runschema import Best
from .schema import Config, Fsdp, Fsdp1, Sharded, Single
from .userfile import signature_of

ACCUMULATING_PHASES = ("train", "forward_backward")
# Their fused kernels work on every device, in every precision and on FSDP's shards.
ALWAYS_FUSED = ("adam", "adamw")
# A worker that has imported torch holds about this much of its own.
WORKER_BYTES = 200 * 2**20
# torch lists the ranks of every group, which takes minutes beyond this.
MAX_EMULATED_RANKS = 32_768


def check(config: Config) -> None:
    """Refuses a config that is impossible on every machine."""
    signature_of(config.model)
    for rule in (
        _model,
        _ranks,
        degrees.faults,
        _optimizer,
        _fsdp,
        execrules.faults,
        graphrules.faults,
        _emulation,
        _cpu,
        _accelerator,
    ):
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
    if config.profile or config.graphs:
        raise RequestError(
            "A search would take profile=true or graphs=true through all its trials. Add them to "
            "the command that it prints for the winner."
        )
    goal = config.search.objective if isinstance(config.search, Best) else "batch"
    if (
        config.emulate
        and goal not in ("batch", "memory")
        and not network.is_described(config.network)
    ):
        raise RequestError(
            f"search.objective={goal} needs a forecast, and so a network. Add network.results=DIR, "
            "or network.intra_gb_per_s and network.inter_gb_per_s."
        )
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


def _emulation(config: Config) -> Iterator[str]:
    if not config.emulate:
        if config.network != Network():
            yield "The network settings are for a forecast. Add emulate=true."
        return
    if isinstance(config.strategy, Single):
        yield "emulate=true plays one rank of many. Add +strategy=fsdp, or another strategy."
    if degrees.layout_of(config) is None:
        yield "emulate=true needs the size of the job. Add world_size=N."
    if (given(config.world_size) or 1) > MAX_EMULATED_RANKS:
        yield f"An emulated job may have {MAX_EMULATED_RANKS:,} ranks, not {config.world_size:,}."
    network.describe(config.network, config.device, given(config.world_size))


def _cpu(config: Config) -> Iterator[str]:
    if config.device != "cpu":
        return
    if config.precision.name == "tf32":
        yield "precision=tf32 needs an NVIDIA GPU, and this run is on the CPU. Use precision=fp32."
    if isinstance(config.strategy, Sharded) and config.strategy.cpu_offload:
        yield "strategy.cpu_offload=true needs a GPU to offload from, and this run is on the CPU."


def _accelerator(config: Config) -> Iterator[str]:
    only_on_cuda = {
        f"executor={config.executor.name}": config.executor.needs_gpu
        or config.executor.uses_cuda_graphs,
        f"precision={config.precision.name}": config.precision.name in ("tf32", "fp8"),
        "strategy.context": getattr(config.strategy, "context", 1) != 1,
        "strategy.cpu_offload": getattr(config.strategy, "cpu_offload", False),
        "breakdown=true": config.breakdown,
        "emulate=true": config.emulate,
    }
    for name in only_on_cuda if config.device == "accelerator" else ():
        if only_on_cuda[name]:
            yield f"{name} does not go with device=accelerator. Use device=cuda."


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
    yield from execrules.lacks(machine, config)
    if local_ranks * WORKER_BYTES > machine.memory_bytes:
        yield (
            f"world_size={local_ranks} would start more workers than the "
            f"{machine.memory_bytes / 2**30:.0f} GiB of this machine can hold."
        )
