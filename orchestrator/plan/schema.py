"""Every setting, with its type, default and help text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..workloads.base import setting
from ..workloads.models.sizes import ModelSpec
from .execschema import Eager, ExecutorSpec
from .netschema import Network
from .runschema import Best, LargestBatch, Launcher, Local

Auto = Literal["auto"]
Phase = Literal["train", "forward_backward", "backward", "forward", "inference"]
Optimizer = Literal[
    "adamw", "adam", "adamax", "adadelta", "adagrad", "asgd", "nadam", "radam", "rmsprop", "rprop",
    "sgd",
]  # fmt: skip
MeshName = Literal["mesh", "hsdp", "tp", "fsdp_tp", "cp", "pp"]
PrecisionName = Literal["auto", "fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16", "fp8"]

PROFILE = "Write traces and list the top kernels, from a pass that is not timed."
_SYNC = "Reduce gradients after every micro-batch, and not only after the last."


@dataclass(frozen=True, kw_only=True)
class Single:
    name: Literal["single"] = setting("single", "The strategy.")


@dataclass(frozen=True, kw_only=True)
class Ddp:
    name: Literal["ddp"] = setting("ddp", "The strategy.")
    bucket_cap_mb: float | None = setting(
        None, "Size of a gradient bucket in MiB; null leaves torch's 25.", above=0
    )
    static_graph: bool = setting(False, "Promise that every step uses the same parameters.")
    gradient_as_bucket_view: bool = setting(False, "Keep gradients inside the buckets.")
    find_unused_parameters: bool = setting(False, "Allow parameters that get no gradient.")
    sync_each_micro_batch: bool = setting(False, _SYNC)


@dataclass(frozen=True, kw_only=True)
class Sharded:
    name: str = setting("", "The strategy.")
    wrap: Literal["block", "size", "whole"] = setting("block", "What becomes a unit of sharding.")
    min_params: int = setting(1_000_000, "The smallest unit under wrap=size.", minimum=1)
    cpu_offload: bool = setting(False, "Keep shards and optimizer state in host memory.")
    param_dtype: Literal["bfloat16", "float16"] | None = setting(
        None, "Cast weights to this when they are gathered. Independent of autocast."
    )
    reduce_dtype: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "Reduce gradients in this; null means the dtype that they were computed in."
    )
    sync_each_micro_batch: bool = setting(True, _SYNC + " Off, gradients stay unsharded.")


@dataclass(frozen=True, kw_only=True)
class Fsdp(Sharded):
    name: Literal["fsdp"] = setting("fsdp", "The strategy.")
    reshard_after_forward: bool = setting(
        True, "Free a unit's weights after forward (ZeRO-3), or keep them for backward (ZeRO-2)."
    )


@dataclass(frozen=True, kw_only=True)
class Fsdp1(Sharded):
    name: Literal["fsdp1"] = setting("fsdp1", "The strategy.")
    sharding: Literal["full", "grad_op", "none", "hybrid"] = setting(
        "full", "FULL_SHARD, SHARD_GRAD_OP, NO_SHARD or HYBRID_SHARD."
    )
    replicas: int = setting(2, "Copies of the model under sharding=hybrid.", minimum=2)


@dataclass(frozen=True, kw_only=True)
class Mesh(Fsdp):
    """Any combination of degrees. FSDP's settings hold for its data-parallel ranks."""

    name: MeshName = setting("mesh", "The strategy.")  # type: ignore[assignment]
    pipeline: int | Auto = setting(1, "Stages. One degree may be auto: the rest.", minimum=1)
    replicate: int | Auto = setting(1, "Copies of the sharded model.", minimum=1)
    shard: int | Auto = setting(1, "Ranks that FSDP shards over.", minimum=1)
    context: int | Auto = setting(1, "Ranks that share each row.", minimum=1)
    tensor: int | Auto = setting(1, "Ranks that share each layer.", minimum=1)
    schedule: Literal["1f1b", "gpipe"] = setting("1f1b", "The order of a pipeline's passes.")


@dataclass(frozen=True, kw_only=True)
class Precision:
    name: PrecisionName = setting("auto", "The precision.")


@dataclass(frozen=True, kw_only=True)
class Fp8(Precision):
    name: Literal["fp8"] = setting("fp8", "The precision.")
    recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = setting(
        "tensorwise", "torchao's choice of what shares a scale."
    )


