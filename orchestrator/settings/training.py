"""The settings of a model's step, which the rules of strategies and executors read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from ..errors import RequestError
from ..results.case import Case
from ..workloads.base import setting
from ..workloads.models.base import ModelSpec
from ..workloads.models.specs import FAMILIES
from .common import BURN_IN, PROFILE, Auto, CommonConfig

Phase = Literal["train", "forward_backward", "backward", "forward", "inference", "generate"]
Optimizer = Literal[
    "adamw", "adam", "adamax", "adadelta", "adagrad", "asgd", "nadam", "radam", "rmsprop", "rprop",
    "sgd", "muon", "adamw8bit",
]  # fmt: skip
PrecisionName = Literal[
    "auto", "fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16", "bf16-fsdp", "bf16-master", "fp8"
]
ACCUMULATING_PHASES = ("train", "forward_backward")
WITHOUT_GRADIENTS = ("inference", "generate")
# Their fused kernels work on every device, in every precision and on FSDP's shards.
ALWAYS_FUSED = ("adam", "adamw", "muon")


@dataclass(frozen=True)
class Numerics:
    weights: str = "float32"
    autocast: str | None = None
    tf32: bool = False
    loss_scaling: bool = False
    # What FSDP casts the weights to.
    gathered: str | None = None
    # Whether the optimizer updates float32 copies of the weights.
    master: bool = False

    @property
    def compute(self) -> str:
        """The dtype of the matmuls."""
        return self.autocast or self.gathered or self.weights


# A name means the same under every strategy and executor.
PRECISIONS: Mapping[str, Numerics] = {
    "fp32": Numerics(),
    "tf32": Numerics(tf32=True),
    "bf16-mixed": Numerics(autocast="bfloat16"),
    "fp16-mixed": Numerics(autocast="float16", loss_scaling=True),
    "bf16": Numerics(weights="bfloat16"),
    "bf16-fsdp": Numerics(gathered="bfloat16"),
    "bf16-master": Numerics(weights="bfloat16", master=True),
    # What parallel/fp8.py does not convert is as under bf16-mixed.
    "fp8": Numerics(autocast="bfloat16"),
}


@dataclass(frozen=True, kw_only=True)
class Precision:
    name: PrecisionName = setting("auto", "The precision.")


@dataclass(frozen=True, kw_only=True)
class Fp8(Precision):
    name: Literal["fp8"] = setting("fp8", "The precision.")
    recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = setting(
        "tensorwise", "torchao's float8 scaling recipe."
    )
    all_gather: bool = setting(False, "Have FSDP gather the weights in FP8.")


def _as_arguments(node: Any, key: str) -> dict[str, Any] | None:
    if not isinstance(node, dict) or not isinstance(node.get("_target_", ""), str):
        raise RequestError(
            f"{key} takes values one by one, such as optimizer.weight_decay=0.1 or "
            "optimizer._target_=package.Class."
        )
    if "." not in node.get("_target_", "."):
        raise RequestError("optimizer._target_ takes a dotted name, such as torch.optim.AdamW.")
    if "_target_" not in node and (own := node.keys() & {"fused", "foreach"}):
        raise RequestError(f"Use optimizer_impl in place of optimizer.{min(own)}.")
    return node or None


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(CommonConfig):
    """A rule never sees `auto` for device, precision or optimizer_impl. It may for the sizes."""

    model: ModelSpec
    precision: Precision = field(default_factory=Precision)
    world_size: int | Auto = setting(
        "auto", "Ranks. auto: one per GPU, 2 on CPU, 1 for strategy=single.", minimum=1
    )
    oversubscribe: bool = setting(True, "Allow more ranks than GPUs, or on CPU than cores.")
    batch_size: int | Auto = setting(
        "auto", "Micro-batch size per data-parallel rank. auto: up to 32, 2 on CPU.", minimum=1
    )
    global_batch_size: int | None = setting(
        None, "Samples per step over all ranks; batch_size or grad_accum follows.", minimum=1
    )
    grad_accum: int | Auto = setting(
        "auto", "Gradient accumulation steps. auto: 1, or 4 per pipeline stage.", minimum=1
    )
    seq_len: int | Auto = setting("auto", "Sequence length. auto: 1024, 64 on CPU.", minimum=1)
    new_tokens: int | Auto = setting(
        "auto", "Tokens to generate after the prompt. auto: 128, 16 on CPU.", minimum=2
    )
    phase: Phase = setting("train", "What one timed step is.")
    checkpointing: Literal["none", "full", "selective", "per_op"] = setting(
        "none",
        "Activation checkpointing by block. selective saves the outputs of attention and of all "
        "matmuls, per_op of every second one.",
    )
    checkpoint_every: int = setting(1, "Checkpoint only every Nth block.", minimum=1)
    optimizer: Optimizer = setting("adamw", "The optimizer. optimizer._target_ names your own.")
    optimizer_args: dict[str, Any] | None = setting(
        None,
        "Its arguments, typed as optimizer.NAME=VALUE.",
        parse=_as_arguments,
        takes="a mapping",
    )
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
    duration_s: float | None = setting(None, BURN_IN, above=0)
    check: bool = setting(True, "Compare an executor's or fp8's loss and gradients with eager's.")
    breakdown: bool = setting(False, "Break down a step's time, memory and communication.")
    profile: bool = setting(False, PROFILE)
    emulate: bool = setting(False, "Run one rank's share of world_size on one device.")

    @property
    def numerics(self) -> Numerics:
        return PRECISIONS[self.precision.name]

    @property
    def optimizer_name(self) -> str:
        return (self.optimizer_args or {}).get("_target_", self.optimizer)

    @property
    def gathers_fp8(self) -> bool:
        return isinstance(self.precision, Fp8) and self.precision.all_gather

    @property
    def has_implementations(self) -> bool:
        """Whether optimizer_impl applies. Under Muon it does, to the AdamW beside it."""
        return self.optimizer_name == self.optimizer != "adamw8bit"


PRECISION_SPECS = dict.fromkeys(get_args(PrecisionName), Precision) | {"fp8": Fp8}


def model_spec_of(case: Case) -> ModelSpec:
    return FAMILIES[case.workload_args["family"]](**case.workload_args)
