"""Replaces every `auto` of a model's config with its value on the machine that will run it."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import Infeasible, RequestError
from ...executors.eager import Eager
from ...launch.placement import Allocation
from ...results.case import Case
from ...results.machine import Machine
from ...results.plan import CaseGroup, Point
from ...results.warnings import warning
from ...settings.case_options import stored_options
from ...settings.parser import given
from ...settings.training import (
    ACCUMULATING_PHASES,
    ALWAYS_FUSED,
    PRECISIONS,
    WITHOUT_GRADIENTS,
    Fp8,
    Precision,
)
from ...settings.user_code import ANY_SIZES, ModelSizes, sizes_of
from ...workloads.models.specs import FileSpec, TargetSpec
from . import rules
from .config import ModelConfig


class StepCounts(NamedTuple):
    warmup: int
    steps: int


GPU_STEPS, CPU_STEPS = StepCounts(10, 50), StepCounts(2, 10)
GPU_GENERATIONS, CPU_GENERATIONS = StepCounts(2, 5), StepCounts(1, 3)
GPU_NEW_TOKENS, CPU_NEW_TOKENS = 128, 16
# A step of the 124M model takes seconds on a few cores.
CPU_LARGE_MODEL_STEPS, LARGE_PARAMETERS = StepCounts(1, 5), 50_000_000
GPU_SEQ_LEN, CPU_SEQ_LEN, CPU_BATCH_SIZE = 1024, 64, 2
MEMORY_SHARE = 0.6
# Micro-batches for each stage, unless the user says how many. The bubble is then under a fifth.
MICRO_BATCHES_PER_STAGE = 4


def check_anywhere(config: ModelConfig) -> None:
    """Before the machine is known: refuses a config only if no meaning of `auto` could run."""
    refusals = []
    for device, ampere in (("cuda", True), ("cuda", False), ("cpu", False)):
        try:
            chosen = device if config.device == "auto" else config.device
            return rules.check(_on_device(config, chosen, ampere))
        except Infeasible as refusal:
            refusals.append(refusal)
    raise refusals[0]


def resolve(
    config: ModelConfig, allocation: Allocation, gpu_steps: StepCounts = GPU_STEPS
) -> tuple[ModelConfig, Point]:
    """The config without `auto`, which gives the same case again, and its plan."""
    machine = allocation.machine
    config = _on_hardware(config, allocation, gpu_steps)
    rules.check(config)
    assert isinstance(config.world_size, int)
    processes = 1 if config.emulate else config.world_size
    config = replace(config, strategy=config.strategy.resolved(config.world_size))
    nodes = len({member.node for member in allocation.members})
    rules.check_on(machine, config, -(-processes // nodes))
    allocation.refuse_oversubscription(config.device, processes, config.oversubscribe)
    first = allocation.place(config.device == "cuda", processes)[0]
    sizes, model = sizes_of(config.model), config.model
    taker = f"the function in {model.path}" if isinstance(model, FileSpec) else "the model"
    warnings = []
    for key in ANY_SIZES:
        # The arguments of a _target_ may interpolate it.
        if (
            key not in sizes
            and not isinstance(model, TargetSpec)
            and (value := getattr(config, key)) != "auto"
        ):
            text = f"{key}={value} had no effect: {taker} does not take `{key}`."
            warnings.append(warning("unused_setting", text, key=key))
    if config.checkpoint_every > 1 and config.checkpointing == "none":
        text = f"checkpoint_every={config.checkpoint_every} had no effect without checkpointing."
        warnings.append(warning("unused_setting", text, key="checkpoint_every"))
    if config.new_tokens != "auto" and config.phase != "generate":
        text = f"new_tokens={config.new_tokens} had no effect: it is for phase=generate."
        warnings.append(warning("unused_setting", text, key="new_tokens"))
    if (cast := config.strategy.gathered_dtype) and config.numerics.compute == "float32":
        text = (
            f"Despite precision={config.precision.name}, this computes in {cast}, as "
            "strategy.param_dtype asks. precision=bf16-fsdp names FSDP's usual mixed precision."
        )
        warnings.append(warning("precision_overridden", text, dtype=cast))
    if not config.emulate:
        warnings += config.strategy.placement_warnings(processes, first.local_ranks)
    ranks_per_gpu = -(-first.local_ranks // len(machine.gpus)) if first.shared_device else 1
    config = _with_sizes(config, machine, sizes, ranks_per_gpu)
    config = replace(config, executor=config.executor.resolved(config, config.strategy))
    rules.check(config)
    point = Point(groups=(CaseGroup(_case(config)),), shared_device=first.shared_device)
    point = point.replace(train_tokens=config.train_tokens, gpu_hour_price=config.gpu_hour_price)
    return config, point.warned(*warnings)


def skipped_case(config: ModelConfig, allocation: Allocation, gpu_steps: StepCounts) -> Case:
    config = _on_hardware(config, allocation, gpu_steps)
    case = _case(replace(config, grad_accum=given(config.grad_accum) or 1))
    return case.replace(global_batch_size=config.global_batch_size or case.global_batch_size)


def assumed_case(config: ModelConfig, gpu_steps: StepCounts) -> Case:
    """On a recent GPU unless the device is given, and at the smallest batch unless that is."""
    config = _on_device(config, "cuda" if config.device == "auto" else config.device, True)
    ranks = config.strategy.layout_so_far(config.world_size).size
    batch_size = given(config.batch_size) or 1
    layout = (strategy := config.strategy.resolved(ranks)).layout(ranks)
    filling = MICRO_BATCHES_PER_STAGE * layout.pipeline if layout.pipeline > 1 else 1
    implied = (config.global_batch_size or 0) // layout.data // batch_size
    return _case(
        replace(
            config,
            strategy=strategy,
            world_size=ranks,
            batch_size=batch_size,
            grad_accum=given(config.grad_accum) or implied or filling,
            seq_len=given(config.seq_len) or GPU_SEQ_LEN,
            warmup=gpu_steps.warmup if config.warmup == "auto" else config.warmup,
            steps=given(config.steps) or gpu_steps.steps,
        )
    )


def _on_device(config: ModelConfig, device: Any, ampere: bool) -> ModelConfig:
    gpu, precision = device != "cpu", config.precision
    if precision.name == "auto":
        # Autocast would cast every weight anew for each token.
        half: Any = "bf16" if config.phase == "generate" else "bf16-mixed"
        precision = Precision(name=(half if ampere else "fp16-mixed") if gpu else "fp32")
    if gathered := PRECISIONS[precision.name].gathered:
        config = replace(config, strategy=config.strategy.gathering_in(gathered))
    if config.phase == "generate" and config.new_tokens == "auto":
        config = replace(config, new_tokens=GPU_NEW_TOKENS if gpu else CPU_NEW_TOKENS)
    impl = config.optimizer_impl
    if not config.has_implementations:
        impl = config.optimizer_impl
    elif impl == "auto" and config.optimizer in ALWAYS_FUSED:
        impl = "fused"
    elif impl == "auto":
        impl = "foreach" if gpu and not config.strategy.offloads else "single"
    # With nothing to update, a training step is its forward and backward.
    weightless = config.phase == "train" and not config.model.has_weights
    phase = "forward_backward" if weightless else config.phase
    return replace(config, device=device, precision=precision, optimizer_impl=impl, phase=phase)


def _on_hardware(config: ModelConfig, allocation: Allocation, gpu_steps: StepCounts) -> ModelConfig:
    device = allocation.device_for(config.device)
    fills_node = device != "cpu" or allocation.one_each
    ranks = config.strategy.default_ranks(allocation.usual_ranks(device), fills_node)
    large = (config.model.parameters or 0) > LARGE_PARAMETERS
    counts = gpu_steps if device != "cpu" else CPU_LARGE_MODEL_STEPS if large else CPU_STEPS
    if config.phase == "generate":
        counts = CPU_GENERATIONS if device == "cpu" else GPU_GENERATIONS
    return replace(
        _on_device(config, device, all(g.capability >= (8, 0) for g in allocation.machine.gpus)),
        world_size=given(config.world_size) or ranks,
        warmup=counts.warmup if config.warmup == "auto" else config.warmup,
        steps=given(config.steps) or counts.steps,
    )


def _with_sizes(
    config: ModelConfig, machine: Machine, taken: ModelSizes, ranks_per_gpu: int
) -> ModelConfig:
    """Sizes that the model does not take are left on `auto`."""
    layout, total = config.strategy.layout_so_far(config.world_size), config.global_batch_size
    default_length = CPU_SEQ_LEN if config.device == "cpu" else GPU_SEQ_LEN
    seq_len = given(config.seq_len) or taken.get("seq_len") or default_length
    if config.seq_len == "auto" and (longest := config.model.longest_default()):
        generated = given(config.new_tokens) or 0 if config.phase == "generate" else 0
        seq_len = min(seq_len, max(1, longest - generated))
    config = replace(config, seq_len=seq_len if "seq_len" in taken else "auto")
    if "batch_size" not in taken:
        if total is not None:
            raise RequestError("global_batch_size needs a model function that takes `batch_size`.")
        return replace(config, batch_size="auto", grad_accum=given(config.grad_accum) or 1)
    batch_size, grad_accum = given(config.batch_size), given(config.grad_accum)
    if batch_size is None and config.phase not in ACCUMULATING_PHASES:
        grad_accum = 1
    default = taken["batch_size"] or _default_batch(config, machine, seq_len, ranks_per_gpu)
    filling = MICRO_BATCHES_PER_STAGE * layout.pipeline if layout.pipeline > 1 else 1
    if total is None:
        return replace(config, batch_size=batch_size or default, grad_accum=grad_accum or filling)
    largest = max(1, min(default, total // layout.data // filling))
    batch_size, grad_accum = rules.split_batch(total, layout.data, batch_size, grad_accum, largest)
    return replace(config, batch_size=batch_size, grad_accum=grad_accum)


def _default_batch(config: ModelConfig, machine: Machine, seq_len: int, ranks_per_gpu: int) -> int:
    """It ignores strategy, executor and precision, so that they compare."""
    if config.phase == "generate":
        return 1
    if config.device != "cuda":
        return CPU_BATCH_SIZE
    room = MEMORY_SHARE * min(gpu.memory_bytes for gpu in machine.gpus) / ranks_per_gpu
    batch_size = config.model.default_batch_size
    while batch_size > 1 and (config.model.training_bytes(batch_size, seq_len) or 0) > room:
        batch_size //= 2
    return batch_size


def _case(config: ModelConfig) -> Case:
    ranks, grad_accum, strategy = config.world_size, config.grad_accum, config.strategy
    assert isinstance(ranks, int) and isinstance(grad_accum, int)
    batch_size, seq_len = given(config.batch_size), given(config.seq_len)
    unused = dict.fromkeys(strategy.unused_options(grad_accum))
    train = config.phase == "train"
    every = 1 if config.checkpointing == "none" else config.checkpoint_every
    is_reference = config.executor == Eager(name="eager") and config.precision.name != "fp8"
    model, arguments = config.model, dict(config.optimizer_args or {})
    chosen = model.name or model.family
    arguments.pop("_target_", None)
    titled = chosen == model.family != model.title
    return Case(
        kind="model",
        workload=model.title if titled else chosen,
        option=chosen if titled else None,
        workload_args=stored_options("model", config.model),
        strategy=strategy.name,
        strategy_args=stored_options("strategy", strategy) | unused,
        executor=config.executor.name,
        executor_args=stored_options("executor", config.executor),
        phase=config.phase,
        device=config.device,
        world_size=ranks,
        precision=config.precision.name,
        dtype=strategy.gathered_dtype or config.numerics.compute,
        shape=tuple(size for size in (batch_size, seq_len) if size is not None) or None,
        batch_size=batch_size,
        seq_len=seq_len,
        grad_accum=grad_accum,
        global_batch_size=batch_size and batch_size * grad_accum * strategy.layout(ranks).data,
        checkpointing=None if config.phase in WITHOUT_GRADIENTS else config.checkpointing,
        checkpoint_every=every if every > 1 and config.phase not in WITHOUT_GRADIENTS else None,
        fp8_all_gather=config.gathers_fp8 or None,
        optimizer=config.optimizer_name if train else None,
        optimizer_args=arguments if train and arguments else None,
        optimizer_impl=config.optimizer_impl if train and config.has_implementations else None,
        lr=config.lr if train else None,
        new_tokens=given(config.new_tokens) if config.phase == "generate" else None,
        grad_clip=config.grad_clip if train else None,
        warmup=given(config.warmup),
        steps=given(config.steps),
        duration_s=config.duration_s,
        seed=config.seed,
        env=config.env,
        fp8_recipe=config.precision.recipe if isinstance(config.precision, Fp8) else None,
        checked=None if is_reference else config.check,
        breakdown=config.breakdown or None,
        profiled=config.profile or None,
        graph_options=config.graph_options(config.executor),
    )