@dataclass(frozen=True, kw_only=True)
class Shared:
    """The settings that every kind of benchmark has."""

    device: Literal["auto", "cuda", "cpu", "accelerator"] = setting(
        "auto", "auto takes a CUDA GPU if there is one. accelerator: any vendor's, by wall clock."
    )
    seed: int = setting(0, "Seed of the weights and the data.", minimum=0, maximum=2**32 - 1)
    timeout_s: float | None = setting(
        None,
        "Limit for the case, without start-up and compilation. null: 300 s without progress.",
        above=0,
    )
    compile_timeout_s: float = setting(3600.0, "Limit for compilation.", above=0)
    peak_tflops: float | None = setting(
        None,
        "One device's peak TFLOP/s, for MFU and the roofline. null: the data sheet's, if known.",
        above=0,
    )
    env: dict[str, str] | None = setting(None, "Variables for the workers: env.NCCL_ALGO=Ring.")
    replicates: int = setting(1, "Launches of each case, in fresh processes.", minimum=1)
    launcher: Launcher = field(default_factory=Local)
    dry_run: bool = setting(False, "Print the planned cases and run nothing.")
    out: str | None = setting(None, "Folder for the results. null: a dated one under runs/.")


@dataclass(frozen=True, kw_only=True)
class Config(Shared):
    model: ModelSpec
    strategy: Single | Ddp | Fsdp | Fsdp1 = field(default_factory=Single)
    executor: ExecutorSpec = field(default_factory=Eager)
    precision: Precision = field(default_factory=Precision)
    network: Network = field(default_factory=Network)
    search: LargestBatch | Best | None = None

    world_size: int | Auto = setting(
        "auto", "Ranks. auto: one for each GPU, 2 on CPU, 1 for strategy=single.", minimum=1
    )
    oversubscribe: bool = setting(True, "Allow more ranks than GPUs, or on CPU than cores.")
    batch_size: int | Auto = setting(
        "auto",
        "Rows of a micro-batch on a data-parallel rank. auto: up to 32 on a GPU, 2 on CPU.",
        minimum=1,
    )
    global_batch_size: int | None = setting(
        None, "Rows of one step on all ranks; batch_size or grad_accum follows from it.", minimum=1
    )
    grad_accum: int | Auto = setting(
        "auto", "Micro-batches in one step. auto: 1, or 4 for each stage.", minimum=1
    )
    seq_len: int | Auto = setting(
        "auto", "Tokens in a row. auto: 1024 on a GPU, 64 on CPU.", minimum=1
    )
    phase: Phase = setting("train", "What one timed step is.")
    checkpointing: Literal["none", "full", "selective"] = setting(
        "none", "Recompute each block in backward; selective keeps matmul and attention outputs."
    )
    optimizer: Optimizer = setting("adamw", "The optimizer, with torch's defaults but for lr.")
    optimizer_impl: Literal["auto", "single", "foreach", "fused"] = setting(
        "auto", "auto: fused for adam and adamw; else foreach on a GPU and single on CPU."
    )
    lr: float = setting(1e-4, "Learning rate.", minimum=0)
    grad_clip: float | None = setting(None, "Clip the global gradient norm to this.", above=0)
    warmup: int | Auto = setting(
        "auto", "Untimed steps after the first one. auto: 10 on a GPU, 1 or 2 on CPU.", minimum=0
    )
    steps: int | Auto = setting(
        "auto", "Timed steps. auto: 50 on a GPU; on CPU 10, or 5 for a large model.", minimum=1
    )
    check: bool = setting(True, "Compare an executor's or fp8's loss and gradients with eager's.")
    breakdown: bool = setting(False, "Measure where a step's time and memory go, and its traffic.")
    profile: bool = setting(False, PROFILE)
    graphs: bool = setting(False, "Capture, benchmark and write out each graph of torch.compile.")
    graph_executors: tuple[str, ...] | None = setting(
        None, "What each graph is held against eager under. null: the executor's own compiler."
    )
    graph_inputs: Literal["random", "saved"] = setting(
        "random", "Whether scripts make up values in the same range, or load the real tensors."
    )
    graph_format: Literal["script", "pytest"] = setting("script", "How graphs are written.")
    graph_keep: Literal["all", "flagged"] = setting(
        "all", "flagged: only the files of graphs that an executor fails or makes worse."
    )
    emulate: bool = setting(False, "Run only one rank's share of world_size, on one device.")
