"""Replaces every `auto` with its value on the machine that will run the case."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ..errors import RequestError
from ..records.case import STEP_SWITCHES, Case
from ..records.layout import Layout
from ..records.machine import Machine
from ..workloads.models.specs import FileSpec
from . import degrees, graphrules, kernelrules, network, rules
from .batch import split_batch
from .execschema import Eager
from .precisions import PRECISIONS
from .rules import given
from .schema import Config, Mesh, Precision, Sharded, Single
from .seating import Allocation
from .userfile import ANY_SIZES, Signature, signature_of


@dataclass(frozen=True)
class Defaults:
    seq_len: int
    warmup: int
    steps: int


GPU_DEFAULTS = Defaults(seq_len=1024, warmup=10, steps=50)
CPU_DEFAULTS = Defaults(seq_len=64, warmup=2, steps=10)
# A step of the 124M model takes seconds on a few cores.
CPU_LARGE_MODEL_DEFAULTS = replace(CPU_DEFAULTS, warmup=1, steps=5)
# An emulated job is a large one, whose steps take seconds.
EMULATED_DEFAULTS = replace(GPU_DEFAULTS, warmup=2, steps=5)
EMULATED_HUGE_MODEL_DEFAULTS = replace(GPU_DEFAULTS, warmup=1, steps=3)
HUGE_PARAMETERS = 20_000_000_000
CPU_ROWS = 2
LARGE_PARAMETERS = 50_000_000
MEMORY_SHARE = 0.6


@dataclass(frozen=True)
class Plan:
    """A case, the config that gives the same case again, and what the planner has to add."""

    config: Config
    case: Case
    shared_device: bool
    warnings: tuple[str, ...]


def resolve(config: Config, where: Machine | Allocation) -> Plan:
    allocation = where if isinstance(where, Allocation) else Allocation.of(where)
    machine = allocation.machine
    if config.emulate:
        # Before world_size=auto would become the number of devices here.
        rules.check(config)
    config = _with_hardware(config, allocation)
    assert isinstance(config.world_size, int)
    rules.check(config)
    if isinstance(config.strategy, Mesh):
        config = replace(config, strategy=degrees.settled(config.strategy, config.world_size))
    assert isinstance(config.world_size, int)
    nodes = len({member.node for member in allocation.members})
    processes, cuda = 1 if config.emulate else config.world_size, config.device == "cuda"
    rules.check_on(machine, config, -(-processes // nodes))
    allocation.refuse_crowding(config.device, processes, config.oversubscribe)
    seat = allocation.seats(cuda, processes)[0]

    signature, model = signature_of(config.model), config.model
    taker = f"the function in {model.path}" if isinstance(model, FileSpec) else "the model"
    warnings = tuple(
        f"{name}={getattr(config, name)} had no effect: {taker} does not take `{name}`."
        for name in ANY_SIZES.sizes
        if name not in signature.sizes and getattr(config, name) != "auto"
    )
    crowding = -(-seat.local_ranks // len(machine.gpus)) if seat.shared_device else 1
    config = kernelrules.settled(_with_sizes(config, machine, signature, crowding))
    rules.check(config)
    case = _case(config)
    if config.emulate:
        emulation = network.describe(config.network, config.device, case.world_size)
        case = replace(case, emulation=emulation)
        warnings += network.cautions(config.network, config.device)
    return Plan(config, case, seat.shared_device, warnings)


def sketch(config: Config, allocation: Allocation) -> Case:
    """The case of a config that `resolve` refuses, for the record that says so."""
    config = _with_hardware(config, allocation)
    case = _case(replace(config, grad_accum=given(config.grad_accum) or 1))
    return replace(case, global_batch_size=config.global_batch_size or case.global_batch_size)


def _with_hardware(config: Config, allocation: Allocation) -> Config:
    machine = allocation.machine
    device: Any = allocation.device_for(config.device)
    gpu = device != "cpu"
    ranks = 1 if isinstance(config.strategy, Single) else allocation.usual_ranks(device)
    if isinstance(config.strategy, Mesh):
        ranks = degrees.usual_ranks(config.strategy, ranks, gpu or allocation.one_each)
    precision = config.precision
    if precision.name == "auto":
        ampere = all(each.capability >= (8, 0) for each in machine.gpus)
        precision = Precision(name=("bf16-mixed" if ampere else "fp16-mixed") if gpu else "fp32")
    impl = config.optimizer_impl
    if impl == "auto":
        offloaded = isinstance(config.strategy, Sharded) and config.strategy.cpu_offload
        unfused = "foreach" if gpu and not offloaded else "single"
        impl = "fused" if config.optimizer in rules.ALWAYS_FUSED else unfused  # type: ignore[assignment]
    large = (config.model.parameters or 0) > LARGE_PARAMETERS
    defaults = GPU_DEFAULTS if gpu else CPU_LARGE_MODEL_DEFAULTS if large else CPU_DEFAULTS
    if config.emulate and gpu:
        huge = (config.model.parameters or 0) > HUGE_PARAMETERS
        defaults = EMULATED_HUGE_MODEL_DEFAULTS if huge else EMULATED_DEFAULTS
    return replace(
        config,
        device=device,
        world_size=given(config.world_size) or ranks,
        precision=precision,
        # With nothing to update, a training step is its forward and backward.
        phase="forward_backward"
        if config.phase == "train" and not config.model.has_weights
        else config.phase,
        optimizer_impl=impl,
        warmup=defaults.warmup if config.warmup == "auto" else config.warmup,
        steps=given(config.steps) or defaults.steps,
    )


def _with_sizes(config: Config, machine: Machine, signature: Signature, crowding: int) -> Config:
    """Sizes that the model does not take are left on `auto`. `crowding` ranks share a GPU."""
    layout = degrees.layout_of(config)
    assert layout is not None
    defaults = CPU_DEFAULTS if config.device == "cpu" else GPU_DEFAULTS
    seq_len = given(config.seq_len) or signature.sizes.get("seq_len") or defaults.seq_len
    seq_len = min(seq_len, config.model.longest() or seq_len)
    config = replace(config, seq_len=seq_len if "seq_len" in signature.sizes else "auto")
    if "batch_size" not in signature.sizes:
        if config.global_batch_size is not None:
            raise RequestError(
                "global_batch_size cannot be met: the model's function does not take `batch_size`."
            )
        return replace(config, batch_size="auto", grad_accum=given(config.grad_accum) or 1)
    rows, micro_batches = given(config.batch_size), given(config.grad_accum)
    if rows is None and config.phase not in rules.ACCUMULATING_PHASES:
        micro_batches = 1
    usual_rows = signature.sizes["batch_size"] or _usual_rows(config, machine, seq_len, crowding)
    if layout.pipeline > 1 and config.global_batch_size is None:
        micro_batches = micro_batches or degrees.MICRO_BATCHES_A_STAGE * layout.pipeline
    elif layout.pipeline > 1 and config.global_batch_size is not None:
        most = config.global_batch_size // layout.data // layout.pipeline
        usual_rows = max(1, min(usual_rows, most // degrees.MICRO_BATCHES_A_STAGE))
    rows, micro_batches = split_batch(
        total=config.global_batch_size,
        ranks=layout.data,
        rows=rows,
        micro_batches=micro_batches,
        usual_rows=usual_rows,
    )
    return replace(config, batch_size=rows, grad_accum=micro_batches)


def _usual_rows(config: Config, machine: Machine, seq_len: int, crowding: int) -> int:
    """The default batch. It ignores strategy, executor and precision, so that they compare."""
    if config.device != "cuda":
        return CPU_ROWS
    room = MEMORY_SHARE * min(gpu.memory_bytes for gpu in machine.gpus) / crowding
    rows = config.model.usual_rows
    while rows > 1 and (config.model.training_bytes(rows, seq_len) or 0) > room:
        rows //= 2
    return rows


def _case(config: Config) -> Case:
    ranks, micro_batches = config.world_size, config.grad_accum
    assert isinstance(ranks, int) and isinstance(micro_batches, int)
    assert isinstance(config.warmup, int) and isinstance(config.steps, int)
    rows, seq_len = given(config.batch_size), given(config.seq_len)
    strategy_args = _arguments(config.strategy)
    if micro_batches == 1 and "sync_each_micro_batch" in strategy_args:
        strategy_args["sync_each_micro_batch"] = None
    if isinstance(config.strategy, Sharded) and config.strategy.wrap != "size":
        strategy_args["min_params"] = None
    if strategy_args.get("sharding", "hybrid") != "hybrid":
        strategy_args["replicas"] = None
    data = ranks
    if isinstance(config.strategy, Mesh):
        layout = Layout(**degrees.known(config.strategy))
        data = layout.data
        strategy_args["sync_each_micro_batch" if layout.pipeline > 1 else "schedule"] = None
    workload_args = _arguments(config.model)
    if workload_args.get("part") == "whole":
        del workload_args["part"]
    train, executor_args = config.phase == "train", _arguments(config.executor)
    for switch in STEP_SWITCHES:
        if executor_args.get(switch) is False:
            del executor_args[switch]
    plain = config.executor == Eager() and config.precision.name != "fp8"
    return Case(
        workload=config.model.name or config.model.family,
        workload_args=workload_args,
        strategy=config.strategy.name,
        strategy_args=strategy_args,
        executor=config.executor.name,
        executor_args=executor_args,
        phase=config.phase,
        device=config.device,
        world_size=ranks,
        precision=config.precision.name,
        dtype=strategy_args.get("param_dtype") or PRECISIONS[config.precision.name].compute,
        shape=tuple(size for size in (rows, seq_len) if size is not None) or None,
        batch_size=rows,
        seq_len=seq_len,
        grad_accum=micro_batches,
        global_batch_size=None if rows is None else rows * micro_batches * data,
        checkpointing=None if config.phase == "inference" else config.checkpointing,
        optimizer=config.optimizer if train else None,
        optimizer_impl=config.optimizer_impl if train else None,
        lr=config.lr if train else None,
        grad_clip=config.grad_clip if train else None,
        warmup=config.warmup,
        steps=config.steps,
        seed=config.seed,
        env=config.env,
        fp8_recipe=getattr(config.precision, "recipe", None),
        emulation={"ranks_per_node": None, "network": None} if config.emulate else None,
        checked=None if plain or config.emulate else config.check,
        breakdown=config.breakdown or config.emulate or None,
        profiled=config.profile or None,
        graph_options=graphrules.options_of(config),
    )


def _arguments(group: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(group).items() if key != "name"}
